"""Every case of reference/gscnn.json: what the authors' code computes from known weights and inputs."""

import numpy as np
import pytest
import torch

from onecard.data.images import write_image
from onecard.data.segmentation import metrics
from onecard.data.segmentation.classes import CITYSCAPES, IGNORE, metric_name
from onecard.data.segmentation.transforms import edge_target
from onecard.models.gscnn.canny import canny_map, wrapped_bytes
from onecard.models.gscnn.loss import EDGE_THRESHOLD, dual_task_loss, edge_loss, segmentation_losses
from onecard.tasks.gscnn.samples import NOISE_LEVELS, training_sample
from tests import fingerprint
from tests.gscnn.files import write_cityscapes
from tests.helpers import assert_summary, engine_step, reference, task_for

REFERENCE = reference("gscnn")
CASES = REFERENCE["cases"]
TERMS = ("seg_loss", "edge_loss", "att_loss", "dual_loss")


def uniform(name, shape, low, high):
    return fingerprint.uniform(name, shape, REFERENCE["seed"], low, high)


def in_blocks(x, side):
    return x.repeat_interleave(side, -2).repeat_interleave(side, -1)


def label_maps(name, shape):
    labels = in_blocks(uniform(name, shape, 0, 22).to(torch.int16), 8)
    return labels.masked_fill(labels >= 19, IGNORE)


@pytest.fixture(scope="module")
def weights():
    return fingerprint.weights(REFERENCE["shapes"], REFERENCE["seed"], REFERENCE["gain"])


def network(task, weights):
    with torch.device("meta"):  # spares drawing 137 million random weights
        model = task.build_model()
    own = {key: value.double() if value.is_floating_point() else value.clone() for key, value in weights.items()}
    model.load_state_dict(own, assign=True)
    return model


def batch(task, images):
    # The noise is given in the sample's own steps, but not rounded to them.
    noise = uniform("gumbel", [images, 19, 48, 64], 0, 1) * NOISE_LEVELS - (NOISE_LEVELS + 1) / 2
    parts = uniform("image", [images, 3, 48, 64], -2.1, 2.6), label_maps("label", [images, 6, 8]).numpy(), noise
    return task.collate([training_sample(*each, task.config) for each in zip(*parts, strict=True)])


@pytest.mark.parametrize(("name", "shape"), [("eval", [2, 3, 48, 64]), ("eval_wide", [1, 3, 19, 301])])
def test_forward(weights, name, shape):
    case, image = CASES[name], uniform("image", shape, -2.1, 2.6)
    model = network(task_for("gscnn_1gpu"), weights).eval()
    with torch.no_grad():
        logits, edges = model(image)
    canny = torch.stack([canny_map(each, "released") for each in image])

    assert sum(parameter.numel() for parameter in model.parameters()) == REFERENCE["parameters"]
    assert (list(logits.shape), canny.count_nonzero()) == (case["seg_logits_shape"], case["canny_pixels"])
    for key, tensor in {"seg_logits": logits, "edge_probability": edges, "canny": canny}.items():
        assert_summary(tensor, case["outputs"][key], name=key)


@pytest.mark.parametrize(
    "name",
    [pytest.param("train_1x2", marks=pytest.mark.full), "train_2x1", pytest.param("train_2x2", marks=pytest.mark.full)],
)
def test_training_step_through_the_engine(weights, name):
    """With two replicas, the batch is streamed through the layers one replica at a time."""
    case = CASES[name]
    images = case["replicas"] * case["images_per_replica"]
    task = task_for("gscnn_1gpu", f"batch.size={images}", f"batch.replicas={case['replicas']}", "model.dropout=[0,0]")
    model = network(task, weights)

    figures, gradients = engine_step(task, model, batch(task, images))

    assert {key: figures[key] for key in TERMS} | {"total": figures["loss"]} == pytest.approx(case["losses"], rel=1e-9)
    for key, expected in case["gradients"].items():
        assert_summary(gradients[key], expected, name=key)
    for key, expected in case["running"].items():
        assert_summary(model.get_buffer(key), expected, name=key)
    assert {key for key, _ in model.named_parameters()} - gradients.keys() == {"dsn1.weight", "dsn1.bias"}
    assert model.res1.bn1.num_batches_tracked == 0


@pytest.mark.full
@pytest.mark.parametrize("name", ["train_1x2", "train_2x1", "train_2x2"])
def test_training_outputs_and_each_replicas_losses(weights, name):
    case, task = CASES[name], task_for("gscnn_1gpu", "model.dropout=[0,0]")
    images = case["replicas"] * case["images_per_replica"]
    inputs = batch(task, images)
    with torch.no_grad():
        logits, edges = network(task, weights).train()(inputs["image"], inputs["canny"])

    for key, tensor in {"seg_logits": logits, "edge_probability": edges, "edge_target": inputs["edges"]}.items():
        assert_summary(tensor, case["outputs"][key], name=key)
    assert (edges > EDGE_THRESHOLD).sum((1, 2, 3)).tolist() == case["pixels_above_threshold"]
    whole = logits, edges, inputs["labels"], inputs["edges"], uniform("gumbel", logits.shape, 0, 1)
    shares = zip(*(tensor.chunk(case["replicas"]) for tensor in whole), strict=True)
    for share, expected in zip(shares, case["losses_per_replica"], strict=True):
        assert {key: term.item() for key, term in losses(*share).items()} == pytest.approx(expected, rel=1e-9)


