import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models.vgg import cfgs, make_layers

import onecard
from onecard.data.images import normalise
from onecard.data.matting import metrics
from onecard.messages import UserError
from onecard.models.dim.default import DefaultNetwork
from onecard.models.dim.mmagic import ThreeStageNetwork
from tests import fingerprint
from tests.dim.files import disc, photo, save, trimap, write_adobe, write_folder
from tests.helpers import checkpoint, logged, reference, task_for

DEFAULT = ("--config", "dim_1gpu")
TINY = ("data.root=root", "data.crop=[32,32]", "data.workers=0")
EXACT = "memory.precision=fp64"  # in fp32, the order of a sum can round a pixel to the next grey level


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A file as the default network's code saves it: whole objects, in the format before zip files."""
    model, path = DefaultNetwork(), tmp_path_factory.mktemp("released") / "BEST_checkpoint.tar"
    model.load_state_dict(fingerprint.weights(reference("dim")["shapes"], 0, 1.9))
    content = {"epoch": 3, "model": nn.DataParallel(model), "optimizer": torch.optim.SGD(model.parameters())}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path, model.cpu().eval()


def matte_by(model, rgb, guide):
    inputs = torch.from_numpy(np.concatenate([normalise(rgb), guide[None] / np.float32(255)]))
    with torch.no_grad():
        alpha = copy.deepcopy(model).double()(inputs[None].double())[0]
    return np.where(guide == 128, (255 * alpha.float()).round().byte(), guide)


def test_predict_writes_the_matte_and_the_cut_out(cli, released):
    path, model = released
    files = save("cat.png", photo(0)), save("guide.png", trimap())
    cli("predict", "--config", "dim_stage1_1gpu", f"weights={path}", "out=out", EXACT, *files)  # the file's network
    expected = matte_by(model, photo(0), trimap())
    np.testing.assert_array_equal(Image.open("out/cat_alpha.png"), expected)
    np.testing.assert_array_equal(Image.open("out/cat_cutout.png"), np.dstack([photo(0), expected]))


@pytest.mark.parametrize(("size", "resize"), [((9, 70), "null"), ((90, 70), "0.5")])
def test_results_have_the_image_s_size(cli, released, size, resize):
    files = save("cat.png", photo(0, size)), save("mask.png", (disc(size) > 127).astype(np.uint8))
    cli("predict", *DEFAULT, f"weights={released[0]}", f"data.resize={resize}", "predict.mask_band=2", *files)
    for kind in ("alpha", "trimap"):
        assert Image.open(f"predictions/cat_{kind}.png").size == size[::-1]


def test_eval_scores_the_test_set_at_full_size(cli, released):
    write_adobe("root")
    scores = cli("eval", *DEFAULT, *TINY, f"weights={released[0]}", EXACT, "--json").json
    sources = task_for("dim_1gpu", "data.root=root").data["test"]
    each = [metrics.errors(matte_by(released[1], one.read().picture(), trimap()), disc(), trimap()) for one in sources]
    assert scores.pop("published") is None
    assert scores.pop("loss") == pytest.approx(1000 * scores["sad"] / (trimap() == 128).sum(), rel=0.01)
    assert scores == pytest.approx(metrics.mean_errors(each))


def test_a_diverged_network_gets_no_score():
    task, inputs = task_for("dim_1gpu"), {"truth": [disc()], "trimap": [trimap()]}
    records = task.score(inputs, torch.full((1, *disc().shape), torch.nan))
    assert np.isnan(list(task.summarise(None, records).values())).all()


def predict_mattes(files):
    return task_for("dim_1gpu").predict(None, lambda inputs: inputs["input"][:, 3], files, Path("out"))


