"""Each pair's end-point error, and the error of the best constant disparity."""

from typing import Any, NamedTuple

import numpy as np

from onecard.data.images import Array
from onecard.data.stereo.metrics import SCENEFLOW_LIMIT
from onecard.tasks.psmnet.samples import restore
from onecard.trainer.task import Guess, Inputs, Ranked, Review

_QUANTILES = (np.arange(128) + 0.5) / 128  # which stand for an image's true disparities


class PairNote(NamedTuple):
    epe: float
    disparities: Array


class StereoReview(Review[PairNote | None]):  # None for a pair without a scored pixel
    def observe(self, inputs: Inputs, outputs: Any, records: list[Any]) -> list[PairNote | None]:
        truth = inputs["truth"][0].disparity
        limit = SCENEFLOW_LIMIT if self.task.config.data.name == "sceneflow" else np.inf
        scored = np.isfinite(truth) & (truth < limit)
        if not scored.any():
            return [None]
        prediction, true = restore(inputs, outputs)[scored], truth[scored]
        epe = float(np.abs(prediction - true).mean(dtype=np.float64))
        return [PairNote(epe, np.sort(true)[(_QUANTILES * len(true)).astype(int)])]

    def constant_guess(self) -> Guess | None:
        if not (rows := [note.disparities for note in self.notes if note]):
            return None
        best = np.median(rows)
        epe = float(np.abs(np.array(rows) - best).mean())
        return Guess(f"a disparity of {best:.3g} px everywhere", "epe", epe, "min")

    def by_sample(self) -> Ranked:
        return Ranked("epe", "min", {index: note.epe for index, note in enumerate(self.notes) if note})
