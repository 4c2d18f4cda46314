import pytest
import torch
from torch.nn import functional as F

from onecard.device.cards import GIB
from onecard.models.psmnet.aggregation import VolumeEntry
from onecard.models.psmnet.loss import disparity_loss
from onecard.models.psmnet.regression import DisparityRegression
from onecard.models.psmnet.volume import cost_volume
from onecard.step.layout import lay_out
from onecard.trainer.task.rewriting import set_rewrites
from tests.helpers import (
    assert_same_tensors,
    checkpoint,
    engine_step,
    gradients_of,
    recomputed,
    rewritten,
    shortened,
    streamed,
    task_for,
    torchrun,
)
from tests.plain import data_parallel_step
from tests.psmnet.files import write_folder


def volume_by_assignment(left, right, planes):
    volume = left.new_zeros(len(left), 2 * left.shape[1], planes, *left.shape[2:])
    for i in range(min(planes, left.shape[3])):
        volume[:, :, i, :, i:] = torch.cat([left[..., i:], right[..., : left.shape[3] - i]], dim=1)
    return volume


@pytest.mark.parametrize("planes", [1, 4, 9])
def test_the_cost_volume_even_with_more_planes_than_columns(planes):
    left, right = torch.randn(2, 2, 3, 5, 7)
    assert torch.equal(cost_volume(left, right, planes), volume_by_assignment(left, right, planes))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("planes", [1, 2, 4, 12])
def test_convolving_without_the_volume_is_exact(planes, channels_last):
    ours, plain = VolumeEntry().double(), VolumeEntry().double()
    plain.load_state_dict(ours.state_dict())
    lay_out(ours, channels_last)
    rewritten(ours)
    views = torch.randn(2, 2, 32, 4, 6, dtype=torch.float64, requires_grad=True)
    results = []
    for entry, output in (
        (ours, ours(*views, planes)),
        (plain, torch.nn.Sequential(*plain)(volume_by_assignment(*views, planes))),
    ):
        views.grad = None
        output.sin().sum().backward()
        results.append({"output": output, "views": views.grad} | gradients_of(entry) | dict(entry.named_buffers()))
    assert_same_tensors(*results, 1e-11)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 20])
def test_regression_in_strips_is_exact(align_corners, rows, monkeypatch):
    logits = torch.randn(2, 1, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    volume = F.interpolate(logits, (16, 20, 24), mode="trilinear", align_corners=align_corners)
    expected = torch.einsum("ncdhw,d->nchw", volume.softmax(2), torch.arange(16.0).double())
    regression = DisparityRegression(16, align_corners)
    rewritten(regression)
    monkeypatch.setattr("onecard.tasks.psmnet.rewrites.STRIP_CELLS", rows * 2 * 16 * 24)
    results = [
        {"output": output, "gradient": torch.autograd.grad(output.sin().sum(), logits)[0]}
        for output in (regression(logits, 20, 24), expected)
    ]
    assert_same_tensors(*results, 1e-12)


def test_a_batch_without_valid_pixels_has_zero_loss_and_gradient():
    head = torch.ones(1, 1, 2, 2, requires_grad=True)
    loss = disparity_loss([head], torch.full_like(head, torch.inf), head < 0, torch.tensor(0.0))["loss"]
    loss.backward()
    assert loss == 0
    assert (head.grad == 0).all()


@pytest.mark.parametrize(
    ("savings", "sizes", "width", "is_short"),
    [
        pytest.param(None, [1, 1], 512, False, marks=pytest.mark.full),
        pytest.param(streamed(1), [2], 256, False, marks=pytest.mark.full),
        pytest.param(streamed(None).with_schedules(grid=(1, 3, 1)), [2], 256, True, marks=pytest.mark.full),
        (streamed(1), [2], 256, True),
    ],
)
def test_all_savings_together_equal_the_plain_step(savings, sizes, width, is_short):
    task = task_for("psmnet_1gpu", "model.max_disparity=16", f"batch.replicas={len(sizes)}")
    model = task.build_model().double()
    model = shortened(model) if is_short else model
    left, right = torch.randn(2, 2, 3, 256, width, dtype=torch.float64)
    truth = 20 * torch.rand(2, 1, 256, width, dtype=torch.float64) * torch.tensor([1, 3]).view(2, 1, 1, 1)
    valid = truth < 16

    def plain_loss(heads):
        return sum(
            weight * F.smooth_l1_loss(head[valid], truth[valid])
            for weight, head in zip((0.5, 0.7, 1), heads, strict=True)
        )

    set_rewrites(model, ())
    loss, gradients, buffers = data_parallel_step(model, [left, right], sizes, plain_loss)
    inputs = {"left": left, "right": right, "disparity": truth, "valid": valid}
    metrics, ours = engine_step(task, model, inputs, savings or recomputed(model))

    assert metrics["loss"] == pytest.approx(loss, rel=1e-12)
    assert_same_tensors(ours, gradients)
    assert_same_tensors(dict(model.named_buffers()), buffers)


@pytest.mark.full
def test_any_process_count_gives_one_result(cli):
    write_folder("root", 3, size=(256, 512))
    words = [
        "train",
        "--config",
        "psmnet_1gpu",
        "data.name=folder",
        "data.root=root",
        "data.val_fraction=0",
        "data.workers=0",
    ]
    words += [
        "model.max_disparity=16",
        "batch.size=3",
        "batch.replicas=3",
        "memory.precision=fp64",
        "train.max_steps=3",
        "train.val_every=3",
    ]
    cli(*words, "out=1")
    for processes in (2, 3):
        torchrun(processes, *words, f"out={processes}")
        assert_same_tensors(checkpoint(str(processes))["model"], checkpoint("1")["model"])


@pytest.mark.full
def test_the_published_step_fits_8_gb(cli):
    report = cli("plan", "--config", "psmnet_1gpu", "memory.card=8GB", "--json").json
    assert report["precisions"].keys() == {"fp32", "bf16"}
    for plan in report["precisions"].values():
        assert plan["fits"]
        assert max(plan["train_peak_bytes"], plan["val_peak_bytes"]) <= 6.4 * GIB
        assert plan["flops_ratio"] < 0.9
        assert plan["flops"] / plan["flops_ratio"] == pytest.approx(
            3 * 12 * 369e9, rel=0.01
        )  # backward costs twice the forward


def test_the_count_of_the_plain_step_is_near_that_of_the_authors_code(cli):
    words = ("batch.replicas=1", "memory.rewrites=false", "memory.recompute=none", "memory.precision=fp32")
    report = cli("plan", "--config", "psmnet_1gpu", *words, "--json").json
    assert 0.9 < report["train_peak_bytes"] / (30.64 * GIB) <= 1  # theirs, counted the same way
