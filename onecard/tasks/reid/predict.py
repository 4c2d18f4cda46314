"""`onecard predict` for ReID: which images the arguments mean, their embeddings, and each query's ranked gallery."""

import csv
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from onecard.data.files import describe, files_below
from onecard.data.images import write_image
from onecard.data.reid.catalogue import look_for_people, without_junk
from onecard.data.reid.layouts import market_shot
from onecard.data.reid.people import JUNK, Shot
from onecard.data.reid.pictures import Verdict, ranked_row
from onecard.data.reid.ranking import Verify, rank
from onecard.messages import UserError, log
from onecard.tasks.reid.config import ReIDConfig

_USAGE = "Give QUERY... GALLERY_FOLDER, or images to rank against each other, or one data set's folder."
_UNKNOWN = ""  # the identity of an image whose name does not give one


def predict_rankings(
    embed: Callable[[list[Shot]], Tensor], verify: Verify, files: Sequence[Path], out: Path, config: ReIDConfig
) -> list[Path]:
    query, gallery = _search_in(files, out / "ranked", config.data.boxes)
    log.info(f"Ranking {len(gallery):,} image(s) for each of {len(query):,}.")
    query_features = embed(query)
    gallery_features = query_features if gallery == query else embed(gallery)
    written = [out / "embeddings.npz", out / "ranking.csv"]
    np.savez(
        written[0],
        query=query_features.numpy(),
        query_files=[str(shot.path) for shot in query],
        gallery=gallery_features.numpy(),
        gallery_files=[str(shot.path) for shot in gallery],
    )

    top, rankings = config.predict.top, rank(query_features, gallery_features, verify, config.eval.cascade)
    with written[1].open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        table = csv.writer(file)
        table.writerow(["query", "rank", "gallery", "squared_distance"])
        for shot, name, ranking in zip(query, _picture_names(query), rankings, strict=True):
            best = [index for index in ranking.by_cascade[: top + 1] if not shot.path.samefile(gallery[index].path)]
            found = []
            for place, index in enumerate(best[:top], 1):
                table.writerow([shot.path, place, gallery[index].path, f"{ranking.distances[index]:.6g}"])
                found.append((gallery[index].read(), _verdict(shot, gallery[index], config.eval.camera_filter)))
            written.append(out / "ranked" / name)
            write_image(written[-1], ranked_row(shot.read(), found))
    return written


def _verdict(query: Shot, found: Shot, camera_filter: bool) -> Verdict:
    if {query.identity, found.identity} & {_UNKNOWN, JUNK}:
        return "unknown"
    if query.identity != found.identity:
        return "wrong"
    return "ignored" if camera_filter and query.camera is not None and query.camera == found.camera else "match"


def _picture_names(query: list[Shot]) -> list[str]:
    """Numbered, if any two would be one file where letter case does not count."""
    if max(Counter(shot.path.stem.lower() for shot in query).values()) == 1:
        return [f"{shot.path.stem}.png" for shot in query]
    return [f"{number}_{shot.path.stem}.png" for number, shot in enumerate(query, 1)]


def _search_in(files: Sequence[Path], pictures: Path, boxes: str) -> tuple[list[Shot], list[Shot]]:
    if len(files) == 1 and files[0].is_dir() and (people := look_for_people(files[0], boxes)):
        people = without_junk(people)
        if people.query and people.gallery:
            return people.query, people.gallery
    if len(files) > 1 and files[-1].is_dir():
        return _shots_in(files[:-1], pictures), _shots_in(files[-1:], pictures)
    everyone = _shots_in(files, pictures)
    return everyone, everyone


def _shots_in(files: Sequence[Path], pictures: Path) -> list[Shot]:
    paths: dict[Path, Path] = {}  # by where they really are, so that none comes twice
    for file in files:
        found = list(files_below(file, {pictures.resolve()})) if file.is_dir() else [file]
        if not found:
            raise UserError(f"There is no image in {file}, which holds {describe(file)}. {_USAGE}")
        paths |= {path.resolve(): path for path in found}
    return [market_shot(path) or Shot(path, _UNKNOWN) for path in paths.values()]
