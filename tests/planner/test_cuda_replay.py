"""Every preset's step on fake CUDA tensors, under the checks that a card would make.

PyTorch runs no backward pass on them without a GPU. So the eager step is recorded on fake CPU tensors, each of its
calls is repeated on fake CUDA ones, and its forward pass is compared with that under CUDA's own autocast.
"""

from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from onecard.bench.fakes import CPU, FakeMode
from onecard.capture.precision import Precision
from onecard.config.files import presets
from onecard.engine.dropout import KeyedDropout
from onecard.engine.planning import workload_of
from onecard.engine.setup import prepare
from onecard.memory import autocast
from onecard.memory.dry_run import DryRun
from onecard.memory.scheduled import runner as scheduled
from onecard.memory.scheduled import tracer
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.scheduled.sync_points import Alone
from onecard.planner.placement import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.runtime.layout import lay_out
from onecard.step_types import Replica, Update, freeze_other_params, map_tensors, tensors_in
from tests.cuda import Refused, Strict, SyncKernels, cuda_autocast, fake_copy, fake_like, needs_cuda_build
from tests.helpers import quick_only

pytestmark = needs_cuda_build
BF16, FP16, CUDA = Precision("bf16"), Precision("fp16"), torch.device("cuda", 0)
CASES = [*presets(), "reid_1gpu model.backbone=resnet50_gn"]
SAMPLES = 2
_LAYOUT = {"_to_copy", "clone", "_unsafe_view"}


@pytest.fixture(scope="module", params=quick_only(CASES, "dim_1gpu", "gscnn_resnet50_1gpu"))
def workload(request):
    preset, *settings = request.param.split()
    setup = prepare(preset, settings, "plan")
    setup = setup.changed({**setup.task.verify_settings, "batch.size": SAMPLES, "batch.replicas": 1})
    with torch.device("meta"):
        model = setup.task.build_model()
    lay_out(model, channels_last=True)
    return workload_of(setup.task, model)


class RepeatedOnCuda(TorchDispatchMode):
    """Each kind of call is made once more on fake CUDA tensors, and must give the same dtype and shape there."""

    def __init__(self):
        super().__init__()
        self.mode, self.seen = FakeTensorMode(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        key = op, *((each.dtype, each.ndim) for each in tensors_in(args))
        if tensors_in(result) and op.namespace != "onecard" and key not in self.seen:
            self.seen.add(key)
            with _disable_current_modes(), self.mode, torch.no_grad():
                moved = tree_map_only(torch.Tensor, lambda each: fake_like(each, CUDA), (args, kwargs or {}))
                args, kwargs = tree_map(lambda each: CUDA if isinstance(each, torch.device) else each, moved)
                ours, theirs = tensors_in(result)[0], tensors_in(op(*args, **kwargs))[0]
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), op
        return result


def forward_calls(model, loss, inputs, totals, device):
    """All that makes a floating-point tensor, but for casts and views, which kernels may do for themselves."""
    mode = FakeMode() if device == CPU else FakeTensorMode(allow_non_fake_inputs=True)
    model = fake_copy(model, mode, device)
    with mode, torch.no_grad(), BF16.autocast(CPU) if device == CPU else cuda_autocast(torch.bfloat16):
        inputs = map_tensors(lambda each: fake_like(each, device), inputs)
        totals = {name: torch.empty((), device=device) for name in totals}
        with Strict() as strict, KeyedDropout(model, torch.empty(SAMPLES, dtype=torch.int64)).active():
            loss(model, inputs, totals)
    packets = {name: getattr(torch.ops.aten, name, None) for name, *_ in strict.calls}
    views = {name for name, each in packets.items() if each and any(getattr(each, o).is_view for o in each.overloads())}
    return Counter(each for each in strict.calls if each[1].is_floating_point and each[0] not in views | _LAYOUT)


