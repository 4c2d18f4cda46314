import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import onecard
from onecard.data.images import normalise, read_rgb
from onecard.data.stereo.pair import read_pfm
from onecard.messages import UserError
from onecard.models.psmnet.network import Basic, StackedHourglass
from onecard.trainer.setup import prepare
from tests import fingerprint
from tests.helpers import checkpoint, logged, relative_error, rewritten, task_for
from tests.psmnet.files import write_folder, write_kitti, write_pair

SMALL = ("--config", "psmnet_1gpu", "model.max_disparity=16")


def authors_file(name, network=StackedHourglass):
    shapes = {key: value.shape for key, value in network().state_dict().items() if "num_batches" not in key}
    state = {f"module.{key}": value for key, value in fingerprint.weights(shapes, 0, 1.1).items()}
    torch.save({"epoch": 10, "state_dict": state, "train_loss": 0.5}, name, _use_new_zipfile_serialization=False)
    return f"weights={name}"


@pytest.mark.parametrize(
    ("name", "overrides", "aligned", "words"),
    [
        ("pretrained_model_KITTI2015.tar", [], True, "spp_padding"),
        ("pretrained_sceneflow (1).tar", [], True, "disparity_scale=1.17"),
        ("pretrained_sceneflow_new.tar", [], False, "align_corners=False"),
        ("pretrained_model_KITTI2012.tar", ["model.align_corners=false"], False, ""),
        ("checkpoint_9.tar", [], False, "please set model.align_corners"),
    ],
)
def test_the_authors_files_bring_their_settings(caplog, name, overrides, aligned, words):
    model = prepare("psmnet_1gpu", [authors_file(name), *overrides], "predict").build_model()
    assert model.regression.align_corners == model.feature_extraction.align_corners == aligned
    assert model.disparity_scale == 1
    assert words in caplog.text
    assert torch.equal(model.classif3[2].weight, torch.load(name)["state_dict"]["module.classif3.2.weight"])


def test_the_variant_follows_the_file_unless_it_is_set():
    authors_file("basic.tar", Basic)
    assert isinstance(onecard.load_model("psmnet_1gpu", "basic.tar"), Basic)
    with pytest.raises(UserError, match="another network"):
        onecard.load_model("psmnet_1gpu", "basic.tar", overrides=["model.variant=stackhourglass"])


def test_predict_pads_top_and_right_and_writes_each_format(cli):
    write_pair("left.png", "right.png", size=(37, 301))
    weights = authors_file("theirs.tar")
    cli("predict", *SMALL, weights, "out=plain", "left.png", "right.png")
    cli(
        "predict",
        *SMALL,
        weights,
        "left.png",
        "right.png",
        "out=scaled",
        "predict.format=pfm",
        "model.disparity_scale=1.17",
    )

    views = [
        F.pad(torch.from_numpy(normalise(read_rgb(Path(name))))[None], (0, 3, 219, 0))
        for name in ("left.png", "right.png")
    ]
    model = onecard.load_model("psmnet_1gpu", "theirs.tar", overrides=SMALL[2:])
    rewritten(model)  # which round differently
    with torch.no_grad():
        expected = model(*views)[0, 0, 219:, :301].numpy()
    np.testing.assert_array_equal(np.asarray(Image.open("plain/left_disparity.png")), np.floor(256 * expected))
    np.testing.assert_allclose(read_pfm(Path("scaled/left_disparity.pfm")), 1.17 * expected, rtol=1e-6)
    assert read_rgb(Path("plain/left_preview.png")).shape == (37, 301, 3)


def predict_constant(value, *files):
    task = task_for("psmnet_1gpu")
    task.predict_one = lambda model, infer, left, right: np.full(read_rgb(left).shape[:2], value, np.float32)
    return task.predict(None, None, [*map(Path, files)], Path("out"))


@pytest.mark.parametrize(("year", "name"), [(2015, "disp_0/000000_10.png"), (2012, "000000_10.png")])
def test_a_kitti_folder_gives_a_submission_without_zeros(year, name):
    write_kitti("root", year, 2)
    predict_constant(0, "root")
    with zipfile.ZipFile("out/submission.zip") as archive:
        assert archive.namelist() == [name]
    result = np.asarray(Image.open(f"out/{name}"))
    assert (result.dtype, result.shape, result.min()) == (np.uint16, (6, 12), 1)


def test_kitti_s_frames_for_optical_flow_are_predicted_only_if_they_are_named():
    for frame in ("0_10", "0_11"):
        write_pair(f"image_2/{frame}.png", f"image_3/{frame}.png")
    assert predict_constant(1, "image_2", "image_3")[0].name == "0_10.png"
    assert not Path("out/disp_0/0_11.png").exists()
    assert predict_constant(1, "image_2/0_11.png", "image_3/0_11.png")[0].name == "0_11.png"
    for folder in ("image_2", "image_3"):
        Path(folder, "0_10.png").unlink()
    with pytest.raises(UserError, match="no stereo pair"):
        predict_constant(1, "image_2", "image_3")


