"""Every case of reference/dmmnet.json: what the authors' code computes from known weights and inputs."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import onecard
from onecard.data.images import write_image
from onecard.data.video import metrics
from onecard.data.video.masks import read_ids
from onecard.data.video.proposals import Detections, pasted
from onecard.models.dmmnet import loss, matching, network
from onecard.models.dmmnet.encoder import box_features
from onecard.tasks.dmmnet import tracking
from onecard.tasks.dmmnet.predict import read_video
from onecard.tasks.dmmnet.samples import clip_sample
from tests import fingerprint
from tests.dmmnet.files import write_ids
from tests.helpers import assert_summary, engine_step, reference, task_for

REFERENCE = reference("dmmnet")
CASES, CLIPS = {name: case["expected"] for name, case in REFERENCE["cases"].items()}, REFERENCE["clips"]
SIZE, DRIFT = (95, 128), np.array([3, 2, 3, 2])


def uniform(name, shape, low=0, high=1):
    return fingerprint.uniform(name, shape, 0, low, high)


def check(tensor, expected, name=""):
    assert list(tensor.shape) == expected["shape"], name
    assert_summary(tensor, {key: expected[key] for key in ("mean", "rms", "projection")}, name=name)


def close(tensor, values):
    torch.testing.assert_close(tensor, torch.tensor(values, dtype=torch.float64), rtol=0, atol=1e-10)


def images_of(clip):
    return uniform(f"clip{clip}.images", [3, 3, *SIZE], -2, 2)


def truth_of(clip):
    truth = np.zeros((3, 5, *SIZE), bool)
    for time, visible in enumerate(CLIPS["table"][str(clip)]["visible"]):
        for id_ in visible:
            x0, y0, x1, y1 = CLIPS["rectangles"][id_ - 1] + time * DRIFT
            truth[time, id_ - 1, y0 : y1 + 1, x0 : x1 + 1] = True
    return truth


def detections_of(clip, time):
    jitter, masks = uniform(f"clip{clip}.jitter", [3, 8, 4], -3, 3), uniform(f"clip{clip}.masks", [3, 8, 28, 28], 0.3)
    boxes, scores = CLIPS["anchors"] + time * DRIFT + jitter[time].numpy(), uniform(f"clip{clip}.scores", [3, 8])
    count = CLIPS["table"][str(clip)]["proposals"]
    return Detections(boxes[:count], scores[time, :count].numpy(), masks[time, :count].numpy(), np.array(SIZE[::-1]))


@pytest.fixture(scope="module")
def weights():
    return fingerprint.weights(REFERENCE["shapes"], 0, REFERENCE["gain"])


@pytest.fixture(scope="module")
def model(weights, tmp_path_factory):
    """From a folder as the authors save it."""
    folder = tmp_path_factory.mktemp("epo13_iter01640")
    state = {f"module.{key}": value for key, value in weights.items()}
    torch.save(state, folder / "trainer.pt", _use_new_zipfile_serialization=False)
    return onecard.load_model("dmmnet_resnet50_1gpu", folder).double()  # the backbone follows the file


def test_proposals():
    boxes = np.multiply(CLIPS["anchors"], (5, 4, 5, 4)) + uniform("raw.jitter", [8, 4], -12, 12).numpy()
    masks = uniform("raw.masks", [8, 28, 28], 0.3).numpy()
    boxes[7], masks[5] = (0, 0, 639, 379), 0.3 * masks[5]
    found = pasted(Detections(boxes, uniform("raw.scores", [8]).numpy(), masks, np.array([640, 380])), SIZE)
    check(torch.from_numpy(found.masks)[:, None], CASES["proposals"]["pasted_masks"])
    assert (found.boxes.tolist(), found.survivors()) == (CASES["proposals"]["tight_boxes"], CASES["proposals"]["kept"])


@torch.no_grad()
def test_encoder(model):
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == REFERENCE["shapes"]
    assert sum(each.numel() for each in model.parameters()) == REFERENCE["parameters"]
    images, offered = (
        torch.stack([images_of(0)[0], images_of(1)[0]]),
        [pasted(detections_of(c, 0), SIZE) for c in (0, 1)],
    )
    maps, skips = model.encoder(images)
    stages = model.encoder.base.forward_intermediates(images, indices=4, intermediates_only=True)
    for prefix, levels in (("c", stages), ("p", maps), ("s", skips[::-1])):
        for level, each in enumerate(levels, 2):
            check(each, CASES["encoder"][f"{prefix}{level}"], f"{prefix}{level}")
    assert [each.survivors() for each in offered] == CASES["encoder"]["kept"]
    boxes = [torch.from_numpy(each.suppressed().boxes).double() for each in offered]
    check(torch.cat(box_features(maps, boxes)), CASES["encoder"]["roi_features"])


@pytest.mark.parametrize("steps", [10, 40])
def test_solver(steps):
    case, cost = CASES["solver"][f"steps_{steps}"], (-uniform("solver.similarity", [1, 3, 5])).requires_grad_()
    *iterates, one_more = matching.iterates(cost, torch.ones_like(cost, dtype=torch.bool), steps + 1)
    assignment = torch.cat(iterates).mean(0)
    assert (iterates[0][0].argmax(1).tolist(), len(iterates)) == (case["start"], case["iterates_averaged"])
    close(assignment, case["assignment_values"])
    close((one_more + 0.1 * cost)[0], case["last_projected_values"])
    (assignment * uniform("solver.probe", [3, 5], -1, 1)).sum().backward()
    close(cost.grad[0], case["cost_gradient_values"])


@pytest.mark.parametrize(("name", "count"), [("train", 8), ("train_padded", 2), ("inference", 8)])
def test_matching(name, count):
    case, truth = CASES["matching"][name], torch.from_numpy(truth_of(0))[:, :3]
    templates = uniform("match.templates", [3, 16], -0.5).requires_grad_()
    features = uniform("match.proposals", [8, 16], -0.5)[:count].requires_grad_()
    masks = torch.from_numpy(pasted(detections_of(0, 1), SIZE).masks[:count])
    (found,) = matching.match([templates], [truth[0]], [features], [masks], training=name != "inference")
    close(found.similarity, case["similarity_values"])
    close(found.weights, case["weights_values"])
    check(found.masks, case["matched_masks"])
    losses = {
        "match": loss.match_loss(found.cosine, truth[1], masks),
        "raw_iou": loss.soft_iou_loss(found.masks[None], truth[1:2], torch.ones(1, 3, dtype=torch.bool)),
    }
    for kind, value in losses.items() if name != "inference" else ():
        assert value.item() == pytest.approx(case[f"{kind}_loss"], rel=1e-9)
        gradients = torch.autograd.grad(value, (templates, features), retain_graph=True)
        for gradient, of in zip(gradients, ("templates", "proposals"), strict=True):
            check(gradient, case[f"{kind}_grad_{of}"], kind)


def test_decoder(model):
    case, sizes = CASES["decoder"], [(2, 3), (3, 5), (6, 9), (12, 18)]

    def levels(name, widths, low=-1):
        return [uniform(f"decoder.{name}{i}", [2, widths[i], *sizes[i]], low) for i in range(4)]

    skips, masks = [each.requires_grad_() for each in levels("skip", (128, 128, 64, 32))], levels("masks", [3] * 4, 0)
    check(model.decoder(skips, masks)[0], case["logits_zero_state"])
    states = [levels(name, (128, 64, 32, 16)) for name in ("hidden", "cell", "temporal")]
    logits, hidden, cell = model.decoder(skips, masks, *states)
    check(logits, case["logits"])
    (logits * uniform("decoder.probe", [2, 1, 24, 36], -1)).sum().backward()
    for name, tensors in (("hidden", hidden), ("cell", cell), ("skip_gradients", [each.grad for each in skips])):
        for tensor, expected in zip(tensors, case[name], strict=True):
            check(tensor, expected, name)
    for key, expected in case["gradients"].items():
        check(model.get_parameter(key).grad, expected, key)


@torch.no_grad()
def test_a_video(model, monkeypatch):
    case, images, seen = CASES["eval_video"], images_of(0), []
    for time in range(3):
        write_image(Path(f"frames/{time}.png"), np.zeros((*SIZE, 3), np.uint8))
    write_ids(Path("first.png"), (truth_of(0)[0] * np.arange(1, 6)[:, None, None]).sum(0))
    matches, real = [], network.match
    monkeypatch.setattr(network, "match", lambda *given, **more: matches.extend(real(*given, **more)) or matches[-1:])

    def infer(inputs):
        doubles = {key: each.double() if torch.is_tensor(each) else each for key, each in inputs.items()}
        seen.append(model(**doubles | {"image": images[len(seen)]}))
        return seen[-1]

    video = read_video("clip", Path("frames"), Path("first.png"))
    frames = list(tracking.track(video, lambda _, frame: detections_of(0, int(frame)), infer, SIZE))
    for time in range(3):
        assert pasted(detections_of(0, time), SIZE).survivors() == case["kept"][time]
        check(matches[time].masks, case["matched_masks"][time])
        check(seen[time][0], case["probabilities"][time])
    assert [np.bincount(each.ids.ravel()).tolist() for each in frames] == case["label_counts"]


def step_on(weights, clips, replicas):
    """Also returns each replica's frames."""
    task = task_for("dmmnet_1gpu", f"batch.replicas={replicas}")
    model, unrolled = task.build_model().double(), []
    model.load_state_dict(weights)
    real = model.unroll
    model.unroll = lambda given: unrolled.append((given, list(real(given)))) or unrolled[-1][1]
    samples = [
        clip_sample(
            images_of(clip).numpy(),
            truth_of(clip),
            [pasted(detections_of(clip, time), SIZE) for time in (1, 2)],
            len(CLIPS["table"][str(clip)]["listed"]),
            coin=True,  # which counts from the fourth epoch only
        )
        for clip in clips
    ]
    inputs = task.collate(samples)
    return model, *engine_step(task, model, inputs), unrolled, inputs["listed"].chunk(replicas)


