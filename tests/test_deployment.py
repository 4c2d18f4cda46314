"""Using trained weights: ONNX, `Predictor`, and the backbones that they may have."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import onecard
from onecard.bench.trial import random_batch, random_model
from onecard.data.images import normalise, read_rgb
from onecard.data.stereo.layouts import KITTI_2015
from onecard.data.stereo.pair import Pair, read_pair
from onecard.data.stereo.transforms import pad_top_right
from onecard.models.gscnn.canny import canny_map
from onecard.models.psmnet.volume import cost_volume
from onecard.step.buffers import norm_layers
from onecard.tasks.psmnet.samples import padded_size
from onecard.trainer.setup import prepare
from onecard.trainer.task.deployment import OnnxSignature, write_onnx
from tests.dim import files as dim
from tests.helpers import engine_step

SMALL = {
    "psmnet": ("psmnet_1gpu", "model.max_disparity=16", "model.variant=basic"),
    "dim": ("dim_1gpu",),
    "dim_stage3": ("dim_stage3_1gpu",),
    "reid": ("reid_1gpu", "model.backbone=test_resnet"),
    "gscnn": ("gscnn_resnet50_1gpu", "model.backbone=resnet18"),
    "dmmnet": (
        "dmmnet_1gpu",
        "model.backbone=resnet18",
        "data.crop=[40,56]",
        "proposals.detector=untrained",
        "proposals.short_side=64",
    ),
}


def saved(name):
    preset, *settings = SMALL[name]
    model = random_model(prepare(preset, settings, "plan"))
    if name == "psmnet":
        # Without fitted statistics the soft argmin is so sharp that PyTorch's own fp32 is 2e-3 from float64.
        for layer in norm_layers(model):
            layer.momentum = 1
        with torch.no_grad():
            model.train()(*torch.randn(2, 2, 3, 256, 256, generator=torch.Generator().manual_seed(0)))
    torch.save(model.state_dict(), "weights.pt")
    return preset, settings


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        pytest.param("psmnet", [(256, 272), (288, 256)], marks=pytest.mark.full),
        pytest.param("dim", [(64, 96), (75, 41)], marks=pytest.mark.full),
        pytest.param("dim_stage3", [(64, 96), (75, 41)], marks=pytest.mark.full),
        ("reid", [(256, 128), (96, 40)]),
        pytest.param("gscnn", [(64, 96), (75, 41)], marks=pytest.mark.full),
    ],
)
def test_onnxruntime_computes_what_pytorch_does_at_two_sizes(cli, name, sizes):
    runtime, (preset, settings) = pytest.importorskip("onnxruntime"), saved(name)
    cli("export", "--config", preset, *settings, "weights=weights.pt", "out=net.onnx")
    model, session = onecard.load_model(preset, "weights.pt", overrides=settings), runtime.InferenceSession("net.onnx")
    torch.manual_seed(0)
    for samples, size in enumerate(sizes, 1):
        inputs = {each.name: torch.randn(samples, each.shape[1], *size) for each in session.get_inputs()}
        if "canny" in inputs:
            inputs["canny"] = torch.stack([canny_map(each, "released") for each in inputs["image"]]).float()
        with torch.no_grad():
            expected = tree_leaves((model.embed if name == "reid" else model)(*inputs.values()))
        for ours, theirs in zip(
            expected, session.run(None, {key: each.numpy() for key, each in inputs.items()}), strict=True
        ):
            np.testing.assert_allclose(theirs, ours, atol=1e-4 * max(1, ours.abs().max().item()), rtol=0)


@pytest.mark.full
def test_the_trained_psmnet_keeps_its_error(cli, samples):
    runtime, folder = pytest.importorskip("onnxruntime"), samples / "psmnet"
    (weights,) = (each for each in (folder / "weights").iterdir() if each.suffix != ".md")
    cli("export", "--config", "psmnet_1gpu", f"weights={weights}", "model.align_corners=true", "out=net.onnx")
    files = (folder / "kitti2015/training" / each / "000046_10.png" for each in KITTI_2015[:3])
    *views, truth = read_pair(Pair("kitti", *files))
    height, width = truth.disparity.shape
    left, right = (pad_top_right(normalise(each), padded_size((height, width)))[None] for each in views)
    (found,) = runtime.InferenceSession("net.onnx").run(None, {"left": left, "right": right})
    errors = np.abs(found[0, 0, -height:, :width] - truth.disparity)
    assert errors[np.isfinite(errors)].mean() == pytest.approx(0.266, abs=5e-4)


def test_a_graph_that_is_wrong_at_another_size_is_not_written():
    pytest.importorskip("onnxruntime")

    class Stale(torch.nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_exporting()

    with pytest.raises(onecard.UserError, match="differs"):
        write_onnx(Path("net.onnx"), Stale(), OnnxSignature({"x": 1}, ("y",), (8, 8)))
    assert not Path("net.onnx").exists()


def test_a_graph_that_fails_at_another_size_is_not_written():
    pytest.importorskip("onnxruntime")

    class Fixed(torch.nn.Module):
        def forward(self, x):
            x = F.avg_pool2d(x, 4)
            # ONNX fixes the window's size at the traced width.
            return F.pad(x, (40, 0)).unfold(3, x.shape[3], 1) + x.unsqueeze(3)

    with pytest.raises(onecard.UserError, match="graph fails"):
        write_onnx(Path("net.onnx"), Fixed(), OnnxSignature({"x": 1}, ("y",), (8, 8)))
    assert not Path("net.onnx").exists()


def test_the_cost_volume_exports_with_a_free_width():
    pytest.importorskip("onnxruntime")

    class Volume(torch.nn.Module):
        def forward(self, left, right):
            return cost_volume(left, right, 12)

    write_onnx(Path("net.onnx"), Volume(), OnnxSignature({"left": 2, "right": 2}, ("volume",), (8, 8)))
    assert Path("net.onnx").exists()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("psmnet", marks=pytest.mark.full),
        "dim",
        "reid",
        "gscnn",
        pytest.param("dmmnet", marks=pytest.mark.full),
    ],
)
def test_a_predictor_gives_for_paths_images_and_arrays_what_predict_writes(cli, name):
    (preset, settings), second = (
        saved(name),
        {"psmnet": dim.photo(1), "dim": dim.trimap(), "dmmnet": (dim.disc() > 128) * np.uint8(255)},
    )
    arrays = [dim.photo(0), *([second[name]] if name in second else [])]
    paths = [Path("video/a.png"), Path("b.png")][: len(arrays)]
    for path, array in zip(paths, arrays, strict=True):
        dim.save(path, array)
    words = ["video", paths[1]] if name == "dmmnet" else paths
    first = cli("predict", "--config", preset, *settings, "weights=weights.pt", *words, "--json").json["files"][0]
    written = np.load(first)["query"] if name == "reid" else np.asarray(Image.open(first))
    predictor = onecard.Predictor("weights.pt", preset, overrides=[*settings, "device=cpu"])
    for given in (paths, [Image.open(each) for each in paths], arrays):
        found = predictor([given[0]], given[1])[0] if name == "dmmnet" else predictor(*given)
        assert np.array_equal(np.floor(256 * found) if name == "psmnet" else found, written)
    with pytest.raises(onecard.UserError, match="Argument 1 is float32"):
        predictor(*(normalise(read_rgb(each)) for each in paths))


@pytest.mark.parametrize(
    ("preset", "backbone"),
    [
        ("reid_1gpu", "test_vit"),
        ("reid_1gpu", "test_convnext"),
        *(("gscnn_1gpu", each) for each in ("test_efficientnet", "test_convnext", "test_vit")),
    ],
)
def test_any_backbone_of_timm_s_starts_from_its_file_and_may_be_frozen(preset, backbone):
    import timm

    torch.save(theirs := timm.create_model(backbone).state_dict(), "theirs.pth")
    words = [f"model.backbone={backbone}", "model.pretrained=theirs.pth", "data.crop=[64,32]", "optim.backbone_lr=0"]
    setup = prepare(preset, [*words, "batch.size=2", "batch.replicas=1"], "plan")
    model = setup.build_model()
    largest = max(
        (each for key, each in theirs.items() if not key.startswith(("head", "classifier", "conv_head", "pos"))),
        key=torch.numel,
    )
    assert any(each.shape == largest.shape and torch.equal(each, largest) for each in model.parameters())
    _, gradients = engine_step(setup.task, model, random_batch(setup.task).replicas[0].inputs, precision="fp32")
    assert gradients
    assert not any("base." in name for name in gradients)
