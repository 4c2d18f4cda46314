"""The scheduled step against one ordinary forward and backward on the whole batch, in float64."""

import copy
import math
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from onecard.capture.builder import unrecorded
from onecard.capture.norm_kernels import chunk_moments, pooled_moments
from onecard.capture.placeholder import placeholder
from onecard.capture.specs import spec_of
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.models.norm import BiasedBatchNorm2d
from onecard.planner.budget import UNLIMITED
from onecard.planner.plan import Strategy
from onecard.planner.rates import A_CARD
from onecard.planner.segments import RecomputeRule
from onecard.step.driver import Driver
from onecard.step.fusing import Fusing
from onecard.step.layout import lay_out
from onecard.step.settings import MemoryConfig
from onecard.trainer.dropout import KeyedDropout
from onecard.trainer.runners import GlobalNorm, Runner
from onecard.trainer.task.types import Replica
from tests.helpers import assert_same_tensors, gradients_of, quick_only, relative_error
from tests.standin import Network
from tests.strict import Strict
from tests.wrap.steps import Apply

FP64 = Precision("fp64")
WIDTH = 4
STRATEGIES = {
    "keep": Strategy(),
    "recompute cheap": Strategy(rule=RecomputeRule(1.15)),
    "recompute convolutions": Strategy(rule=RecomputeRule(4.5, 6000, hold_near=True)),
    "recompute the first half": Strategy(rule=RecomputeRule(2.2, 700, depth=0.5)),
    "offload": Strategy(room=0),
    "offload and wait": Strategy(room=0, overlap=False),
    "offload a part": Strategy(room=100_000, for_copies=0.2),
    "hoist nothing": Strategy(rule=RecomputeRule(1.15, hoist=False)),
    "all, in smaller chunks": Strategy(2, RecomputeRule(2.2, 700), room=0),
}
STRATEGIES = {name: replace(each, chunk=each.chunk or 3) for name, each in STRATEGIES.items()}
# The two ways in which BatchNorm sees all replicas: the loss takes them at once, or it is called for each.
JOINED, LINKED = GlobalNorm(joined=lambda loss, sizes: loss), GlobalNorm()
MOSTLY_THE_CPU = "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.full])


def siamese_loss(model, inputs, totals):
    error = model(inputs["x"], inputs["x"].flip(3)) - inputs["x"][:, :1]
    return {"loss": error.square().sum() / totals["samples"]}


def plain_loss(model, inputs, totals):
    return {"loss": model(inputs["x"]).sin().sum() / totals["samples"]}


def whole_batch_step(model, loss, x):
    model = copy.deepcopy(model)
    with KeyedDropout(model, torch.arange(len(x))).active():
        value = loss(model, {"x": x}, {"samples": len(x)})["loss"]
    value.backward()
    return {"loss": value.detach()} | gradients_of(model) | dict(model.named_buffers())


def stepped(runner, loss, x, sizes):
    """Through `runner`, with the batch given as replicas of these sizes."""
    parts = zip(x.split(sizes), accumulate([0, *sizes[:-1]]), strict=True)
    replicas = [Replica(index, {"x": part}, list(range(at, at + len(part)))) for index, (part, at) in enumerate(parts)]
    one = torch.ones((), dtype=runner.precision.dtype, device=runner.driver.device)
    terms = runner(loss, replicas, {"samples": one * len(x)}, one)
    return terms | gradients_of(runner.model) | dict(runner.model.named_buffers())


def runner_for(model, strategy, span=JOINED, precision=FP64, blocks=(), rates=A_CARD):
    """On a copy of the model. Its `plans` are those that it has made."""
    driver = Driver(next(model.parameters()).device, MemoryConfig(), UNLIMITED, rates, Fusing())
    driver.adopt({0: strategy}, is_forced=True)
    runner = Runner(copy.deepcopy(model), precision, driver, blocks, span)
    runner.plans = []
    driver.backend.on_new_plan = lambda trace: runner.plans.append(trace.plan)
    return runner


def eager_runner(model, precision=FP64):
    return runner_for(model, None, None, precision)


def streamed_step(model, loss, x, sizes, strategy, precision=FP64, span=JOINED):
    return stepped(runner_for(model, strategy, span, precision), loss, x, sizes)