def losses(logits, edges, labels, target, noise, spatial=False):
    seg, att = segmentation_losses(logits, labels, edges)
    terms = seg, edge_loss(edges, target), att, dual_task_loss(logits, labels, noise, 0.5, spatial)
    return dict(zip(TERMS, terms, strict=True))


@pytest.mark.parametrize("name", ["losses", "dual_spatial"])
def test_losses_alone(name):
    case, inputs = CASES[name], batch(task_for("gscnn_1gpu"), 2)
    logits = uniform("logits", [2, 19, 48, 64], -3, 3).requires_grad_()
    edges = uniform("edge_probability", [2, 1, 48, 64], 0, 1).requires_grad_()
    noise = uniform("gumbel", logits.shape, 0, 1)
    terms = losses(logits, edges, inputs["labels"], inputs["edges"], noise, spatial=name == "dual_spatial")
    for key, expected in case["losses"].items():
        assert terms[key].item() == pytest.approx(expected, rel=1e-9)
        (gradient,) = torch.autograd.grad(terms[key], edges if key == "edge_loss" else logits, retain_graph=True)
        assert_summary(gradient, case["gradients"][key], name=key)


def test_edge_target():
    labels = label_maps("edge_label", [2, 5, 7]).numpy()
    labels[:, :16, :16], labels[:, 16:24, :16] = 0, IGNORE
    target = torch.from_numpy(np.stack([edge_target(each, skip_first_class=True) for each in labels]))
    assert target.sum((1, 2)).tolist() == CASES["edge_target"]["edge_pixels"]
    assert_summary(target, CASES["edge_target"]["edge_target"])


def test_canny():
    image = in_blocks(uniform("canny_image", [3, 12, 16], -2.1, 2.6), 4)
    assert_summary(wrapped_bytes(image), CASES["canny"]["bytes_nchw"])
    assert_summary(canny_map(image, "released"), CASES["canny"]["canny"])
    assert canny_map(image, "released").count_nonzero() == CASES["canny"]["canny_pixels"]


def test_metrics_from_cityscapes_files(tmp_path):
    case = CASES["metrics"]
    raw = in_blocks(uniform("metric_truth", [3, 6, 8], 0, 34).to(torch.uint8), 16).numpy()
    raw[(raw == 31) | (raw == 32)] = 7
    for path, ids in zip(write_cityscapes(tmp_path, {"val": 3}, size=(96, 128)), raw, strict=True):
        write_image(path, ids)
    task = task_for("gscnn_1gpu", "data.name=cityscapes", f"data.root={tmp_path}")
    truth = np.stack([scene.read()[1] for scene in task.files["val"]])
    other = in_blocks(uniform("metric_other", [3, 12, 16], 0, 19).to(torch.int16), 8).numpy()
    swap = in_blocks(uniform("metric_swap", [3, 12, 16], 0, 1), 8).numpy() < 0.15
    prediction = np.where(swap, np.where(other == 16, 0, other), np.roll(truth.clip(0), (2, 3), (1, 2)))
    assert_summary(torch.from_numpy(truth % 256), case["truth_train_ids"])
    assert_summary(torch.from_numpy(prediction), case["prediction"])

    tolerances = [each["threshold"] for each in case["boundary_f"]]
    tallies = [metrics.tally(*pair, CITYSCAPES, tolerances) for pair in zip(prediction, truth, strict=True)]
    expected = {key: case[key] for key in ("miou", "category_miou", "pixel_accuracy")}
    for name, iou in zip(CITYSCAPES.names, case["class_iou"], strict=True):
        expected |= {} if iou is None else {f"iou_{metric_name(name)}": iou}
    expected |= {f"category_iou_{name}": iou for name, iou in case["category_iou"].items()}
    expected |= {f"boundary_f_{each['threshold']}": each["mean"] for each in case["boundary_f"]}
    scores = metrics.combine(tallies, CITYSCAPES, tolerances)
    assert scores == pytest.approx({key: 100 * value for key, value in expected.items()}, rel=1e-12)
    assert scores["miou"] == pytest.approx(100 * case["authors_miou"], rel=1e-12)
    for row, each in zip(np.mean([tally.boundary_f for tally in tallies], 0), case["boundary_f"], strict=True):
        assert metrics.boundary_radius(each["threshold"], (96, 128)) == each["radius_pixels"]
        assert row.tolist() == pytest.approx(each["per_class"], rel=1e-12)
