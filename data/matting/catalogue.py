"""The matting data sets by name: what each looks like on disk, and how it is split."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import DataSet, not_found
from onecard.data.matting.composed import PARTS, CompositeFolder
from onecard.data.matting.plain import MOST_SCORED_BACKGROUNDS, ROLES, find_alphamatting, find_plain
from onecard.data.matting.sample import SIDE, Furball, furballs
from onecard.data.matting.scene import Files
from onecard.data.pairing import name_below
from onecard.data.splits import HoldOut
from onecard.messages import UserError, log, notice

MatteSource = Files | Furball  # where a scene comes from
Finish = Callable[[list[Files]], list[Files]]  # applied to each part when it is found

_PLAIN = "image/NAME.jpg with alpha/NAME.png, or fg/NAME.png with alpha/NAME.png and any photographs in bg/"
_PHOTOS = "Its backgrounds are COCO's train2014 and PASCAL VOC 2012, which go in the same folder."
_BACKGROUNDS = (
    Download("train2014.zip", "cocodataset.org/#download", ("train201[47]", "bg"), also=("train2017",)),
    Download(
        "VOCtrainval_11-May-2012.tar",
        "host.robots.ox.ac.uk/pascal/VOC/voc2012",
        ("jpegimages", "bg_test", "test*/bg"),
        also=("voctrainval_14-jul-2008", "voc2008test"),
    ),
)
_ADOBE = Download(
    "Adobe_Deep_Matting_Dataset.zip", "the authors of Deep Image Matting, on request", ("*_fg_names.txt",)
)
_DISTINCTIONS = Download("Distinctions-646.rar", "the authors of HAttMatting, on request", ("t*/gt",))
# These archives have their pictures at the top, and all under the same names.
_ALPHAMATTING = tuple(
    Download(f"{name}.zip", "alphamatting.com/datasets.php", (f"{kind}_training_*",), name, optional=size == "highres")
    for size in ("lowres", "highres")
    for kind in ("input", "gt", "trimap")
    for name in [f"{kind}_training_{size}"]
)

DATA_SETS = {
    "composition1k": DataSet(
        "Combined_Dataset/{Training_set,Test_set}/ with their lists of names, beside train2014/ and VOCdevkit/",
        f"Ask the authors of Deep Image Matting for Adobe's data set, which is for non-commercial use. {_PHOTOS}",
        largest=(1920, 1920),
        published=(34_480, 1000),
        downloads=(_ADOBE, *_BACKGROUNDS),
    ),
    "distinctions646": DataSet(
        "Distinctions-646/{Train,Test}/{FG,GT}/ with bg_train.txt and bg_test.txt, beside train2014/ and VOCdevkit/",
        f"Get Distinctions-646 from the authors of HAttMatting (CVPR 2020); it is for non-commercial use. {_PHOTOS}",
        downloads=(_DISTINCTIONS, *_BACKGROUNDS),
    ),
    "alphamatting": DataSet(
        "{input,gt}_training_lowres/GTnn.png and trimap_training_lowres/Trimap{1,2}/GTnn.png",
        "Download the training images, their truth and their trimaps from alphamatting.com.",
        downloads=_ALPHAMATTING,
    ),
    "folder": DataSet(_PLAIN),
    "sample": DataSet(largest=(SIDE, SIDE)),
}


class Splits:
    """A data set's `train`, `val` and `test`, each found when it is first asked for.

    A benchmark of composites validates on `val_fraction` of its training pairs, or with 0 on its test set. Other
    data validates on its own val/ or test/ folder, unless a fraction is given, and is otherwise split by matte.
    """

    def __init__(self, name: str, root: Path, hold_out: HoldOut, *folders: str | None, finish: Finish = list) -> None:
        self.name, self.root, self.hold_out, self.folders = name, root, hold_out, folders
        self.finish = finish
        self._benchmark = CompositeFolder(root)
        self._parts: dict[str, list[Files]] = {}

    @property
    def holds_out_pairs(self) -> bool:
        return self.name in PARTS and bool(self.hold_out.fraction)

    def __getitem__(self, split: str) -> Sequence[MatteSource]:
        found = self._find(split)
        if not found and split == "test" and self.name not in PARTS:
            log.info("There is no test/ folder, so the val split stands in. data.split=all scores everything.")
            found = self._find("val")
        if not found:
            raise (
                UserError(f"{self.root} has no {split} split. Check data.split.")
                if self._find("all") and self.name not in PARTS
                else self._not_found()
            )
        return found

    def present(self) -> dict[str, Sequence[MatteSource]]:
        found: dict[str, Sequence[MatteSource]] = {split: self._find(split) for split in ("train", "val", "test")}
        if not any(found.values()):
            raise self._not_found()
        return {split: samples for split, samples in found.items() if samples}

    def _find(self, split: str) -> Sequence[MatteSource]:
        if self.name == "sample":
            return [] if split == "test" else furballs("train" if split == "train" else "val")
        if split == "all":
            return [each for part in ("train", "val", "test") for each in self._part(part)]
        if split == "test":
            # The public truth of alphamatting.com is one set, which papers score whole.
            return self._part("train" if self.name == "alphamatting" else "test")
        if self.name in PARTS and not self.holds_out_pairs:
            return self._part("train" if split == "train" else "test")
        return self._train_and_val[split == "val"]

    def _part(self, part: str) -> list[Files]:
        if part not in self._parts:
            listed = PARTS.get(self.name, {}).get(part)
            found = self._benchmark.find(listed) if listed else [] if self.name in PARTS else self._plain.get(part, [])
            self._parts[part] = self.finish(found)
        return self._parts[part]

    @cached_property
    def _plain(self) -> dict[str, list[Files]]:
        if self.name == "alphamatting":
            return {"train": find_alphamatting(self.root)}
        return find_plain(self.root, *self.folders, split_by=self.hold_out.by)

    @cached_property
    def _train_and_val(self) -> tuple[list[Files], list[Files]]:
        train = self._part("train")
        if self.holds_out_pairs:  # as published: so many of a fixed list, and both sides share their foregrounds
            self.hold_out.by = "position"
            return self.hold_out.split(train, _name_of_pair) if train else ([], [])
        val = self._part("val") or self._part("test")
        if not train or (val and not self.hold_out.fraction):
            return train, val
        by_matte: dict[Path, list[Files]] = {}
        for each in train:
            by_matte.setdefault(each.alpha, []).append(each)
        kept, held = self.hold_out.split(
            list(by_matte.values()), lambda group: name_below(self.root, group[0].alpha, ROLES["alpha"])
        )
        return list(chain(*kept)), list(chain(*(group[:MOST_SCORED_BACKGROUNDS] for group in held)))

    def _not_found(self) -> UserError:
        return not_found(
            self.name,
            self.root,
            DATA_SETS,
            lambda name: name != "sample" and Splits(name, self.root, HoldOut())._find("all"),
        )


def _name_of_pair(pair: Files) -> str:
    return f"{pair.alpha.stem}/{(pair.background or pair.image or pair.alpha).stem}"


def warn_of_made_trimaps(samples: Sequence[MatteSource]) -> None:
    if count := sum(isinstance(each, Files) and each.trimap is None for each in samples):
        notice(
            f"{count:,} of {len(samples):,} scored sample(s) have no trimap, so theirs are made from the true mattes "
            "with a fixed seed. Scores depend heavily on the trimaps: these do not compare with published ones."
        )