@pytest.fixture
def siamese(device):
    torch.manual_seed(0)
    return Network(width=6, dropout=0.25).to(device, torch.float64), torch.randn(7, 2, 8, 8).to(device, torch.float64)


@pytest.mark.parametrize("span", [JOINED, LINKED], ids=["joined", "linked"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_uneven_chunks_with_dropout_equal_the_whole_batch(siamese, name, span):
    model, x = siamese
    before = x.clone()
    runner = runner_for(model, STRATEGIES[name], span)
    assert_same_tensors(stepped(runner, siamese_loss, x, [3, 3, 1]), whole_batch_step(model, siamese_loss, x), 1e-11)
    assert (runner.driver.backend.state.offloader.pool.size > 0) == (STRATEGIES[name].room is not None)
    assert torch.equal(x, before)


def test_blocks_named_by_hand_are_recomputed_and_keep_less(siamese):
    model, x = siamese
    runners = [runner_for(model, Strategy(), blocks=blocks) for blocks in ((), ("trunk.0", "trunk.1", "joint"))]
    for runner in runners:
        assert_same_tensors(stepped(runner, siamese_loss, x, [7]), whole_batch_step(model, siamese_loss, x), 1e-11)
    kept, recomputed = (runner.plans[-1].now for runner in runners)
    assert recomputed.card < kept.card
    assert recomputed.work.flops > kept.work.flops


def test_a_finished_gradient_leaves_the_card_while_the_first_layers_need_it(device):
    def peak(classes):
        torch.manual_seed(0)
        stem = [each for width in (2, 16) for each in (nn.Conv2d(width, 16, 1), nn.BatchNorm2d(16), nn.ReLU())]
        head = nn.AvgPool2d(8), nn.Flatten(), nn.BatchNorm1d(256), nn.Linear(256, classes)
        model = nn.Sequential(*stem, *head).to(device, torch.float64)
        runner, x = runner_for(model, Strategy(3, room=0)), torch.randn(7, 2, 32, 32).to(device, torch.float64)
        assert_same_tensors(stepped(runner, plain_loss, x, [3, 3, 1]), whole_batch_step(model, plain_loss, x), 1e-11)
        return runner.plans[-1].now.card

    assert peak(classes=128) - peak(classes=1) < 256 * 128 * 8 / 10


@pytest.mark.parametrize("has_a_view", [False, True])
def test_a_result_stays_on_the_card_if_a_view_of_it_is_a_result_too(has_a_view):
    driver, aten = runner_for(nn.Linear(1, 1), Strategy(room=0)).driver, torch.ops.aten
    session, x = driver.start(0).session, torch.randn(4, 64, 64)
    held = session.holding(*session.apply(aten.sin.default, x))
    base, view = session.value_of(held), session.value_of(placeholder(spec_of(x.flatten(1)), held.lazy_storage))
    y = view
    for samples in (4, 8):  # the second half needs more memory, and neither of them
        (y,) = session.apply(aten.add.Tensor, torch.randn(samples, 64, 64), *session.apply(aten.sum.default, y))
        for _ in range(80):
            (y,) = session.apply(aten.sin.default, y)
    with unrecorded():
        driver.backend.compute(session, [base, *[view] * has_a_view, *session.apply(aten.sum.default, y)])
    assert session.plans[-1].now.host == (0 if has_a_view else x.nbytes)
    assert torch.equal(base.pieces[0], x.sin())


class Late(TorchDispatchMode):
    """Counts the convolutions that really run."""

    convolutions = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.convolutions += op is torch.ops.aten.convolution.default
        return op(*args, **(kwargs or {}))


ENDINGS = {
    "the same": lambda y, step: y.sin(),
    "another number": lambda y, step: y.sin() * step,
    "another operation": lambda y, step: y.cos() if step == 2 else y.sin(),
    "other wiring": lambda y, step: y.sin() - y if step != 2 else y - y.sin(),
    "a value read": lambda y, step: y.sin() * (y.mean().item() if step == 2 else 1),
    "an unused twin": lambda y, step: [y.sin() for _ in range(1 + step)][-1],
}


@pytest.mark.parametrize("device", MOSTLY_THE_CPU)
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("strategy", ["keep", "all, in smaller chunks"])
def test_the_card_runs_ahead_of_the_recording_and_what_is_not_borne_out_is_thrown_away(siamese, strategy, ending):
    model, x = siamese
    eager, scheduled, early = eager_runner(model), runner_for(model, STRATEGIES[strategy], None), []
    for step in (1, 3, 2, 4):

        def loss(model, inputs, totals, step=step):
            y = model(inputs["x"], inputs["x"].flip(3))
            early.append(late.convolutions)
            return {"loss": ENDINGS[ending](y, step).square().sum()}

        results = []
        for runner in (scheduled, eager):
            runner.model.zero_grad()
            with Late() as late:
                results.append(stepped(runner, loss, x + step, [7]))
        assert_same_tensors(*results, 1e-11)
    assert early[0] == 0 < early[2]


def test_plain_accumulation_fails_that_comparison(siamese):
    model, x = siamese
    accumulated = stepped(eager_runner(model), siamese_loss, x, [3, 3, 1])
    assert relative_error(accumulated, whole_batch_step(model, siamese_loss, x)) > 1e-2


@pytest.mark.parametrize("device", MOSTLY_THE_CPU)
@pytest.mark.parametrize("name", STRATEGIES)
def test_inside_each_replica_it_equals_the_eager_step_twice_running(siamese, name):
    model, x = siamese
    eager, scheduled = eager_runner(model), runner_for(model, STRATEGIES[name], None)
    for batch, sizes in ((x, [4, 3]), (x[:6] + 1, [3, 3])):
        assert_same_tensors(*(stepped(runner, siamese_loss, batch, sizes) for runner in (scheduled, eager)), 1e-11)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 0.03), ("bf16", 0.15)])
