"""Layers and networks in tiles, against plain autograd in float64."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import onecard
from onecard.bench.networks import perturb_weights
from onecard.capture.axes import Merge
from onecard.capture.specs import CPU
from onecard.device.autocast import cuda_rules
from onecard.planner.plan import Strategy
from onecard.planner.search import Planner
from onecard.planner.segments import RecomputeRule
from onecard.runtime import inductor
from onecard.step.backend import ScheduledBackend
from onecard.step.layout import lay_out
from tests.helpers import forced, gradients_of, quick_only, relative_error
from tests.strict import Strict
from tests.trainer.test_tiles import chain
from tests.wrap.steps import Apply
from tools.overhead import counted_and_measured, step

CONVOLUTIONS, TRANSPOSED = (
    {rank: getattr(nn, f"{name}{rank}d") for rank in (1, 2, 3)} for name in ("Conv", "ConvTranspose")
)
LONGEST = {1: 40, 2: 17, 3: 9}
WIDTH = 4


def results_of(model, x, autocast=None):
    """Two steps, of which the second adds to the gradients and runs under a plan that exists."""
    torch.manual_seed(1)
    for shift in (0, 1):
        with autocast or nullcontext():
            loss = (y := model(leaf := (x + shift).requires_grad_())).add(0.3).sin().mean().exp()
        loss.backward()
    return {"loss": loss, "output": y.detach(), "input": leaf.grad} | gradients_of(model) | dict(model.named_buffers())


def around(layer, rank=2):
    """So that the layer reads tiles, and its gradient arrives in tiles."""
    torch.manual_seed(0)
    return perturb_weights(nn.Sequential(CONVOLUTIONS[rank](2, WIDTH, 1), nn.Tanh(), layer, nn.Tanh()))


def assert_exact(ours, plain, shape, channels_last=False):
    """Return the steps that have run."""
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    try:
        expected = results_of(plain, x)
    except RuntimeError:  # the layer does not take this size
        assume(False)
    lay_out(ours, channels_last)
    steps, run = [], ScheduledBackend.run

    def noted(self, *arguments):
        run(self, *arguments)
        program = self.latest.plan.program
        steps.extend(step for step in program.instructions if step.segment < program.end)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScheduledBackend, "run", noted)
        actual = {name: each.clone() for name, each in results_of(ours, x).items()}
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
    return steps


def in_tiles(model, shape, tile, channels_last=False):
    return assert_exact(onecard.wrap(copy.deepcopy(model), tile=tile), model, shape, channels_last)


def per_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def sizes(draw):
    """A rank, an input's shape and a tile's side."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    shape = (draw(st.integers(1, 2)), 2, *draw(per_axis(rank, 4, LONGEST[rank])))
    return rank, shape, draw(st.integers(rank, max(shape[2:]) - 1))


def convolutions(size, data):
    rank, shape, tile = size
    geometry = {
        name: data.draw(per_axis(rank, *bounds), name)
        for name, bounds in {"kernel_size": (1, 4), "stride": (1, 3), "padding": (0, 3), "dilation": (1, 2)}.items()
    }
    geometry |= {"groups": data.draw(st.sampled_from([1, 2, 4])), "bias": data.draw(st.booleans())}
    mode = data.draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular", None, None]))
    if mode:
        layer = CONVOLUTIONS[rank](WIDTH, WIDTH, padding_mode=mode, **geometry)
    else:
        extra = [
            data.draw(st.integers(0, max(pair) - 1))
            for pair in zip(geometry["stride"], geometry["dilation"], strict=True)
        ]
        layer = TRANSPOSED[rank](WIDTH, WIDTH, output_padding=extra, **geometry)
    in_tiles(around(layer, rank), shape, tile, data.draw(st.booleans()))


