"""Each matte's sum of absolute differences, and that of the best constant alpha."""

from typing import Any, NamedTuple

import numpy as np

from onecard.data.images import Array
from onecard.data.matting.trimaps import UNKNOWN
from onecard.tasks.dim.samples import restore
from onecard.trainer.task import Guess, Inputs, Ranked, Review

_LEVELS = np.arange(256)
_UNIT = 255 * 1000  # SAD counts thousands of whole pixels


class MatteNote(NamedTuple):
    sad: float
    histogram: Array  # of the true alpha in the unknown region


class MattingReview(Review[MatteNote]):
    def observe(self, inputs: Inputs, outputs: Any, records: list[Any]) -> list[MatteNote]:
        trimap = inputs["trimap"][0]
        alpha, truth = (each[trimap == UNKNOWN] for each in (restore(outputs[0], trimap), inputs["truth"][0]))
        sad = float(np.abs(np.rint(255 * alpha) - truth).sum(dtype=np.float64)) / _UNIT
        return [MatteNote(sad, np.bincount(truth, minlength=len(_LEVELS)))]

    def constant_guess(self) -> Guess:
        sads = np.abs(_LEVELS[:, None] - _LEVELS) @ np.mean([note.histogram for note in self.notes], 0) / _UNIT
        return Guess(f"an alpha of {sads.argmin() / 255:.2g} in every unknown pixel", "sad", float(sads.min()), "min")

    def by_sample(self) -> Ranked:
        return Ranked("sad", "min", {index: note.sad for index, note in enumerate(self.notes)})