def check_replica(unrolled, listed, case):
    clips, frames = unrolled
    assert [[len(each[time]) for each in clips.boxes] for time in range(3)] == case["proposals_after_nms"]
    for time, frame in enumerate(frames):
        truth = clips.truth[:, time]
        assert frame.refined.shape[1] == case["decoded_slots"]
        each = [loss.match_loss(m.cosine, truth[i], clips.proposals[i][time]) for i, m in enumerate(frame.matches)]
        terms = {"match_loss": sum(each) / len(each)}
        terms["raw_iou_loss"] = loss.soft_iou_loss(frame.matched, truth, listed)
        terms["refined_iou_loss"] = loss.soft_iou_loss(frame.refined, truth, listed)
        for name, value in terms.items():
            assert value.item() == pytest.approx(case[name][time], rel=1e-9), name
        if "probabilities" in case:
            check(frame.refined.flatten(2), case["probabilities"][time])


@pytest.mark.parametrize(
    ("name", "clips", "replicas"),
    [
        pytest.param("train_one_replica", [0, 1], 1, marks=pytest.mark.full),
        ("train_two_replicas", [0, 1, 2, 3], 2),
        pytest.param("train_slot_gap", [4], 1, marks=pytest.mark.full),
    ],
)
def test_training_step_through_the_engine(weights, name, clips, replicas):
    case = CASES[name]
    model, figures, gradients, unrolled, listed = step_on(weights, clips, replicas)
    each_replica = [CASES["train_one_replica"], case["replica_1"]] if replicas == 2 else [case]
    for parts in zip(unrolled, listed, each_replica, strict=True):
        check_replica(*parts)
    assert figures["loss"] == pytest.approx(case["loss"], rel=1e-9)
    for key, expected in case.get("gradients", {}).items():
        check(gradients[key], expected, key)
    for key, expected in case.get("buffers", {}).items():
        check(model.get_buffer(key), expected, key)
    assert model.encoder.bn2.num_batches_tracked == CASES["train_one_replica"]["num_batches_tracked"]
    assert [key for key, _ in model.named_parameters() if key not in gradients] == (
        CASES["train_one_replica"]["without_gradient"]
    )


