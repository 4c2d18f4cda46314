"""The video data sets by name: what each looks like on disk, and how it is split."""

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import OWN_SPLITS, DataSet
from onecard.data.pairing import leave_out_beside_train
from onecard.data.table import UNUSED
from onecard.data.video import layouts

_PUBLISHED_TRAIN, _PUBLISHED_END = 3000, 3200  # of YouTube-VOS's sorted training videos
_YOUTUBE, _DAVIS = "the links to the 2018 version on youtube-vos.org", "davischallenge.org"
_STEPS = leave_out_beside_train, layouts.first_of_each_name
_EXTRAS = (
    r"(^|/)(proposals|ImageSets/(201\d|\d+p)|Scribbles|Annotations_\w+)/"
    r"|(^|/)(categories\.json|db_\w+\.ya?ml|palette\.txt)$"
)


def authors_videos(names: list[str]) -> dict[str, str]:
    """Return the splits of YouTube-VOS's later training videos: the authors validate on some and leave out the rest."""
    if len(names) < _PUBLISHED_END:
        return {}
    held = dict.fromkeys(names[_PUBLISHED_TRAIN:_PUBLISHED_END], "val")
    return held | dict.fromkeys(names[_PUBLISHED_END:], UNUSED)


DATA_SETS = {
    "youtubevos": DataSet(
        "{train,valid}/{JPEGImages,Annotations}/<video>/ and {train,valid}/meta.json",
        find=layouts.find_videos,
        steps=_STEPS,
        extras=_EXTRAS,
        held=authors_videos,
        published=(1641 * 16, 200 * 27),  # videos, of about so many frames
        downloads=(
            Download("train.zip", _YOUTUBE, "train\\w*/jpegimages/.*/.*", "train"),
            Download("valid.zip", _YOUTUBE, "valid\\w*/jpegimages/.*/.*", "valid"),
        ),
    ),
    "davis": DataSet(
        "{JPEGImages,Annotations}/480p/<video>/ and ImageSets/2017/{train,val}.txt",
        find=layouts.find_videos,
        steps=_STEPS,
        extras=_EXTRAS,
        downloads=(
            Download(
                "DAVIS-2017-trainval-480p.zip",
                _DAVIS,
                "imagesets/.*/val.txt",
                also="davis-2017-trainval-full-resolution|davis-data",  # the second is the 2016 data
            ),
            # It has files of the same names as the other.
            Download("DAVIS-2017-test-dev-480p.zip", _DAVIS, into="test-dev"),
        ),
    ),
    "folder": DataSet(
        "frames/<video>/NAME.jpg and masks/<video>/NAME.png, optionally within train/ and val/",
        find=layouts.find_videos,
        steps=(*OWN_SPLITS, layouts.name_apart, layouts.move_unscored_to_test),
        extras=_EXTRAS,
    ),
    "sample": DataSet(),
}
