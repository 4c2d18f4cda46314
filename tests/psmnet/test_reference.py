"""Every case of reference/psmnet.json: what the authors' code computes from known weights and inputs."""

import numpy as np
import pytest
import torch

from onecard.data.stereo import metrics
from onecard.data.stereo.pair import Truth
from onecard.models.psmnet.volume import cost_volume
from tests import fingerprint
from tests.helpers import assert_summary, engine_step, reference, task_for

REFERENCE = reference("psmnet")
CASES = REFERENCE["cases"]


def uniform(name, shape, low, high):
    return fingerprint.uniform(name, shape, REFERENCE["seed"], low, high)


def set_up(case):
    task = task_for(
        "psmnet_1gpu",
        f"model.variant={case['model']}",
        f"model.max_disparity={case['max_disparity']}",
        f"model.align_corners={case['align_corners']}",
        f"model.spp_padding={case.get('spp_conv_padding', 0)}",
        f"batch.replicas={case.get('replicas', 1)}",
    )
    prefix = "basic_" if case["model"] == "basic" else ""
    model = task.build_model()
    model.load_state_dict(fingerprint.weights(REFERENCE[f"{prefix}shapes"], REFERENCE["seed"], REFERENCE["gain"]))
    assert sum(parameter.numel() for parameter in model.parameters()) == REFERENCE[f"{prefix}parameters"]
    return task, model, {view: uniform(view, case["input_shape"], -2, 2) for view in ("left", "right")}


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("eval")])
def test_forward(name):
    case = CASES[name]
    _, model, views = set_up(case)
    features, seen = [], {}
    model.feature_extraction.register_forward_hook(lambda _, inputs, output: features.append(output))
    model.dres0.register_forward_hook(lambda _, inputs, output: seen.update(dres0=output))
    model.regression.register_forward_hook(lambda _, inputs, output: seen.update(logits_quarter=inputs[0]))
    with torch.no_grad():
        seen["disparity"] = model.eval()(views["left"].float(), views["right"].float())
    seen["left_features"], seen["right_features"] = features
    seen["cost_volume"] = cost_volume(*features, case["max_disparity"] // 4)

    for key, expected in case["outputs"].items():
        assert list(seen[key].shape) == case["output_shapes"][key]
        assert_summary(seen[key], expected, 2e-5, key)  # float32


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("train")])
def test_training_step_through_the_engine(name):
    case = CASES[name]
    task, model, views = set_up(case)
    samples = case["input_shape"][0]
    truth = uniform("disparity", [samples, 256, 256], 0, 40)
    if name.endswith("kitti"):
        valid = uniform("keep", truth.shape, 0, 1) < torch.tensor([0.1, 0.2, 0.4, 0.8], dtype=torch.float64).view(
            -1, 1, 1
        )
    else:
        truth = truth * torch.tensor([1, 1.25, 2, 4])[:samples].view(-1, 1, 1)
        valid = truth < 32
    assert valid.sum((1, 2)).tolist() == case["valid_pixels_per_sample"]
    outputs = []
    model.register_forward_hook(lambda _, inputs, heads: outputs.append([head.detach() for head in heads]))

    figures, gradients = engine_step(
        task, model.double(), views | {"disparity": truth[:, None], "valid": valid[:, None]}
    )

    for heads, expected in zip(zip(*outputs, strict=True), case["outputs"], strict=True):
        assert_summary(torch.cat(heads), expected)
    assert [value for key, value in figures.items() if key.startswith("head")] == pytest.approx(
        case["loss_terms"], rel=1e-9
    )
    assert [figures["loss"], figures["gradient_norm"]] == pytest.approx([case["loss"], case["gradient_norm"]], rel=1e-9)
    for key, expected in case["gradients"].items():
        assert_summary(gradients[key], expected, name=key)
    for key, expected in case["buffers"].items():
        assert_summary(model.get_buffer(key), expected, name=key)
    for key, expected in case["num_batches_tracked"].items():
        assert model.get_submodule(key).num_batches_tracked == expected


@pytest.fixture(scope="module")
def maps():
    """(prediction, dense truth, Truth) for each of three images."""

    def draw(name, low, high):
        return uniform(f"metric_{name}", [3, 24, 40], low, high).numpy()

    truth = np.floor(4 * draw("truth", 1, 230)) / 4
    prediction = np.maximum(0.25, truth + np.floor(4 * draw("error", -4, 4) * np.reshape([1, 2, 3], (3, 1, 1))) / 4)
    known = np.where(draw("keep", 0, 1) < np.reshape([0.2, 0.5, 0.9], (3, 1, 1)), truth, np.inf)
    visible, foreground = np.where(draw("visible", 0, 1) < 0.8, known, np.inf), draw("object", 0, 1) < 0.25
    return [(prediction[i], truth[i], Truth(known[i], visible[i], foreground[i], ndisp=200)) for i in range(3)]


@pytest.mark.parametrize(("region", "suffix"), [("all", ""), ("noc", "_noc")])
def test_kitti_2015(maps, region, suffix):
    expected = CASES["metrics"]["kitti2015"][region]
    tallies = [metrics.kitti2015(prediction, truth) for prediction, _, truth in maps]
    for key in ("d1_bg", "d1_fg", "d1_all"):
        assert metrics.combine(tallies)[key + suffix] == pytest.approx(100 * expected[key], rel=1e-12)
    counts = zip(expected["outliers_per_image"], expected["pixels_per_image"], strict=True)
    assert [tally[f"d1_all{suffix}"] for tally in tallies] == [(100 * outliers, pixels) for outliers, pixels in counts]


def test_the_authors_kitti_figure_differs_only_in_counting_ties(maps):
    nudged = [(prediction + 1e-9 * np.sign(prediction - dense), truth) for prediction, dense, truth in maps]
    score = metrics.combine(metrics.kitti2015(*each) for each in nudged)["d1_all"]
    assert score == pytest.approx(100 * CASES["metrics"]["authors_kitti_3px_one_batch"], rel=1e-6)


@pytest.mark.parametrize("region", ["all", "noc"])
def test_kitti_2012(maps, region):
    scores = metrics.combine(metrics.kitti2012(prediction, truth) for prediction, _, truth in maps)
    for key, expected in CASES["metrics"]["kitti2012"][region].items():
        assert scores[f"{key}_{region}"] == pytest.approx(expected * (1 if key == "avg" else 100), rel=1e-12)


def test_scene_flow(maps):
    expected = CASES["metrics"]["sceneflow"]
    tallies = [metrics.sceneflow(prediction, Truth(dense)) for prediction, dense, _ in maps]
    each = [tally["epe"][0] for tally in tallies]
    assert each == pytest.approx(expected["epe_per_image"], rel=1e-12)
    assert np.average(each, weights=expected["pixels_per_image"]) == pytest.approx(expected["epe_one_batch"])
    out_of_range = metrics.sceneflow(maps[0][0], Truth(maps[0][1] + 192))
    assert metrics.combine([*tallies, out_of_range])["epe"] == pytest.approx(np.mean(expected["epe_per_image"]))


@pytest.mark.parametrize(("region", "ours"), [("all", "all"), ("nonocc", "noc")])
def test_middlebury(maps, region, ours):
    scores = [metrics.combine([metrics.middlebury(prediction, truth)]) for prediction, _, truth in maps]
    for key, expected in CASES["metrics"]["middlebury"][region].items():
        scale = 1 if key == "avgerr" else 100
        assert [score[f"{key.removesuffix('.0')}_{ours}"] / scale for score in scores] == pytest.approx(
            expected, rel=1e-12
        )
