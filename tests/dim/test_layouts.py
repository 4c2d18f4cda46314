import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onecard.messages import UserError
from tests.dim.files import STEMS, disc, photo, save, trimap, write_adobe, write_folder, write_list
from tests.helpers import task_for


def sources(name, split, fraction="null"):
    task = task_for("dim_stage1_1gpu", f"data.name={name}", "data.root=root", f"data.val_fraction={fraction}")
    found = task.sources(split)
    assert not task.strays()
    return found


def counts(cli, *words, config="dim_1gpu"):
    report = cli("data", "--config", config, "data.root=root", *words, "--json").json
    assert report["problems"] == []
    return report["splits"]


def test_composition_1k_pairs_follow_the_lists():
    write_adobe("root")
    pairs = [
        (each.foreground.stem, each.background.stem, each.trimap.stem) for each in sources("composition1k", "test")
    ]
    assert pairs == [
        ("zebra (1)", "2008_000009", "zebra (1)_0"),
        ("zebra (1)", "2008_000008", "zebra (1)_1"),
        ("a_cat", "2008_000007", "a_cat_0"),
        ("a_cat", "2008_000006", "a_cat_1"),
    ]


def test_a_test_image_is_the_official_composite():
    write_adobe("root")
    source = sources("composition1k", "test")[0]
    enlarged = Image.open(source.background).resize((67, 40), Image.Resampling.BICUBIC)  # 50x30, by 4/3, rounded up
    alpha = disc()[..., None] / 255
    expected = np.floor(alpha * photo(0) + (1 - alpha) * np.asarray(enlarged)[:, :48])
    difference = np.abs(source.read().picture() - expected)
    assert difference.max() <= 1
    assert difference.mean() < 0.01  # float32 against float64


def test_each_recipe_validates_as_published(cli):
    write_adobe("root")
    assert counts(cli) == {"train": 8, "val": 2, "test": 4}
    assert counts(cli, config="dim_stage1_1gpu") == {"train": 10, "val": 4, "test": 4}
    default, staged = (task_for(name, "data.root=root") for name in ("dim_1gpu", "dim_stage1_1gpu"))
    assert (default.best[0], staged.best[0]) == ("loss", "sad")
    assert not set(default.data["train"]) & set(default.data["val"])


@pytest.mark.parametrize(("fraction", "shares"), [("null", True), (0, False)])
def test_the_published_validation_says_that_it_shares_foregrounds(caplog, fraction, shares):
    write_adobe("root")
    task_for("dim_1gpu", "data.root=root", f"data.val_fraction={fraction}").eval_set("val")
    assert ("validation has the foregrounds of training" in caplog.text) == shares


def test_coco_2017_serves():
    write_adobe("root")
    for path in Path("root/train2014").rename("root/train2017").iterdir():
        path.rename(path.with_name(path.name.removeprefix("COCO_train2014_")))
    assert sources("composition1k", "train")[0].background == Path("root/train2017/000000000009.jpg")


def test_missing_backgrounds_are_named_and_spare_the_other_part():
    write_adobe("root")
    shutil.rmtree("root/train2014")
    assert len(sources("composition1k", "test")) == 4
    with pytest.raises(UserError, match=r"10 of the backgrounds.*COCO_train2014_000000000009.*cocodataset"):
        sources("composition1k", "train")


def test_a_lost_foreground_or_a_cut_list_never_shifts_the_pairs():
    train, test = write_adobe("root")
    (train / "Other/fg/a_cat.jpg").unlink()
    write_list(test / "test_bg_names.txt", ["2008_000009.jpg"] * 3)
    for split, message in (("train", "matte of a_cat"), ("test", "cannot share equally")):
        with pytest.raises(UserError, match=message):
            sources("composition1k", split)


def test_the_default_repository_s_layout(caplog):
    _, test = write_adobe("root/data")
    (test / "Adobe-licensed images/fg").rename("root/data/fg_test")
    (test / "Adobe-licensed images/alpha").rename("root/data/mask_test")
    Path("root/data/VOCdevkit/VOC2012/JPEGImages").rename("root/data/bg_test")
    assert sources("composition1k", "test")[3].background == Path("root/data/bg_test/2008_000006.jpg")

    shutil.rmtree("root/data/bg_test")
    for index in range(4):
        save(f"root/data/merged_test/{index // 2}_{index}.png", photo(index))
    last = sources("composition1k", "test")[3]
    assert (last.image.name, last.alpha.name, last.trimap.name) == ("1_3.png", "a_cat.png", "a_cat_1.png")
    assert "stored composites stand in" in caplog.text


