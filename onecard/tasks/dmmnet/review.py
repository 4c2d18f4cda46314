"""Each video's J&F, and the J of masks that never move."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onecard.data.charts import csv_bytes
from onecard.tasks.dmmnet.tracking import Scored
from onecard.trainer.task import Guess, Inputs, Ranked, Review


class Means(NamedTuple):
    """One object's, over its scored frames, in percent."""

    j: float
    f: float
    unmoved_j: float


class VideoReview(Review[dict[int, Means]]):  # by object
    def observe(self, inputs: Inputs, outputs: Scored, records: list[Any]) -> list[dict[int, Means]]:
        tables = {id_: np.column_stack([scores, outputs.unmoved[id_]]) for id_, scores in outputs.objects.items()}
        return [{id_: Means(*(100 * table.mean(0)).tolist()) for id_, table in tables.items()}]

    def constant_guess(self) -> Guess | None:
        values = [means.unmoved_j for note in self.notes for means in note.values()]
        return Guess("repeating each object's first mask", "j", float(np.mean(values)), "max") if values else None

    def by_sample(self) -> Ranked:
        scored = {index: [(each.j, each.f) for each in note.values()] for index, note in enumerate(self.notes) if note}
        return Ranked("j_and_f", "max", {index: float(np.mean(pairs)) for index, pairs in scored.items()})

    def files(self, metrics: Mapping[str, float]) -> dict[str, bytes]:
        rows = (
            [self.samples.name(index), id_, means.j, means.f]
            for index, note in enumerate(self.notes)
            for id_, means in note.items()
        )
        return {"objects.csv": csv_bytes([["video", "object", "j", "f"], *rows])}