def pools(size, data):
    rank, shape, tile = size
    kernel = data.draw(per_axis(rank, 1, 4))
    options = {"stride": data.draw(per_axis(rank, 1, 4)), "ceil_mode": data.draw(st.booleans())}
    options["padding"] = [data.draw(st.integers(0, side // 2)) for side in kernel]
    kind = data.draw(st.sampled_from(["Max", "Max", "Avg", "AdaptiveAvg"]))
    if kind == "Max":
        pool = getattr(nn, f"MaxPool{rank}d")(
            kernel, dilation=data.draw(st.integers(1, 2)), return_indices=True, **options
        )
        layer = Apply(lambda x, pool: (lambda values, indices: values + indices.double().sin())(*pool(x)), pool)
    elif kind == "Avg":
        layer = getattr(nn, f"AvgPool{rank}d")(kernel, count_include_pad=data.draw(st.booleans()), **options)
    else:
        layer = getattr(nn, f"AdaptiveAvgPool{rank}d")(data.draw(per_axis(rank, 1, 11)))
    in_tiles(around(layer, rank), shape, tile, data.draw(st.booleans()))


def interpolation(size, data):
    rank, shape, tile = size
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    options = {"mode": data.draw(st.sampled_from(["nearest", "nearest-exact", "area", *smooth, *smooth]))}
    if options["mode"] in smooth:
        options |= {"align_corners": data.draw(st.booleans()), "antialias": rank == 2 and data.draw(st.booleans())}
    if data.draw(st.booleans()):
        options["size"] = data.draw(per_axis(rank, 1, 2 * LONGEST[rank]))
    else:
        options["scale_factor"] = data.draw(st.sampled_from([0.5, 0.7, 1.5, 2, 2, 3]))
    in_tiles(around(Apply(lambda x: F.interpolate(x, **options)), rank), shape, tile, data.draw(st.booleans()))


@pytest.mark.parametrize("examples", quick_only([25, 400], 25))
@pytest.mark.parametrize("layers", [convolutions, pools, interpolation])
def test_any_geometry_on_any_size_in_any_tiles(layers, examples):
    settings(max_examples=examples, suppress_health_check=list(HealthCheck))(given(sizes(), st.data())(layers))()


def conv(channels=WIDTH, out=WIDTH, **options):
    return nn.Conv2d(channels, out, 3, **{"padding": 1} | options)


def skipping(x, down, up):
    return up(torch.cat([x, F.interpolate(down(F.max_pool2d(x, 2)), x.shape[2:])], 1))


def cropped(x, first, second):
    return second(torch.cat([x[:, :, 1:-1, 1:-1], first(x)], 1))


def overwritten(x):
    y = x.clone()
    y[:, :2, 3:-2, ::2] = 2 * x[:, 2:, 5:, ::2]
    return y


def tokens(x, linear, norm):
    return norm(linear(x.flatten(2).transpose(1, 2))).transpose(1, 2).reshape(x.shape)


LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm2d(WIDTH),
    "frozen BatchNorm": lambda: nn.BatchNorm2d(WIDTH).eval(),
    "InstanceNorm": lambda: nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True),
    "GroupNorm": lambda: nn.GroupNorm(2, WIDTH),
    "bare GroupNorm": lambda: nn.GroupNorm(1, WIDTH, affine=False),
    "squeeze and excitation": lambda: Apply(
        lambda x, a: x * a(F.adaptive_avg_pool2d(x, 1)).sigmoid(), nn.Conv2d(4, 4, 1)
    ),
    "global maximum": lambda: Apply(lambda x: x - x.amax((2, 3), keepdim=True) + x.min()),
    "global max pool, with ties": lambda: Apply(
        lambda x: x * F.adaptive_max_pool2d(x - x.detach() + (4 * x.detach()).round(), 1)
    ),
    "global norm": lambda: Apply(lambda x: x / x.norm(2, (2, 3), keepdim=True)),
    "spread": lambda: Apply(lambda x: x / x.std((2, 3), keepdim=True) + sum(torch.var_mean(x, correction=0))),
    "pools as large as the map": lambda: Apply(
        lambda x: x * F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.shape[2:])
    ),
    "flattened 1x1": lambda: Apply(lambda x, a: a(x.flatten(2)).view(x.shape), nn.Conv1d(WIDTH, WIDTH, 1)),
    "pyramid": lambda: Apply(lambda x: x + F.interpolate(F.adaptive_avg_pool2d(x, 2), x.shape[2:], mode="bilinear")),
    "skip": lambda: Apply(skipping, conv(), conv(2 * WIDTH)),
    "cropped skip": lambda: Apply(cropped, conv(padding=0), conv(2 * WIDTH, padding=0)),
    "residual": lambda: Apply(lambda x, a, b: b(a(x).relu_()).add_(x), conv(), conv()),
    "same, with an even kernel": lambda: nn.Conv2d(WIDTH, WIDTH, 4, padding="same"),
    "reflected": lambda: conv(padding_mode="reflect"),
    "circular": lambda: conv(padding_mode="circular"),
    "halo beyond a tile": lambda: conv(padding=7, dilation=7),
    "padded with a number": lambda: nn.ConstantPad2d((2, -1, -2, 3), 0.5),
    "every other row": lambda: Apply(lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1)),
    "a write to a slice": lambda: Apply(overwritten),
    "pixel shuffle": lambda: nn.Sequential(nn.PixelUnshuffle(2), conv(16, 16), nn.PixelShuffle(2), conv()),
    "tokens": lambda: Apply(tokens, nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)),
    "channels last": lambda: Apply(lambda x, a: a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(4, 4)),
    "transposed axes": lambda: Apply(lambda x, a: a(x.transpose(2, 3)), conv()),
    "softmax over classes": lambda: nn.Softmax2d(),
    "cross-entropy": lambda: Apply(lambda x: x * F.cross_entropy(x, x.detach().argmin(1), ignore_index=2)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.3)),
}
JOINS = {
    "attention": lambda: Apply(lambda x: (x.flatten(2) @ (x.flatten(2).mT @ x.flatten(2)).softmax(1)).view(x.shape)),
    "cumulative sum": lambda: Apply(lambda x: x.cumsum(2).cumsum(3)),
    "another norm": lambda: Apply(lambda x: x / x.norm(1, (2, 3), keepdim=True)),
    "a scale that keeps one length": lambda: nn.Upsample(scale_factor=1.05, mode="bicubic"),
    "checkpointed GroupNorm": lambda: Apply(lambda x, a: checkpoint(a, x, use_reentrant=False), nn.GroupNorm(2, WIDTH)),
    "flip": lambda: Apply(lambda x: x + x.flip(2, 3)),
    "means of rows": lambda: Apply(lambda x: x.mean(2, keepdim=True) * x.mean(3, keepdim=True)),
    "unpooling": lambda: Apply(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "stacked rows": lambda: Apply(lambda x: torch.cat([x, x[:, :, :5].sin()], 2)),
    "a value read": lambda: Apply(lambda x: x / x.std().item()),
}
STRATEGIES = {
    "strips": Strategy(grid=(1, 3, 1)),
    "a grid, offloaded": Strategy(rule=RecomputeRule(2.2, 6000), room=0, grid=(2, 5, 1)),
    "with chunks": Strategy(1, RecomputeRule(1.15), room=30_000, grid=(4, 1, 1)),
}


@pytest.mark.parametrize("strategy", quick_only(STRATEGIES, "a grid, offloaded"))
@pytest.mark.parametrize("name", [*LAYERS, *JOINS])
def test_each_layer(name, strategy):
    plain = around(nn.Sequential(conv(), (LAYERS | JOINS)[name](), nn.GELU()))
    steps = assert_exact(forced(copy.deepcopy(plain), STRATEGIES[strategy]), plain, (2, 2, 22, 18))
    joins = [step.totals[0] for step in steps if step.merge is Merge.GATHER and not step.totals[0].seams]
    assert any(step.chunks and step.chunks.directions for step in steps)
    if name in LAYERS and strategy != "with chunks":
        assert [var.spec for var in joins if var.spec.numel >= 2 * WIDTH * 18 * 14 and not var.is_wanted] == []


def u_net():
    return around(
        nn.Sequential(
            *(LAYERS[name]() for name in ("BatchNorm", "skip", "GroupNorm", "residual", "squeeze and excitation"))
        )
    )


def test_no_convolution_sees_more_than_a_tile_and_its_halo():
    steps = in_tiles(u_net(), (1, 2, 37, 29), tile=10)
    read = [step.reads[0] for step in steps if step.work.flops]
    sides = [side for var in read for side in ([a.count for a in var.chunks.largest] if var.chunks else var.spec.shape)]
    assert 10 < max(sides) <= 12


def test_only_spatial_axes_count_as_sides():
    layers = nn.Conv2d(WIDTH, 32, 1), nn.GroupNorm(1, 32), nn.Flatten(2), nn.Conv1d(32, 2, 1)
    steps = in_tiles(around(nn.Sequential(*layers)), (1, 2, 16, 16), tile=8)
    assert {len(step.chunks) for step in steps if step.chunks} == {4}


def test_replicas_have_their_own_statistics_in_tiles():
    model = around(nn.BatchNorm2d(WIDTH))
    ours, whole = (onecard.wrap(copy.deepcopy(model), replicas=2, tile=tile) for tile in (6, "none"))
    steps = assert_exact(ours, whole, (4, 2, 12, 12))
    assert not [
        step
        for step in steps
        if step.merge is Merge.GATHER and step.totals[0].spec.shape == (4, 4, 12, 12) and not step.totals[0].is_wanted
    ]


def test_a_backward_pass_may_have_other_tiles_than_its_forward_pass(monkeypatch):
    grids = cycle([(1, 3, 1), (2, 4, 1), (1, 5, 1), (), (3, 1, 1)])
    monkeypatch.setattr(
        Planner, "plan", lambda self, limits, hint: self.placed(Strategy(room=0, grid=next(grids)), limits)
    )
    for side in (17, 18, 19):
        in_tiles(u_net(), (2, 2, side, 16), tile=5)


@pytest.mark.full
@pytest.mark.skipif(bool(inductor.why_not(CPU)), reason="needs a C++ compiler")
def test_tiles_of_unequal_sizes_with_fused_kernels():
    plain = around(nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.SiLU(), conv(stride=2), nn.InstanceNorm2d(WIDTH)))
    steps = assert_exact(onecard.wrap(copy.deepcopy(plain), tile=8, compile=True), plain, (1, 2, 15, 8))
    assert any(step.piecewise and step.name == "convolution" for step in steps)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_in_half_precision_tiles_round_no_worse_than_the_plain_step(half):
    plain, x = u_net(), torch.randn(1, 2, 24, 20, generator=torch.Generator().manual_seed(0))
    exact, errors = results_of(copy.deepcopy(plain), x.double()), []
    for model in (onecard.wrap(copy.deepcopy(plain).float(), tile=8), plain.float()):
        with cuda_rules(), Strict() if model is not plain else nullcontext():
            results = results_of(model, x, torch.autocast("cpu", half))
        errors.append(relative_error(results, exact))
    assert errors[0] < 2 * errors[1]