@pytest.mark.parametrize("wrap", [list, lambda records: {"data_list": records}])
def test_mmagic_s_layout(wrap):
    layers = {"alpha": disc(), "fg": photo(0), "bg": photo(1), "merged": photo(2), "trimap": trimap()}
    record = {f"{name}_path": f"Test_set/{name}/x.png" for name in layers}
    for name, layer in layers.items():
        save(f"root/Test_set/{name}/x.png", layer)
    Path("root/test_list.json").write_text(json.dumps(wrap([record])))
    (source,) = sources("composition1k", "test")
    scene = source.read()
    read = scene.alpha, scene.foreground, scene.background, scene.picture(), source.given_trimap()
    np.testing.assert_equal(read, tuple(layers.values()))

    Path("root/test_list.json").write_text("[{}]")
    with pytest.raises(UserError, match=r"test_list\.json does not hold records"):
        sources("composition1k", "test")


@pytest.mark.parametrize(("folder", "matte"), [("root/Test_set", "alpha/a_cat"), ("root", "alpha_copy/a_cat_7")])
def test_indexnet_s_and_gca_s_layouts(folder, matte):
    save(f"{folder}/merged/a_cat_7.png", photo(0))
    save(f"{folder}/trimaps/a_cat_7.png", trimap())
    path = save(f"{folder}/{matte}.png", disc())
    (source,) = sources("composition1k", "test")
    assert (source.alpha, source.trimap.stem) == (path, "a_cat_7")


def test_distinctions_646_makes_trimaps_and_says_so(cli, caplog):
    for part, each in (("Train", 5), ("Test", 1)):
        for stem in STEMS:
            save(f"root/Distinctions-646/{part}/FG/{stem}.png", photo(0))
            save(f"root/Distinctions-646/{part}/GT/{stem}.png", disc())
        write_list(f"root/Distinctions-646/{part}/bg_{part.lower()}.txt", ["b.jpg"] * 2 * each + [""], "\r\n")
    save("root/JPEGImages/b.jpg", photo(1))
    task = task_for("dim_1gpu", "data.name=distinctions646", "data.root=root")
    task.eval_set("test")
    assert "do not compare with published ones" in caplog.text
    assert counts(cli, "data.name=distinctions646") == {"train": 8, "val": 2, "test": 2}


def test_alphamatting_com(cli):
    for name in ("GT01.png", "GT02.png", "GT03.png"):
        save(f"root/input_training_lowres/{name}", photo(0))
        save(f"root/gt_training_lowres/{name}", np.dstack([disc()] * 3))
        for number in (1, 2):
            path = save(f"root/trimap_training_lowres/Trimap{number}/{name}", trimap())
            Image.fromarray(trimap()).quantize(3).save(path)
    assert counts(cli, "data.name=alphamatting") == {"train": 4, "val": 2, "test": 6}
    np.testing.assert_array_equal(sources("alphamatting", "test")[0].given_trimap(), trimap())


def test_own_foregrounds_are_split_by_matte():
    for index in range(4):
        save(f"root/fg/{index}.png", np.dstack([photo(index), disc()]))
    with pytest.raises(UserError, match="need backgrounds"):
        sources("folder", "train")
    for index in range(3):
        save(f"root/bg/{index}.jpg", photo(index, (9, 9)))
    train, val = (sources("folder", split, 0.25) for split in ("train", "val"))
    assert (len(train), len(val)) == (9, 3)
    assert not {each.alpha for each in train} & {each.alpha for each in val}
    np.testing.assert_array_equal(val[0].read().alpha, disc())


def test_own_images_keep_their_split(cli):
    write_folder("root/train", 3)
    write_folder("root/val", 2, trimaps=True)
    assert counts(cli, "data.name=folder") == {"train": 3, "val": 2}
    assert sources("folder", "test") == sources("folder", "val")
    assert len(sources("folder", "all")) == 5


def test_faults_in_a_folder_are_named(cli):
    write_folder("root", 3)
    assert "set data.name=folder" in cli("data", "--config", "dim_1gpu", "data.root=root", status=2).err
    save("root/alpha/1.png", disc((9, 9)))
    with pytest.raises(UserError, match=r"1\.jpg is 48x40 but .*1\.png is 9x9"):
        [each.read() for each in sources("folder", "all")]
    Path("root/alpha/1.png").unlink()
    said = cli("data", "--config", "dim_1gpu", "data.name=folder", "data.root=root", status=2).err
    assert re.search(r"no alpha file for .*1\.jpg", said)
