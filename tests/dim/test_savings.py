import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from onecard.device.cards import GIB
from onecard.models.dim.pooling import Pool, Unpool
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.step.blocks import blocks_in
from onecard.trainer.savings import Savings
from onecard.trainer.task.rewriting import set_rewrites
from tests.dim.files import write_folder
from tests.helpers import assert_same_tensors, checkpoint, engine_step, rewritten, task_for, torchrun
from tests.plain import data_parallel_step


@given(st.integers(2, 9), st.sampled_from([2, 3, 4, 7, 254, 255, 256, 257, 258, 300]), st.booleans())
def test_indices_in_a_byte_are_exact_even_with_ties_and_odd_sizes(height, width, channels_last):
    torch.manual_seed(0)
    x = torch.randint(3, (2, 3, height, width)).double()
    x = (x.contiguous(memory_format=torch.channels_last) if channels_last else x).requires_grad_()
    weights = torch.randn(x.shape, dtype=torch.float64)

    pool, unpool = layers = torch.nn.Sequential(Pool(), Unpool())
    rewritten(layers)
    pooled, switches = pool(x)
    ours = unpool(pooled + 1, switches)
    plain, indices = F.max_pool2d(x, 2, return_indices=True)
    plain = F.max_unpool2d(plain + 1, indices, 2, output_size=(height, width))

    assert switches.places.itemsize == 1 + (255 <= width <= 257)
    assert torch.equal(switches.indices, indices)
    assert ours.stride(1) == 1 or not channels_last
    assert torch.equal(ours, plain)
    assert torch.equal(*(torch.autograd.grad(each, x, weights)[0] for each in (ours, plain)))


def inputs_of(samples):
    generator = torch.Generator().manual_seed(0)

    def draw(*channels):
        return torch.rand(samples, *channels, 32, 40, dtype=torch.float64, generator=generator)

    unknown = draw() < torch.linspace(0.1, 0.9, samples).view(-1, 1, 1)
    layers = {name: draw(3) for name in ("foreground", "background", "image")}
    return {"input": 4 * draw(4) - 2, "alpha": draw(), "unknown": unknown} | layers


STREAMED = Savings(schedules=(Strategy(1, RecomputeRule(2.2, 700), room=0),))


@pytest.mark.parametrize(
    ("norm", "savings"),
    [
        pytest.param("replica", None, marks=pytest.mark.full),
        ("replica", STREAMED),
        pytest.param("global", STREAMED, marks=pytest.mark.full),
    ],
    ids=["recomputed", "streamed", "streamed whole"],
)
def test_all_savings_together_equal_the_plain_step(norm, savings):
    task, inputs = task_for("dim_1gpu", f"batch.norm={norm}"), inputs_of(3)
    model, mask = task.build_model().double(), inputs["unknown"].double()

    def plain_loss(alpha):
        return (((alpha - inputs["alpha"]) * mask) ** 2 + 1e-12).sqrt().sum() / (mask.sum() + 1e-6)

    set_rewrites(model, ())
    sizes = [2, 1] if norm == "replica" else [3]
    loss, gradients, buffers = data_parallel_step(model, [inputs["input"]], sizes, plain_loss)
    metrics, ours = engine_step(task, model, inputs, savings or Savings(recompute=tuple(blocks_in(model))))

    assert metrics["loss"] == pytest.approx(loss, rel=1e-12)
    assert_same_tensors(ours, gradients)
    assert_same_tensors(dict(model.named_buffers()), buffers)


@pytest.mark.full
@pytest.mark.parametrize("stage", [2, 3])
def test_the_stages_savings_equal_the_plain_step(stage):
    task, inputs = task_for(f"dim_stage{stage}_1gpu", "batch.size=2", "batch.replicas=2"), inputs_of(2)
    model, unknown = task.build_model().double(), inputs["unknown"]

    def error(difference):
        return (difference**2 + 1e-12).sqrt().movedim(1, -1)[unknown].mean()

    set_rewrites(model, ())
    alpha, refined = (matte[:, None] for matte in model(inputs["input"], every_stage=True))
    loss = error(refined - inputs["alpha"][:, None])
    if stage == 3:
        blend = torch.lerp(inputs["background"], inputs["foreground"], alpha)
        loss = loss + (error(alpha - inputs["alpha"][:, None]) + error(blend - inputs["image"])) / 2
    learners = {name: each for name, each in model.named_parameters() if stage == 3 or name.startswith("refiner")}
    gradients = dict(zip(learners, torch.autograd.grad(loss, list(learners.values())), strict=True))
    metrics, ours = engine_step(task, model, inputs, Savings(recompute=tuple(blocks_in(model))))

    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-12)
    assert_same_tensors(ours, gradients, 1e-12)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["dim_1gpu", "dim_stage3_1gpu"])
def test_a_traced_step_serves_other_data(preset):
    task, first = task_for(preset), {key: value[:1] for key, value in inputs_of(2).items()}
    first = {key: value.float() if value.is_floating_point() else value for key, value in first.items()}
    model, other = task.build_model(), {key: value.flip(-1) for key, value in first.items()}

    def step(inputs):
        loss = task.loss(model, inputs, {"unknown_pixels": torch.tensor(100.0)})["loss"]
        return torch.autograd.grad(loss, next(model.parameters()))

    torch.testing.assert_close(make_fx(step)(first)(other), step(other), rtol=1e-5, atol=0)


def test_half_precision_keeps_the_gradient_finite_at_known_pixels():
    task, inputs = task_for("dim_1gpu", "batch.replicas=1"), inputs_of(1)
    metrics, gradients = engine_step(task, task.build_model(), inputs, precision="fp16")
    assert 0.1 < metrics["loss"] < 0.5
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.full
def test_two_processes_give_the_result_of_one(cli):
    write_folder("root", 5)
    words = ["train", "--config", "dim_1gpu", "data.name=folder", "data.root=root", "data.crop=[32,32]"]
    words += ["data.workers=0", "memory.precision=fp64", "train.max_steps=2", "train.val_every=2"]
    cli(*words, "out=1")
    torchrun(2, *words, "out=2")
    assert_same_tensors(checkpoint("2")["model"], checkpoint("1")["model"])


@pytest.mark.full
@pytest.mark.parametrize("preset", ["dim_1gpu", "dim_stage3_1gpu"])
def test_the_published_step_and_the_largest_test_image_fit_8_gb(cli, preset):
    report = cli("plan", "--config", preset, "memory.card=8GB", "--json").json
    assert report["precisions"].keys() == {"fp32", "bf16"}
    for plan in report["precisions"].values():
        assert max(plan["train_peak_bytes"], plan["val_peak_bytes"]) <= 6.4 * GIB
        assert plan["flops_ratio"] == 1
    assert report["val_peak_bytes"] > 2 * 64 * 1920 * 1920 * 4  # a convolution's input and output


def test_the_count_of_the_original_step_matches_the_released_code(cli):
    words = ("batch.replicas=1", "memory.rewrites=false", "memory.recompute=none", "memory.precision=fp32")
    report = cli("plan", "--config", "dim_1gpu", *words, "--json").json
    assert report["train_peak_bytes"] == pytest.approx(10980 * 2**20, rel=0.02)
    assert report["flops"] == pytest.approx(3 * 32 * 99.8e9, rel=0.01)  # backward costs twice the forward