@pytest.mark.full
def test_one_batch_of_four_is_another_step(weights):
    expected = CASES["train_two_replicas"]["loss_if_run_as_one_batch_of_4"]
    assert step_on(weights, range(4), 1)[1]["loss"] == pytest.approx(expected, rel=1e-9)


def scores_of(predictions, truths):
    frames = [
        tracking.Tracked("", None, ids, truth, list(range(1, truths[0].max() + 1)) if time else [])
        for time, (ids, truth) in enumerate(zip(predictions, truths, strict=True))
    ]
    return tracking.scored(SimpleNamespace(frames=frames), iter(frames)).objects


def check_overall(objects, expected):
    ours = metrics.combine(objects)
    for key, value in expected.items():
        assert ours[key.lower().replace("&", "_and_").removesuffix("_mean")] == pytest.approx(100 * value, rel=1e-9)


def test_metrics_on_generated_videos():
    case, (rows, columns), objects = CASES["metrics"]["generated"], np.indices((120, 214)), {}
    for name, count in (("a", 2), ("b", 1)):
        errors = uniform(f"metric.{name}", [10, count, 3], -1, 1).numpy()
        truths, predictions = np.zeros((2, 10, 120, 214), np.uint8)
        for t, k in np.ndindex(10, count):
            y, x, r, (dy, dx, dr) = 40 + 45 * k, 50 + 90 * k + 4 * t, 30 - 12 * k, errors[t, k]
            if (k, t) not in ((1, 5), (1, 6)):
                truths[t][(rows - y) ** 2 + (columns - x) ** 2 <= r**2] = k + 1
            if (k, t) not in ((1, 6), (1, 7)):
                predictions[t][(rows - y - t * dy) ** 2 + (columns - x - t * dx) ** 2 <= (r + 4 * dr) ** 2] = k + 1
        truths[:, 35:45] = 255 if name == "b" else truths[:, 35:45]
        read_back = [write_ids(Path("truth.png"), each) or read_ids(Path("truth.png")) for each in truths]
        objects |= {f"{name}_{id_}": scores for id_, scores in scores_of(predictions, read_back).items()}
    for name, expected in case["objects"].items():
        np.testing.assert_allclose(np.array(objects[name]).T, [expected["J_per_frame"], expected["F_per_frame"]], 1e-9)
    check_overall(list(objects.values()), case["overall"])


def test_metrics_on_real_files(samples):
    folders = ("predictions/blackswan", "DAVIS2017/Annotations/480p/blackswan")
    maps = [[read_ids(path) for path in sorted((samples / "dmmnet" / each).glob("*.png"))] for each in folders]
    check_overall(list(scores_of(*maps).values()), CASES["metrics"]["sample_files"])