def test_results_never_overwrite_each_other_or_overflow():
    for folder in "ab":
        write_folder(folder, 1)
    written = predict_constant(300, "a/left", "a/right", "b/left/0.png", "b/right/0.png")
    assert len(set(written)) == 4
    assert (read_pfm(written[0]) == 300).all()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "lacks a partner"),
        (["a.png", "d.png"], "must have one size"),
        (["a.png", "z.png"], "no file or folder z.png"),
        (["."], "no stereo pair"),
        ([], "needs the files"),
    ],
)
def test_predict_explains_wrong_arguments(cli, files, message):
    write_pair("a.png", "b.png")
    write_pair("c.png", "d.png", size=(7, 7))
    assert message in cli("predict", *SMALL, authors_file("theirs.tar"), *files, status=2).err


@pytest.mark.full
def test_kitti_fine_tunes_and_keeps_align_corners(cli):
    write_kitti("root", 2015, 3, size=(100, 280))
    words = ("--config", "psmnet_kitti2015_1gpu", "data.root=root", "data.crop=[256,256]")
    result = cli(
        "train",
        *words,
        "model.max_disparity=16",
        "train.max_steps=1",
        "out=run",
        authors_file("pretrained_sceneflow.tar"),
    )
    assert "runs as replicas of [2]" in result.err
    assert "data.crop=[256, 256] (published: [256, 512])" in result.err
    assert "from scratch" not in result.err
    assert checkpoint("run")["config"]["model"]["align_corners"]
    assert cli("eval", *words, "weights=run", "--json").json["epe"] == logged("run", "val")[-1]["epe"]


def test_kitti_without_weights_warns(caplog):
    prepare("psmnet_kitti2012_1gpu", [], "train").build_model()
    assert "starts from scratch" in caplog.text


@pytest.mark.full
def test_the_sample_run_fits_its_pair(cli):
    result = cli("train", "--config", "psmnet_1gpu.yaml")
    assert "fitting, not generalisation" in result.err
    assert "data.root=FOLDER" in result.out.splitlines()[-1]
    assert logged("runs/psmnet_1gpu_sample", "val")[-1]["epe"] < 0.75 * 14.8  # of the best constant guess


@pytest.mark.full
@pytest.mark.parametrize(("name", "metric", "count"), [("middlebury", "bad_2_noc", 2), ("kitti2015", "d1_all", 1)])
def test_real_files_train_score_and_predict(cli, samples, name, metric, count):
    words = ("--config", "psmnet_1gpu", f"data.name={name}", f"data.root={samples / 'psmnet'}")
    cli("train", *words, "model.max_disparity=80", "train.max_steps=3", "train.val_every=3", "out=run")
    losses = [line["loss"] for line in logged("run", "train")]
    assert min(losses[1:]) < losses[0]
    assert 0 < cli("eval", *words, "weights=run", "data.split=all", "--json").json[metric] <= 100
    folder = samples / "psmnet" / ("MiddEval3" if name == "middlebury" else name)
    assert len(cli("predict", *words, "weights=run", folder, "--json").json["files"]) >= 2 * count


@pytest.mark.full
def test_the_trained_network_is_fine_tuned_under_a_scheduled_plan_as_by_the_plain_step(cli, samples):
    (weights,) = (samples / "psmnet" / "weights").glob("*.tar")
    words = ("--config", "psmnet_kitti2015_1gpu", f"data.root={samples / 'psmnet'}", f"weights={weights}")
    scores = cli("eval", *words, "data.split=all", "memory.precision=fp32", "--json").json
    assert scores["epe"] == pytest.approx(0.266, abs=5e-4)

    words += ("data.val_fraction=0", "train.validate=false", "train.max_steps=1")
    words += ("memory.precision=fp32",)  # a CPU takes minutes for one step in float64
    plain = cli("train", *words, "memory.rewrites=false", "memory.recompute=none", "out=plain")
    ours = cli("train", *words, "memory.card=min", "memory.host=4GB", "out=scheduled")
    assert ("scheduled in" in plain.out, "scheduled in" in ours.out) == (False, True)
    assert logged("scheduled", "train") == [pytest.approx(line, rel=1e-3) for line in logged("plain", "train")]
    runs = [checkpoint(folder) for folder in ("scheduled", "plain")]
    gradients = ({key: each["exp_avg"] for key, each in run["optimizers"][0]["state"].items()} for run in runs)
    errors = relative_error(*gradients), relative_error(*(run["model"] for run in runs))
    assert errors[0] < 1e-2
    assert errors[1] < 1e-4