def test_lower_precisions_only_round_and_savings_change_no_bit(siamese, precision, tolerance):
    model, x = siamese
    exact = whole_batch_step(model, siamese_loss, x)
    kept, saving = (
        streamed_step(model.float(), siamese_loss, x, [3, 3, 1], strategy, Precision(precision))
        for strategy in (Strategy(3), Strategy(3, RecomputeRule(4.5, 6000), room=0))
    )
    assert tolerance / 1e4 < relative_error(kept, exact) < tolerance
    assert_same_tensors(saving, kept, 0)


def test_moments_far_from_zero_keep_their_variance():
    x = (1e4 + torch.randn(6, 2, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))).float()
    parts = map(torch.stack, zip(*map(chunk_moments, x.split([1, 2, 3])), strict=True))
    _, variance = pooled_moments(torch.tensor([[1.0], [2], [3]], dtype=torch.float64) / 6, *parts)
    torch.testing.assert_close(variance.double(), x.double().var((0, 2), correction=0), rtol=1e-3, atol=0)


def conv(channels=WIDTH):
    return nn.Conv2d(channels, WIDTH, 3, padding=1)


def frozen(layer):
    return layer.requires_grad_(False)


LAYERS = {
    "conv": conv,
    "frozen conv": lambda: frozen(conv()),
    "norm": lambda: nn.BatchNorm2d(WIDTH),
    "bare norm": lambda: nn.BatchNorm2d(WIDTH, affine=False, momentum=None),
    "untracked norm": lambda: nn.BatchNorm2d(WIDTH, track_running_stats=False),
    "biased norm": lambda: BiasedBatchNorm2d(WIDTH),
    "frozen norm": lambda: nn.BatchNorm2d(WIDTH).eval(),
    "group norm": lambda: nn.GroupNorm(2, WIDTH),
    "unit": lambda: nn.Sequential(conv(), nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True)),
    "sigmoid": nn.Sigmoid,
    "dropout": lambda: nn.Dropout(0.3),
    "channel dropout": lambda: nn.Dropout2d(0.3),
    "pool": lambda: nn.Sequential(
        conv(), nn.MaxPool2d(2), nn.BatchNorm2d(WIDTH), nn.Upsample(scale_factor=2, mode="bilinear")
    ),
    "pooled 1x1": lambda: Apply(lambda x, norm: x * norm(x.sin().mean((2, 3), keepdim=True)), nn.BatchNorm2d(WIDTH)),
    "vector": lambda: Apply(
        lambda x, linear, norm: x + norm(linear(x.flatten(1)))[..., None, None],
        nn.Linear(16 * WIDTH, WIDTH),
        nn.BatchNorm1d(WIDTH),
    ),
    "halves": lambda: Apply(
        lambda x, norm: torch.cat([x.chunk(2, 1)[1], norm(x.chunk(2, 1)[0])], 1), nn.BatchNorm2d(WIDTH // 2)
    ),
    "constant": lambda: Apply(lambda x: x * torch.tensor([1.0, -2.0, 0.5, 1.0], dtype=x.dtype, device=x.device)),
}
JOINS = {
    "chain": lambda one, other: nn.Sequential(one, other),
    "residual": lambda one, other: Apply(lambda x, a, b: (b(a(x)) * 1).add_(x), one, other),
    "gate": lambda one, other: Apply(lambda x, a, b: a(x) * b(x).sigmoid(), one, other),
    "shared": lambda one, other: Apply(lambda x, a, b: a(b(a(x))), one, other),
}
blueprints = st.recursive(
    st.sampled_from(list(LAYERS)), lambda parts: st.tuples(st.sampled_from(list(JOINS)), parts, parts), max_leaves=4
)
strategies = st.builds(
    Strategy,
    st.sampled_from([None, 1, 2]),
    st.builds(
        RecomputeRule,
        st.sampled_from([0, 1.15, 4.5]),
        st.sampled_from([0, math.inf]),
        st.booleans(),
        hoist=st.booleans(),
    ),
    st.sampled_from([None, 0, 12_000]),
    st.booleans(),
    for_copies=st.sampled_from([0, 0.5]),
)


