from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onecard.data.reid.people import Shot
from onecard.data.reid.sampler import PairSampler
from onecard.data.reid.transforms import augment, erase, random_crop
from onecard.data.seeds import Seeds
from onecard.messages import UserError
from onecard.trainer.batches import TrainingBatches
from onecard.trainer.world import World
from tests.helpers import task_for
from tests.reid.files import write_market


def shots_of(identities):
    return [Shot(Path(str(i)), str(identity)) for i, identity in enumerate(identities)]


@given(st.lists(st.integers(0, 6), max_size=20), st.integers(0, 99))
def test_an_epoch_pairs_each_anchor_with_a_positive_and_three_negatives(identities, seed):
    shots = shots_of([*identities, 0, 1, 0])
    sizes, sampler = Counter(shot.identity for shot in shots), PairSampler(shots)
    pairs = [sampler.pair(index, Seeds(seed)) for index in sampler.order(np.random.default_rng(seed))]
    assert Counter(anchor for anchor, _ in pairs) == {shot: 4 for shot in shots if sizes[shot.identity] > 1}
    for start in range(0, len(pairs), 4):
        anchors, (positive, *negatives) = zip(*pairs[start : start + 4], strict=True)
        (anchor,) = set(anchors)
        assert positive != anchor
        assert [shot.identity == anchor.identity for shot in (positive, *negatives)] == [True, False, False, False]
        assert len(set(negatives)) == 3 or len(shots) - sizes[anchor.identity] < 3


def test_partners_are_uniform_over_images_not_identities():
    sampler = PairSampler(shots_of("abbbcccccc"))
    for index, choices in ((4, 2), (5, 7), (7, 7)):  # pairs of the second b
        seen = Counter(sampler.pair(index, Seeds(epoch))[1] for epoch in range(1400))
        assert list(seen.values()) == pytest.approx([1400 / choices] * choices, rel=0.2)


def test_too_few_images_are_explained(caplog):
    PairSampler(shots_of(["ann", "ann", "bo"]))
    assert "only as negatives: bo" in caplog.text
    for identities in ("", "aaa", "abc"):
        with pytest.raises(UserError, match="needs two identities"):
            PairSampler(shots_of(identities))


def test_a_batch_repeats_its_anchors_augmented_afresh_and_depends_on_the_step_alone():
    write_market("root")
    task = task_for("reid_1gpu", "data.root=root", "batch.size=16", "batch.replicas=2", "data.workers=0")
    batches = TrainingBatches(task, World(), pin=False)
    steps = [batch.replicas[1].inputs for batch in batches.between(0, 4)]
    assert steps[0]["same"].tolist() == [1, 0, 0, 0] * 2
    assert steps[0]["first"].shape == (8, 3, 256, 128)
    assert len(steps[0]["first"].unique(dim=0)) == 8
    assert batches.names(0) != batches.names(3)  # the second epoch's first step
    assert torch.equal(next(batches.between(3, 4)).replicas[1].inputs["second"], steps[3]["second"])


def test_crops_are_tall_and_large_and_a_square_stays_whole():
    rng = np.random.default_rng(0)
    heights, widths = np.array([random_crop(np.zeros((256, 100, 3)), rng).shape[:2] for _ in range(500)]).T
    assert [(heights * widths).min() / 25600, (heights / widths).min(), (heights / widths).max()] == pytest.approx(
        [0.64, 2, 3], rel=0.02
    )
    assert random_crop(np.zeros((50, 50, 3)), rng).shape == (50, 50, 3)


@pytest.mark.parametrize(("erasing", "chance"), [("released", 0.75), ("uniform", 0.5)])
def test_erasing(erasing, chance):
    rng, blank = np.random.default_rng(0), np.zeros((256, 128, 3), np.uint8)
    results = [erase(blank, erasing, rng) for _ in range(600)]
    assert np.mean([result is not blank for result in results]) == pytest.approx(chance, abs=0.05)
    at_own_size = []
    for painted in (result.any(2) for result in results if result.any()):
        rows, columns = np.flatnonzero(painted.any(1)), np.flatnonzero(painted.any(0))
        top, left = rows[0], columns[0]
        at_own_size.append((len(rows), len(columns)) == (min(top, 256 - top), min(left, 128 - left)))
        assert painted.mean() <= 0.2
    assert all(at_own_size) if erasing == "released" else np.mean(at_own_size) < 0.05
    assert not blank.any()


def test_half_of_the_images_are_flipped():
    rng, ramp = np.random.default_rng(0), np.tile(np.arange(32, dtype=np.uint8)[:, None], (64, 1, 3))
    results = [augment(ramp, (64, 32), "none", rng) for _ in range(400)]
    assert np.mean([result[0, 0, 0] > result[0, -1, 0] for result in results]) == pytest.approx(0.5, abs=0.07)
