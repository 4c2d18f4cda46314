"""`onecard predict` for ReID: which images the arguments mean, their embeddings, and each query's ranked gallery."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.charts import csv_bytes
from onecard.data.images import Array, ImageFile, Reading, read_rgb
from onecard.data.reid.layouts import find_people, market_name
from onecard.data.reid.people import JUNK, Shot, people_in
from onecard.data.reid.pictures import MatchKind, ranked_row
from onecard.data.reid.ranking import rank
from onecard.data.reid.tidying import leave_out_masks, leave_out_nobody
from onecard.data.results import Results, distinct, images_in
from onecard.data.table import Table
from onecard.data.tree import Tree
from onecard.messages import log
from onecard.models.reid.network import SiameseNet
from onecard.tasks.reid.config import PeopleData, ReIDConfig
from onecard.tasks.reid.samples import as_input
from onecard.tasks.reid.scoring import verifier
from onecard.trainer.task import Infer, Task

_USAGE = "Give QUERY... GALLERY_FOLDER, or images to rank against each other, or one data set's folder."
_UNKNOWN = ""  # the identity of an image whose name does not give one


class RankingPredictions(Task[ReIDConfig]):
    """The methods of `ReIDTask` that predict."""

    siamese: Callable[..., SiameseNet]
    images_in_a_prediction = None

    def predict_one(self, model: nn.Module, infer: Infer, *images: ImageFile) -> Array:
        """Return a row of features for each image."""
        return self._embed(infer, images).numpy()

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        config, verify = self.config, verifier(self.siamese(model).embed_model)
        query, gallery = _search_in(files, config.data)
        log.info(f"Ranking {len(gallery):,} image(s) for each of {len(query):,}.")
        query_features = self._embed(infer, [shot.path for shot in query])
        gallery_features = query_features if gallery == query else self._embed(infer, [shot.path for shot in gallery])
        np.savez(
            embeddings := io.BytesIO(),
            query=query_features.numpy(),
            query_files=[shot.name for shot in query],
            gallery=gallery_features.numpy(),
            gallery_files=[shot.name for shot in gallery],
        )

        top = config.predict.top
        rankings = rank(query_features, gallery_features, verify, config.eval.cascade)
        rows: list[Sequence[object]] = [("query", "rank", "gallery", "squared_distance")]
        with Results(out) as results:
            results.write("embeddings.npz", embeddings.getvalue())
            for shot, name, ranking in zip(query, distinct([shot.path.stem for shot in query]), rankings, strict=True):
                best = [index for index in ranking.by_cascade[: top + 1] if not shot.path.samefile(gallery[index].path)]
                found = []
                for place, index in enumerate(best[:top], 1):
                    rows.append([_cell(shot), place, _cell(gallery[index]), f"{ranking.distances[index]:.6g}"])
                    found.append((gallery[index].read(), _verdict(shot, gallery[index], config.eval.camera_filter)))
                results.write(f"ranked/{name}.png", ranked_row(shot.read(), found))
            results.write("ranking.csv", csv_bytes(rows))
        return results.written

    def _embed(self, infer: Infer, images: Sequence[ImageFile]) -> Tensor:
        """Return the images' features, computed a batch at a time."""
        size, step, features = self.config.data.size, self.eval_batch_size(), []
        for start in range(0, len(images), step):
            batch = [as_input(read_rgb(each, self.reading.bits), size) for each in images[start : start + step]]
            features.append(infer({"image": torch.stack(batch)}))
        return torch.cat(features)


def _cell(shot: Shot) -> str:
    """Return a shot's path for a table, in a form that a spreadsheet does not take for a formula."""
    return f"./{shot.name}" if shot.name.lstrip().startswith(("=", "+", "-", "@")) else shot.name


def _verdict(query: Shot, found: Shot, camera_filter: bool) -> MatchKind:
    if {query.identity, found.identity} & {_UNKNOWN, JUNK}:
        return "unknown"
    if query.identity != found.identity:
        return "wrong"
    return "ignored" if camera_filter and query.camera is not None and query.camera == found.camera else "match"


def _search_in(files: Sequence[Path], data: PeopleData) -> tuple[list[Shot], list[Shot]]:
    """Return the queries and the gallery that the command's files and folders mean."""
    reading = Reading(data.bits)

    def shots(given: Sequence[Path]) -> list[Shot]:
        named = ((path, market_name(path.name)) for path in images_in(given, _USAGE))
        return [Shot(path, own.get("group", _UNKNOWN), own.get("camera"), reading) for path, own in named]

    if len(files) == 1 and files[0].is_dir():
        rows = find_people(tree := Tree.of(files[0]), replace(data, name=""))  # only a layout with splits counts
        for step in (leave_out_masks, leave_out_nobody):
            step(tree, rows)
        people = people_in(Table(tree.root, (), (), rows), reading, {})
        if people.query and people.gallery:
            return people.query, people.gallery
    return (shots(files[:-1]), shots(files[-1:])) if len(files) > 1 and files[-1].is_dir() else (shots(files),) * 2