@pytest.mark.full
def test_a_real_step_keeps_to_its_count():
    model, x = onecard.wrap(chain(), card="2GB", host="8GB"), torch.randn(1, 3, 2048, 2048)
    step(model, x)
    counted, measured = counted_and_measured(partial(step, model, x))
    assert "tiles" in str(model)
    assert measured == pytest.approx(counted, rel=0.15)


@pytest.mark.parametrize(
    ("tile", "words"), [(0, "memory.tile"), ("small", "memory.tile"), (2.5, "memory.tile"), (1, "beyond the limit")]
)
def test_mistakes_are_explained(tile, words):
    with pytest.raises(onecard.UserError, match=words):
        onecard.wrap(around(conv()), tile=tile)(torch.zeros(1, 2, 100, 100, dtype=torch.float64))


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", quick_only(STRATEGIES, "a grid, offloaded"))
def test_on_a_card(strategy, stand_in):
    plain, x = u_net(), torch.randn(2, 2, *((30, 26) if stand_in else (150, 130)), dtype=torch.float64)
    ours = forced(copy.deepcopy(plain).cuda(), STRATEGIES[strategy])
    assert relative_error(results_of(ours, x.cuda()), results_of(plain, x)) < 1e-9


def test_the_strips_of_a_small_map_are_not_each_followed_in_tiles():
    def tiled_views(rows):
        strips = Apply(lambda x: torch.cat([each.softmax(1) for each in x.transpose(1, 2).split(rows, 1)], 1))
        layers = nn.Sequential(nn.Conv2d(WIDTH, 32, 1), nn.Conv2d(32, WIDTH, 1), strips)
        steps = in_tiles(around(layers), (1, 2, 41, 6), tile=11)
        return sum(step.name == "view" and step.chunks is not None for step in steps)

    assert tiled_views(2) == tiled_views(4)


def test_a_large_map_stays_in_tiles_however_many_shifts_of_it_are_read():
    def neighbours(x, linear):
        y = linear(x.permute(0, 2, 3, 1).contiguous())
        return sum(y[:, i : i + 39, j : j + 4] for i in range(3) for j in range(3)).tanh().mean(-1)

    steps = in_tiles(around(Apply(neighbours, nn.Linear(WIDTH, 32))), (1, 2, 41, 6), tile=11)
    joined = [step.totals[0] for step in steps if step.merge is Merge.GATHER and not step.totals[0].seams]
    assert max(var.spec.numel for var in joined) < 39 * 4 * 32


def test_only_a_crop_joins_if_that_is_all_that_is_read_whole():
    steps = in_tiles(around(Apply(lambda x: x[:, :, 9:21].roll(1, 2))), (1, 2, 41, 6), tile=11)
    joined = [step.totals[0].spec.shape for step in steps if step.merge is Merge.GATHER and not step.role.is_backward]
    assert (1, WIDTH, 12, 6) in joined
    assert (1, WIDTH, 41, 6) not in joined
