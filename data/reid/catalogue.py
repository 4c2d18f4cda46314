"""The data sets of people by name: what each looks like on disk, and how large it is."""

from dataclasses import dataclass
from functools import partial

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet
from onecard.data.lists import split_by_lists
from onecard.data.reid.layouts import find_people
from onecard.data.reid.tidying import leave_out_masks, leave_out_nobody, question_identities

_TIDYING = leave_out_masks, leave_out_nobody, question_identities
# Market-1501's boxes and layumi's copy, the other kind of CUHK03's boxes, MSMT17's validation, the lists, and poses.
_EXTRAS = (
    r"(^|/)(gt_bbox|gt_query|pytorch|(images_)?(detected|labeled)|poses|(mask_)?train(_v2)?/\d{4}(?=/\d{4}_\d{3}_))/"
    r"|(^|/)((meta|splits\w*|poses)\.json|cuhk-?03[\w-]*\.mat)$"
)


@dataclass(frozen=True)
class PeopleSet(DataSet):
    official: tuple[tuple[int, int], ...] = ()  # (queries, gallery images) of a complete copy
    single_shot: bool = False


_people = partial(PeopleSet, find=find_people, steps=_TIDYING, extras=_EXTRAS)
_MARKET = "{bounding_box_train, query, bounding_box_test}/0002_c1*.jpg"
_MARKET_PAGE = "zheng-lab.cecs.anu.edu.au/Project/project_reid.html"
_RAW = "The raw cuhk-03.mat is not read."
_MARK = "bounding_box_train/.*"
_OPEN_REID = "images/ beside meta.json and splits.json"
_FOLDER = "<identity>/*.jpg or <identity>/<camera>/*.jpg, directly or inside train/, query/ and gallery/"

DATA_SETS = {
    "market1501": _people(
        f"{_MARKET}, or {_OPEN_REID}",
        official=((3368, 15913),),
        published=(51_744, 1427),
        downloads=(Download("Market-1501-v15.09.15.zip", _MARKET_PAGE, _MARK, also="market-?1501"),),
    ),
    "cuhk03np": _people(
        f"cuhk03-np/detected/{_MARKET}",
        official=((1400, 5332), (1400, 5328)),
        downloads=(Download("cuhk03-np.zip", "the links in github.com/zhunzhong07/person-re-ranking", _MARK),),
        note=_RAW,
    ),
    "cuhk03": _people(
        _OPEN_REID, single_shot=True, note=f"Get it by the link in the README of github.com/yxgeee/FD-GAN. {_RAW}"
    ),
    "msmt17": _people(
        "list_{train,query,gallery}.txt beside train/ and test/, or mask_train_v2/ and mask_test_v2/",
        official=((11659, 82161),),
        downloads=(
            Download(
                "MSMT17_V1.tar.gz", "Peking University, under an agreement", "list_query.txt", also="msmt17(_v2)?"
            ),
        ),
    ),
    "dukemtmc": _people(
        f"{_MARKET}, or {_OPEN_REID}",
        note="Duke University withdrew DukeMTMC in 2019, because its recording and release broke the approved ethics "
        "protocol. Prefer another data set.",
        official=((2228, 17661),),
    ),
    "folder": _people(_FOLDER, steps=(split_by_lists, *_TIDYING)),
    "sample": PeopleSet(),
}