def test_folders_are_matched_by_name_and_results_never_overwrite_each_other():
    for root in "ab":
        write_folder(root, 2, trimaps=True)
    files = [Path(root, folder) for root in "ab" for folder in ("image", "trimap")]
    assert len(set(predict_mattes(files))) == 12
    assert len(predict_mattes([Path("a")])) == 6
    save("out/0_alpha.png", 255 - trimap())
    with pytest.raises(UserError, match="would overwrite"):
        predict_mattes([Path("a/image/0.jpg"), Path("out/0_alpha.png")])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["image.png"], "image.png lacks a partner"),
        (["trimap.png", "image.png"], "comes after its image"),
        (["image.png", "small.png"], "must have one size"),
        (["image.png", "mask.png"], "predict.mask_band"),
        (["image.png", "."], "files and folders mixed"),
        (["."], "lacks image/ or trimap/"),
    ],
)
def test_predict_explains_wrong_arguments(files, message):
    pictures = {"image": photo(0), "trimap": trimap(), "small": trimap((20, 20)), "mask": disc() // 128}
    for name, picture in pictures.items():
        save(f"{name}.png", picture)
    with pytest.raises(UserError, match=message):
        predict_mattes([*map(Path, files)])


@pytest.mark.parametrize(("preset", "batch_norm"), [("dim_1gpu", True), ("dim_stage1_1gpu", False)])
def test_with_vgg_s_weights_the_encoder_is_vgg(preset, batch_norm):
    vgg = nn.ModuleDict({"features": make_layers(cfgs["D"], batch_norm)}).eval()
    vgg.load_state_dict(fingerprint.weights({key: value.shape for key, value in vgg.state_dict().items()}, 0, 1.5))
    torch.save(vgg.state_dict(), "vgg.pth")
    model, seen = onecard.load_model(preset, overrides=["model.pretrained=vgg.pth"]), []
    last = model.down5 if batch_norm else model.backbone.encoder.layer5
    last.register_forward_hook(lambda _, inputs, output: seen.append(output[0]))
    inputs = torch.rand(1, 4, 32, 32)
    with torch.no_grad():
        model(inputs)
        torch.testing.assert_close(seen[0], vgg.features(inputs[:, :3]), rtol=1e-4, atol=1e-4)


def test_another_backbone_is_refused():
    torch.save(nn.Linear(2, 2).state_dict(), "other.pth")
    with pytest.raises(UserError, match=r"other\.pth does not suit the encoder"):
        onecard.load_model("dim_1gpu", overrides=["model.pretrained=other.pth"])


def test_mmagic_s_files_and_the_refiner(caplog):
    for name, refiner in (("stage1.pth", False), ("stage3.pth", True)):
        torch.save({"state_dict": ThreeStageNetwork(refiner).state_dict()}, name)
    assert onecard.load_model("dim_stage3_1gpu", "stage3.pth").refiner is not None
    assert onecard.load_model("dim_1gpu", "stage3.pth").refiner is None
    assert "leaves out the refiner" in caplog.text
    with pytest.raises(UserError, match=r"has no refiner.*model\.stage=1"):
        onecard.load_model("dim_stage3_1gpu", "stage1.pth")


def test_a_later_stage_without_the_earlier_one_warns(caplog, released):
    onecard.load_model("dim_stage2_1gpu")
    assert "Train dim_stage1_1gpu first" in caplog.text
    with pytest.raises(UserError, match="go on from dim_stage1_1gpu"):
        onecard.load_model("dim_stage2_1gpu", released[0])


@pytest.mark.full
def test_each_stage_starts_from_the_last_one_s_run(cli):
    write_adobe("root")
    states = []
    for stage in (1, 2, 3):
        cli("train", "--config", f"dim_stage{stage}_1gpu", *TINY, "train.max_steps=1", "model.pretrained=false")
        states.append(checkpoint(f"runs/dim_stage{stage}_1gpu")["model"])
    first, second, third = states
    assert all(torch.equal(first[key], second[key]) for key in first)
    for key in ("backbone.decoder.deconv1.weight", "refiner.refine_pred.weight"):
        assert 0 < (third[key] - second[key]).abs().max() < 1.1e-5  # one step of Adam
    scores = cli("eval", *DEFAULT, *TINY, "weights=runs/dim_stage3_1gpu", "--json").json
    assert scores["sad"] == logged("runs/dim_stage3_1gpu", "val")[-1]["sad"]


@pytest.mark.full
def test_the_default_run_validates_on_held_out_crops(cli):
    write_adobe("root")
    cli("train", *DEFAULT, *TINY, "train.max_steps=1", "out=run")
    scores = cli("eval", *DEFAULT, *TINY, "weights=run", "data.split=val", "--json").json
    assert scores["loss"] == logged("run", "val")[-1]["loss"] == checkpoint("run")["history"]["best"]


@pytest.mark.full
def test_the_sample_run_learns(cli):
    result = cli("train", "--config", "dim_1gpu.yaml")
    assert "data.root=FOLDER" in result.out.splitlines()[-1]
    first, *_, last = logged("runs/dim_1gpu_sample", "val")
    assert last["sad"] < 0.6 * first["sad"]


@pytest.mark.full
def test_real_files_train_score_and_predict(cli, samples):
    words = (*DEFAULT, "data.name=folder", f"data.root={samples / 'dim' / 'animals'}", "data.resize=0.1")
    cli("train", *words, "data.crop=[48,48]", "train.max_steps=2", "train.val_every=2", "out=run")
    assert cli("eval", *words, "weights=run", "--json").json["sad"] == logged("run", "val")[-1]["sad"] > 0
    lemur = samples / "dim" / "lemur"
    cli("predict", *words, "weights=run", lemur / "lemur.png", lemur / "lemur_trimap.png")
    guide = np.asarray(Image.open(lemur / "lemur_trimap.png"))[..., 0]
    matte = np.asarray(Image.open("predictions/lemur_alpha.png"))
    np.testing.assert_array_equal(matte[guide != 102], guide[guide != 102])
    assert 0 < np.median(matte[guide == 102]) < 255