def built(blueprint):
    return LAYERS[blueprint]() if isinstance(blueprint, str) else JOINS[blueprint[0]](*map(built, blueprint[1:]))


@settings(max_examples=40)
@given(
    st.lists(blueprints, min_size=1, max_size=3),
    st.lists(st.integers(1, 3), min_size=2, max_size=4),
    strategies,
    st.sampled_from([JOINED, LINKED]),
)
def test_random_networks(parts, sizes, strategy, span):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), *map(built, parts), conv()).double()
    x = torch.randn(sum(sizes), 2, 4, 4, dtype=torch.float64)
    assert_same_tensors(
        streamed_step(model, plain_loss, x, sizes, strategy, span=span), whole_batch_step(model, plain_loss, x)
    )


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_in_chunks_of_one(name):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), LAYERS[name](), nn.BatchNorm2d(WIDTH)).double()
    x = torch.randn(3, 2, 4, 4, dtype=torch.float64)
    ours = streamed_step(model, plain_loss, x, [3], Strategy(1, RecomputeRule(2.2, 700), room=0))
    assert_same_tensors(ours, whole_batch_step(model, plain_loss, x))


@pytest.mark.cuda
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in LAYERS if "norm" in name or name in ("vector", "halves", "pooled 1x1")]
)
def test_cuda_s_batchnorm_kernels_are_given_what_their_formulas_need(name, channels_last):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), LAYERS[name](), nn.BatchNorm2d(WIDTH), nn.AdaptiveAvgPool2d(1)).double()
    x = torch.randn(5, 2, 4, 4, dtype=torch.float64)
    expected = whole_batch_step(model, plain_loss, x)
    lay_out(model.cuda(), channels_last)
    with Strict() as seen:
        actual = streamed_step(model, plain_loss, x, [5], Strategy(2, RecomputeRule(1.15), room=0))
    assert_same_tensors({name: each.cpu() for name, each in actual.items()}, expected)
    kernels = ("update_stats", "elemt", "backward_reduce", "backward_elemt")
    assert {f"batch_norm_{each}" for each in kernels} <= {name for name, *_ in seen.calls}


def test_what_all_chunks_share_is_made_once():
    model, x = nn.Sequential(conv(2), nn.BatchNorm2d(WIDTH).eval(), conv()), torch.randn(8, 2, 6, 6)
    casts, results = [], []
    for hoist in (True, False):
        runner = runner_for(model, Strategy(1, RecomputeRule(hoist=hoist)), None, Precision("bf16"))
        stepped(runner, plain_loss, x, [8])  # plans
        with torch.profiler.profile() as profile:
            results.append(stepped(runner, plain_loss, x, [8]))
        casts.append(sum(each.name == "aten::_to_copy" for each in profile.events()))
    assert casts[1] - casts[0] >= 4 * 7  # two weights and two biases, for each further chunk
    assert_same_tensors(*results, 0)