def replay_scheduled(model, updates, inputs, totals, monkeypatch, precision=FP16):
    """Two chunks, with all that can be offloaded and recomputed. Returns the CUDA BatchNorm kernels that were used."""
    capture, mode = tracer.capture, FakeTensorMode(allow_non_fake_inputs=True)

    def traced_outside(*arguments):
        with _disable_current_modes():
            return capture(*arguments)

    monkeypatch.setattr(tracer, "capture", traced_outside)
    for name in ("get_rng_state", "set_rng_state"):  # which need a driver
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    model = fake_copy(model, mode, CUDA)
    runner = scheduled.ScheduledRunner(model, precision, Strategy(rule=RecomputeRule(1.15), room=0), Alone())
    monkeypatch.setattr(runner.offloader, "drain", lambda: None)
    with mode:
        runner.offloader.buffer = torch.empty(2**40, dtype=torch.uint8)
        replicas = [Replica(index, map_tensors(lambda each: fake_like(each, CPU), inputs), [0, 1]) for index in (0, 1)]
        one = torch.ones((), device=CUDA)
        for update in updates(model):
            with SyncKernels() as kernels, Strict(), freeze_other_params(model, update):
                terms = runner(update.loss, replicas, dict.fromkeys(totals, one), one)
            gradients = [each.grad for each in update.parameters if each.grad is not None]
            assert gradients
            assert {(each.device, each.dtype) for each in [terms["loss"], *gradients]} == {(CUDA, torch.float32)}
    return kernels.used


def test_the_eager_step(workload):
    dry_run = DryRun(workload, BF16)
    with RepeatedOnCuda() as repeated, Strict() as strict, dry_run.mode:
        inputs = map_tensors(lambda each: fake_like(each, CPU), workload.inputs(SAMPLES))
        for update in dry_run.updates:
            with BF16.rules(CPU), freeze_other_params(dry_run.model, update):
                with BF16.autocast(CPU), KeyedDropout(dry_run.model, torch.arange(SAMPLES)).active():
                    terms = update.loss(dry_run.model, inputs, {name: torch.ones(()) for name in workload.totals})
                terms["loss"].backward()
    assert ("convolution_backward", torch.bfloat16) in {each[:2] for each in strict.calls}
    assert len(repeated.seen) > 20

    arguments = workload.model, dry_run.updates[-1].loss, workload.inputs(SAMPLES), workload.totals
    assert forward_calls(*arguments, CPU) == forward_calls(*arguments, CUDA)


def test_the_scheduled_step(workload, monkeypatch):
    arguments = workload.model, workload.updates, workload.inputs(SAMPLES), workload.totals, monkeypatch
    if "proposals" in arguments[2]:  # which are ragged, so that this family is only ever planned eagerly
        with pytest.raises(Unschedulable, match="not one tensor"):
            replay_scheduled(*arguments)
    else:
        has_norm = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in workload.model.modules())
        assert len(replay_scheduled(*arguments)) == 4 * has_norm


class Small(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.norm, self.function = nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8), function

    def forward(self, x):
        return self.function(self, self.conv(x)).float().sum()


def without_autocast(function):
    return lambda model, x: torch.autocast("cpu", enabled=False)(function)(model, x)


def replay_small(function, monkeypatch):
    def updates(model):
        return [Update(torch.optim.SGD(model.parameters()), lambda model, inputs, _: {"loss": model(inputs["x"])})]

    return replay_scheduled(Small(function), updates, {"x": torch.empty(SAMPLES, 2, 8, 8)}, [], monkeypatch)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (without_autocast(lambda model, x: x.softmax(1)), "runs it in float32"),
        (without_autocast(lambda model, x: F.interpolate(x, scale_factor=2, mode="bilinear")), "atomic adds"),
        (lambda model, x: x.gather(1, torch.zeros_like(x, dtype=torch.int64)), "atomic adds"),
    ],
)
def test_the_replay_fails_on_a_faulty_network(function, words, monkeypatch):
    with pytest.raises(Refused, match=words):
        replay_small(function, monkeypatch)


def test_the_replay_fails_on_mixed_dtypes():
    with Strict(), pytest.raises(Refused, match="mixed dtypes"):
        torch.mm(torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bfloat16))


@pytest.mark.parametrize("function", [lambda model, x: model.norm(x), lambda model, x: x.softmax(1).exp()])
def test_the_replay_fails_under_the_cpu_s_own_rules(function, monkeypatch):
    replay_small(function, monkeypatch)
    monkeypatch.setattr(autocast, "_install", lambda library: None)
    with pytest.raises(Refused, match="runs it in float32"):
        replay_small(function, monkeypatch)
