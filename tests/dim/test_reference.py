"""Every case of reference/dim.json: what the released code computes from known weights and inputs."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onecard.data.matting import metrics
from onecard.data.matting.scene import composite
from onecard.data.matting.trimaps import make_trimap
from tests import fingerprint
from tests.helpers import assert_summary, engine_step, reference, task_for

REFERENCE = reference("dim")
CASES = REFERENCE["cases"]
MMAGIC = REFERENCE["variants"]["mmagic"]


def uniform(name, shape, low=0, high=1):
    return fingerprint.uniform(name, shape, REFERENCE["seed"], low, high)


def network(task, variant):
    model = task.build_model()
    has_refiner = task.config.model.stage > 1
    shapes = {key: shape for key, shape in variant["shapes"].items() if has_refiner or not key.startswith("refiner")}
    model.load_state_dict(fingerprint.weights(shapes, REFERENCE["seed"], variant["gain"]))
    count = "parameters_stage1" if variant is MMAGIC and not has_refiner else "parameters"
    assert sum(parameter.numel() for parameter in model.parameters()) == variant[count]
    return model.double()


def batch(image):
    shape = [len(image), 1, *image.shape[2:]]
    draw, share = uniform("trimap", shape), 0.2 * torch.arange(1, len(image) + 1).double().view(-1, 1, 1, 1)
    trimap = torch.where(draw < share, 128, torch.where(draw < (1 + share) / 2, 0, 255)).double()
    inputs = torch.cat([image, trimap / 255], dim=1)
    return {"input": inputs, "alpha": uniform("alpha", shape)[:, 0], "unknown": trimap[:, 0] == 128}


def assert_summaries(tensors, expected):
    for key, summary in expected.items():
        assert_summary(tensors[key], summary, name=key)


def test_forward():
    with torch.no_grad():
        alpha = network(task_for("dim_1gpu"), REFERENCE).eval()(uniform("input", [1, 4, 39, 69], -2, 2))
    assert list(alpha.shape) == CASES["eval"]["output_shape"]
    assert_summary(alpha, CASES["eval"]["outputs"]["alpha"])


@pytest.mark.parametrize(("name", "replicas"), [("train_1_replica", 1), ("train_2_replicas", 2)])
def test_training_step_through_the_engine(name, replicas):
    case, task = CASES[name], task_for("dim_1gpu", f"batch.replicas={replicas}")
    model, outputs = network(task, REFERENCE), []
    model.register_forward_hook(lambda _, inputs, alpha: outputs.append(alpha.detach()))

    figures, gradients = engine_step(task, model, batch(uniform("image", [4, 3, 48, 32], -2, 2)))

    assert len(outputs) == replicas
    assert_summary(torch.cat(outputs), case["outputs"]["alpha"])
    assert figures["loss"] == pytest.approx(case["losses"]["alpha"], rel=1e-9)
    assert_summaries(gradients, case["gradients"])
    assert_summaries(model.state_dict(), case["buffers_after"] | case["parameters_after"])


def test_three_stage_forward():
    case, model = MMAGIC["cases"]["eval"], network(task_for("dim_stage3_1gpu"), MMAGIC).eval()
    inputs = uniform("input", [1, 4, 45, 70], -2, 2)
    with torch.no_grad():
        alpha, refined = model(inputs, every_stage=True)[0], model(inputs)
    assert alpha.shape == refined.shape == (1, 45, 70)
    assert_summaries({"alpha": alpha, "refined": refined}, case["outputs"])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_through_the_engine(stage):
    case, task = MMAGIC["cases"][f"train_stage{stage}"], task_for(f"dim_stage{stage}_1gpu", "batch.size=2")
    model = network(task, MMAGIC)
    alpha = uniform("alpha", [2, 1, 32, 64])
    foreground, background = (uniform(name, [2, 3, 32, 64]) for name in ("fg", "bg"))
    image = alpha * foreground + (1 - alpha) * background
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64).view(2, 3, 1, 1)
    inputs = batch((image - mean) / std) | {"foreground": foreground, "background": background, "image": image}
    with torch.no_grad():
        assert_summaries(
            dict(zip(case["outputs"], model(inputs["input"], every_stage=True), strict=True)), case["outputs"]
        )

    figures, gradients = engine_step(task, model, inputs)

    del figures["lr"], figures["gradient_norm"]
    figures["total"] = figures.pop("loss")
    assert figures == pytest.approx(case["losses"], rel=1e-9)
    assert_summaries(gradients, case["gradients"])
    assert any(key.startswith("backbone") for key in gradients) == (stage != 2)


def mattes(index):
    """The prediction, truth and trimap of one of the metrics' images."""
    if index == 3:
        prediction, truth, trimap = mattes(0)
        prediction[:8] = trimap[:8] = 0
        return prediction, truth, trimap
    height, width = CASES["metrics"]["images"][index]["shape"]

    def box(name, size):
        return F.avg_pool2d(uniform(f"{name}{index}", [1, height + size - 1, width + size - 1]), size, 1)[0].numpy()

    field = 0.5 + 12 * (box("field", 9) - 0.5)
    prediction = np.rint(255 * (field + 1.5 * (box("noise", 3) - 0.5)).clip(0, 1))
    truth = np.rint(255 * (field.clip(0.1, 0.7) if index == 2 else field.clip(0, 1)))
    trimap = np.select([field < -0.1, field > 1.1], [0, 255], 128)
    if index == 2:
        trimap[:] = 128
    prediction = np.where(trimap == 128, prediction, trimap)
    return tuple(each.astype(np.uint8) for each in (prediction, truth, trimap))


def test_the_official_metrics():
    scores = []
    for index, case in enumerate(CASES["metrics"]["images"]):
        maps = mattes(index)
        assert_summaries(
            dict(zip(("prediction", "truth", "trimap"), map(torch.from_numpy, maps), strict=True)),
            {key: case[key] for key in ("prediction", "truth", "trimap")},
        )
        scores.append(metrics.errors(*maps))
        assert scores[-1] == pytest.approx(case["official"], rel=1e-6)  # MATLAB's code works in float32
    assert metrics.mean_errors(scores) == pytest.approx(CASES["metrics"]["official_mean"], rel=1e-6)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_trimaps(size):
    case, trimap = CASES["data"]["trimap"][str(size)], make_trimap(mattes(0)[1], size, size)
    assert [(trimap == level).sum() for level in (0, 128, 255)] == case["counts_0_128_255"]
    assert_summary(torch.from_numpy(trimap), case["summary"])


def test_compositing():
    foreground, background = (uniform(name, [48, 64, 3], 0, 256).byte().numpy() for name in ("fg", "bg"))
    assert_summary(torch.from_numpy(composite(foreground, background, mattes(0)[1])), CASES["data"]["composite"])
