"""The matting data sets by name: what each looks like on disk, and where to get it."""

from onecard.data.archives.downloads import Download
from onecard.data.catalogue import OWN_SPLITS, DataSet
from onecard.data.matting.composed import find_composed
from onecard.data.matting.plain import find_alphamatting, find_own
from onecard.data.matting.sample import SIDE

# Backgrounds that no list names, and the lists and copies that other repositories make.
_COMPOSED_EXTRAS = (
    r"(^|/)(train201[47]|VOCdevkit|JPEGImages|(fg|alpha|mask|gt|bg|merged)(_test)?)/"
    r"|(_names|[fb]g_(train|test))\.txt$|_list\.json$"
)
_PLAIN = "image/NAME.jpg with alpha/NAME.png, or fg/NAME.png with alpha/NAME.png and any photographs in bg/"
_TERMS = "It is for non-commercial use."
_BACKGROUNDS = (
    Download("train2014.zip", "cocodataset.org/#download", "(train201[47]|bg)/.*", also="train2017"),
    Download(
        "VOCtrainval_11-May-2012.tar",
        "host.robots.ox.ac.uk/pascal/VOC/voc2012",
        "(jpegimages|bg_test|test.*/bg)/.*",
        also="voctrainval_14-jul-2008|voc2008test",
    ),
)
_ADOBE = Download("Adobe_Deep_Matting_Dataset.zip", "the authors of Deep Image Matting, on request", ".*_fg_names.txt")
_DISTINCTIONS = Download("Distinctions-646.rar", "the authors of HAttMatting, on request", "t\\w+/gt/.*")
# These archives have their pictures at the top, and all under the same names.
_ALPHAMATTING = tuple(
    Download(f"{name}.zip", "alphamatting.com/datasets.php", f"{kind}_training_.*/.*" * (size == "lowres"), name)
    for size in ("lowres", "highres")
    for kind in ("input", "gt", "trimap")
    for name in [f"{kind}_training_{size}"]
)

DATA_SETS = {
    "composition1k": DataSet(
        "Combined_Dataset/{Training_set,Test_set}/ with their lists of names, beside train2014/ and VOCdevkit/",
        note=_TERMS,
        find=find_composed,
        extras=_COMPOSED_EXTRAS,
        largest=(1920, 1920),
        published=(34_480, 1000),
        downloads=(_ADOBE, *_BACKGROUNDS),
    ),
    "distinctions646": DataSet(
        "Distinctions-646/{Train,Test}/{FG,GT}/ with bg_train.txt and bg_test.txt, beside train2014/ and VOCdevkit/",
        note=_TERMS,
        find=find_composed,
        extras=_COMPOSED_EXTRAS,
        downloads=(_DISTINCTIONS, *_BACKGROUNDS),
    ),
    "alphamatting": DataSet(
        "{input,gt}_training_lowres/GTnn.png and trimap_training_lowres/Trimap{1,2}/GTnn.png",
        find=find_alphamatting,
        extras="(training_highres|(input|trimap)_(low|high)res)/",
        downloads=_ALPHAMATTING,
    ),
    "folder": DataSet(_PLAIN, find=find_own, steps=OWN_SPLITS),
    "sample": DataSet(largest=(SIDE, SIDE)),
}
