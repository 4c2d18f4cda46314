"""The authors' pair sampler, as a function of a pair's number and the epoch's seeds."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from onecard.data.reid.people import Shot
from onecard.data.seeds import Seeds
from onecard.messages import UserError, notice, some

NEGATIVES = 3
PAIRS_PER_ANCHOR = 1 + NEGATIVES


class PairSampler:
    """Every image is an anchor once an epoch: with one other image of its identity, then with three of others."""

    def __init__(self, shots: Sequence[Shot]) -> None:
        # Sorted, an identity is one run, so a draw from all the others is a number that skips that run.
        self.shots = sorted(shots, key=lambda shot: shot.identity)
        sizes = Counter(shot.identity for shot in self.shots)
        self.runs: dict[str, range] = {}
        start = 0
        for identity, size in sizes.items():
            self.runs[identity] = range(start, start + size)
            start += size
        self.anchors = [place for run in self.runs.values() if len(run) > 1 for place in run]
        if len(sizes) < 2 or not self.anchors:
            raise UserError(
                f"Training needs two identities, and two images of one of them, but has {len(shots):,} image(s) of "
                f"{len(sizes):,}. Check data.root and data.val_fraction."
            )
        if alone := [identity for identity, size in sizes.items() if size == 1]:
            notice(f"Identities with a single image serve only as negatives: {some(alone)}.")

    def __len__(self) -> int:
        return PAIRS_PER_ANCHOR * len(self.anchors)

    def order(self, rng: np.random.Generator) -> list[int]:
        """Return an epoch's pair numbers. Each anchor's pairs stay together, so the labels run 1, 0, 0, 0."""
        anchors = rng.permutation(len(self.anchors))
        return (PAIRS_PER_ANCHOR * anchors[:, None] + np.arange(PAIRS_PER_ANCHOR)).ravel().tolist()

    def anchor(self, index: int) -> Shot:
        return self.shots[self.anchors[index // PAIRS_PER_ANCHOR]]

    def pair(self, index: int, seeds: Seeds) -> tuple[Shot, Shot]:
        """Return the anchor and its partner. An anchor's pairs share one draw, so that its negatives differ."""
        number, turn = divmod(index, PAIRS_PER_ANCHOR)
        anchor, rng = self.anchor(index), seeds.at("partners", number).rng()
        run = self.runs[anchor.identity]
        if turn == 0:
            partner = run.start + int(rng.integers(len(run) - 1))
            return anchor, self.shots[partner + (partner >= self.anchors[number])]
        others = len(self.shots) - len(run)
        partner = int(rng.choice(others, NEGATIVES, replace=others < NEGATIVES)[turn - 1])
        return anchor, self.shots[partner + len(run) * (partner >= run.start)]