def test_a_long_stretch_without_batchnorm_is_cut_so_that_it_too_can_be_recomputed():
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), *(each for _ in range(24) for each in (conv(), nn.Tanh()))).double()
    x, peaks = torch.randn(4, 2, 16, 16, dtype=torch.float64), []
    for strategy in (Strategy(2), Strategy(2, RecomputeRule(1.15, math.inf), room=0)):
        runner = runner_for(model, strategy)
        assert_same_tensors(stepped(runner, plain_loss, x, [4]), whole_batch_step(model, plain_loss, x))
        peaks += [each.now.card for each in runner.plans]
    assert peaks[1] < 0.7 * peaks[0]


def assert_exact_after_a_batchnorm(layer, chunk, loss=plain_loss):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), nn.BatchNorm2d(WIDTH), layer).double()
    x = torch.randn(4, 2, 4, 4, dtype=torch.float64)
    runner = runner_for(model, Strategy(chunk, RecomputeRule(1.15), room=0))
    assert_same_tensors(stepped(runner, loss, x, [4]), whole_batch_step(model, loss, x))
    assert any(plan.program.chunks for plan in runner.plans)


JOINS_OF_CHUNKS = {
    "mask": lambda x: x[x > 0],
    "item": lambda x: x / x.max().item(),
    "max": lambda x: x / x.max(),
    "mean": lambda x: x - x.mean(0),
    "sum": lambda x: x / x.square().sum(),
    "softmax": lambda x: x.softmax(-4),
    "roll": lambda x: x - x.roll(1, 0),
    "slice": lambda x: x - x[:1],
    "cdist": lambda x: torch.cdist(x.flatten(1), x.flatten(1) + 1),
    "mm": lambda x: x.flatten(1) @ x.flatten(1).T,
    "cumsum": lambda x: x.reshape(1, -1).cumsum(1),
    "arange": lambda x: x * torch.arange(len(x)).view(-1, 1, 1, 1),
    "len": lambda x: x / len(x),
}


@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("name", JOINS_OF_CHUNKS)
def test_work_across_samples_is_a_point_where_the_chunks_join(name, chunk):
    assert_exact_after_a_batchnorm(Apply(JOINS_OF_CHUNKS[name]), chunk)


def test_instance_norm_s_running_statistics_are_the_whole_batch_s():
    assert_exact_after_a_batchnorm(nn.InstanceNorm2d(WIDTH, track_running_stats=True), 1)


@pytest.mark.parametrize("after", [torch.sqrt, lambda total: total + 1, lambda total: total * total])
def test_a_loss_need_not_be_a_sum_over_samples(after):
    assert_exact_after_a_batchnorm(
        nn.Tanh(), 2, lambda model, inputs, _: {"loss": after(model(inputs["x"]).square().sum())}
    )


def test_a_replica_cannot_read_what_depends_on_later_ones_and_is_told_the_remedy():
    model = nn.Sequential(conv(2), nn.BatchNorm2d(WIDTH), Apply(JOINS_OF_CHUNKS["item"])).double()
    with pytest.raises(UserError, match="joined_loss"):
        streamed_step(model, plain_loss, torch.randn(4, 2, 4, 4).double(), [2, 2], Strategy(), span=LINKED)


def test_a_replica_s_own_reductions_are_left_alone():
    model = nn.Sequential(conv(2), nn.BatchNorm2d(WIDTH), Apply(lambda x: x / x.max())).double()
    plain, x = copy.deepcopy(model), torch.randn(5, 2, 4, 4, dtype=torch.float64)
    loss = sum(plain[2](replica).sin().sum() for replica in plain[:2](x).split([3, 2])) / 5
    loss.backward()
    expected = {"loss": loss.detach()} | gradients_of(plain) | dict(plain.named_buffers())
    assert_same_tensors(streamed_step(model, plain_loss, x, [3, 2], Strategy(room=0), span=LINKED), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("name", quick_only(STRATEGIES, "all, in smaller chunks"))
def test_maps_so_large_that_a_card_s_copies_take_time(name, stand_in):
    torch.manual_seed(0)
    side = 16 if stand_in else 128  # it finds races without being slow
    model, x = Network(width=32, dropout=0).double(), torch.randn(7, 2, side, side, dtype=torch.float64)
    expected = whole_batch_step(model, siamese_loss, x)
    assert relative_error(streamed_step(model.cuda(), siamese_loss, x, [3, 3, 1], STRATEGIES[name]), expected) < 1e-9
