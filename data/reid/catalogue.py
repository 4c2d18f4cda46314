"""The data sets by name, and finding one below a folder in any of its layouts."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet, not_found
from onecard.data.files import find_folders, the_only
from onecard.data.migration import LATER_SUFFIXES
from onecard.data.reid import layouts, listed
from onecard.data.reid.people import JUNK, People, Shot, identities_of
from onecard.data.reid.synthetic import drawn_people
from onecard.data.reid.tidying import tidied
from onecard.messages import UserError, log, notice

_DEPTH = 3  # archives unpack into a folder of their own, and other toolkits add one more


@dataclass(frozen=True)
class PeopleSet(DataSet):
    official: tuple[tuple[int, int], ...] = ()  # (queries, gallery images) of a complete copy
    single_shot: bool = False


_MARKET = "{bounding_box_train, query, bounding_box_test}/0002_c1*.jpg"
_MARKS = ("bounding_box_train", "splits.json")
_OPEN_REID = "images/ beside meta.json and splits.json"
_FOLDER = "<identity>/*.jpg or <identity>/<camera>/*.jpg, directly or inside train/, query/ and gallery/"

DATA_SETS = {
    "market1501": PeopleSet(
        f"{_MARKET}, or {_OPEN_REID}",
        "Download Market-1501-v15.09.15.zip from the Market-1501 page of its first author, Liang Zheng.",
        ((3368, 15913),),
        published=(51_744, 1427),
        downloads=(
            Download(
                "Market-1501-v15.09.15.zip",
                "Liang Zheng's Market-1501 page",
                _MARKS,
                also=("market1501", "market-1501"),
            ),
        ),
    ),
    "cuhk03np": PeopleSet(
        f"cuhk03-np/detected/{_MARKET}",
        "Download cuhk03-np.zip by the links in the CUHK03-NP folder of github.com/zhunzhong07/person-re-ranking.",
        ((1400, 5332), (1400, 5328)),
        downloads=(Download("cuhk03-np.zip", "the links in github.com/zhunzhong07/person-re-ranking", _MARKS),),
    ),
    "cuhk03": PeopleSet(
        _OPEN_REID,
        "Download the prepared CUHK03 by the link in the README of github.com/yxgeee/FD-GAN.",
        single_shot=True,
    ),
    "msmt17": PeopleSet(
        "list_{train,query,gallery}.txt beside train/ and test/, or mask_train_v2/ and mask_test_v2/",
        "Ask its authors at Peking University for MSMT17, which they give out under a signed agreement.",
        ((11659, 82161),),
        downloads=(
            Download(
                "MSMT17_V1.tar.gz", "its authors, under an agreement", ("list_query.txt",), also=("msmt17", "msmt17_v2")
            ),
        ),
    ),
    "dukemtmc": PeopleSet(
        f"{_MARKET}, or {_OPEN_REID}",
        "Duke University withdrew DukeMTMC in 2019, because its recording and release broke the approved ethics "
        "protocol. Prefer another data set.",
        ((2228, 17661),),
    ),
    "folder": PeopleSet(_FOLDER),
    "sample": PeopleSet(),
}


def find_people(name: str, root: Path, boxes: str = "detected", split_by: str = "source") -> People:
    """The data set below `root`, without junk. Its counts are logged."""
    people = drawn_people() if name == "sample" else look_for_people(root, boxes, name == "folder", split_by)
    if people is None:
        raise _not_found(name, root)
    if bool(people.query) != bool(people.gallery):
        raise UserError(
            f"{root} has {len(people.query):,} queries and {len(people.gallery):,} gallery images. Add the missing "
            f"part: data.name={name} expects {DATA_SETS[name].layout}."
        )
    junk = sum(shot.identity == JUNK for shot in {*people.train, *people.val, *people.query, *people.gallery})
    people = without_junk(people, LATER_SUFFIXES if split_by == "position" else ())
    _report(name, people, junk)
    return people


def look_for_people(root: Path, boxes: str, bare: bool = False, split_by: str = "source") -> People | None:
    """`bare` also accepts identities' folders without splits, which almost any tree of pictures resembles."""
    by_split = partial(layouts.read_split_folders, split_by=split_by)
    readers: list[tuple[Callable[[Path], bool], Callable[[Path], People]]] = [
        (layouts.is_market, layouts.read_market),
        (listed.is_open_reid, listed.read_open_reid),
        (listed.is_msmt, listed.read_msmt),
        (partial(listed.has_cuhk_lists, boxes=boxes), partial(listed.read_cuhk_lists, boxes=boxes)),
        (layouts.has_split_folders, by_split),
        (lambda folder: split_by == "source" and layouts.has_flat_splits(folder), by_split),
    ]
    found = list(find_folders(root, lambda folder: any(holds(folder) for holds, _ in readers), _DEPTH))
    found = [folder for folder in found if folder.name.lower() == boxes] or found  # CUHK03-NP has both kinds
    if folder := the_only(found):
        people = next(read for holds, read in readers if holds(folder))(folder)
    elif bare and (folder := next(find_folders(root, layouts.has_identity_folders, _DEPTH), None)):
        people = layouts.read_identity_folders(folder, split_by)
    else:
        return None
    people = tidied(people) if split_by == "source" else people
    return people if people.train or people.query or people.gallery else None


def without_junk(people: People, suffixes: Collection[str] = ()) -> People:
    def is_kept(shot: Shot) -> bool:
        return shot.identity != JUNK and not (suffixes and shot.path.suffix.lower() in suffixes)

    return people.map(lambda shots: list(filter(is_kept, shots)))


def _report(name: str, people: People, junk: int) -> None:
    sought = set(identities_of(people.query))
    distractors = sum(shot.identity not in sought for shot in people.gallery)
    log.info(
        f"{name}: {len(people.train):,} training images of {len(identities_of(people.train)):,} identities, "
        f"{len(people.query):,} queries, {len(people.gallery):,} gallery images with {distractors:,} distractors "
        f"among them; {junk:,} junk images dropped."
    )
    official = DATA_SETS[name].official
    if official and people.marks_queries and (len(people.query), len(people.gallery)) not in official:
        notice(
            f"The whole of {name} has {official[0][0]:,} queries and {official[0][1]:,} gallery images, so scores "
            "on this data are not comparable with published ones."
        )
    if name == "dukemtmc":
        notice(DATA_SETS[name].source)


def _not_found(name: str, root: Path) -> UserError:
    error = not_found(name, root, DATA_SETS, lambda other: other == "folder" and layouts.has_identity_folders(root))
    if any(find_folders(root, lambda folder: (folder / "cuhk-03.mat").is_file(), _DEPTH)):
        return UserError(
            f"{error}\nThe raw cuhk-03.mat is not read. For data.name=cuhk03np: {DATA_SETS['cuhk03np'].source}"
        )
    return error
