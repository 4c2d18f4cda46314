"""Every preset's step on fake CUDA tensors, under the checks that a card would make.

PyTorch runs no backward pass on them without a GPU. So a step runs on the CPU, each of its calls is repeated on fake
CUDA tensors, and its forward pass is compared with that under CUDA's own autocast.
"""

from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from onecard.bench.fakes import FakeMode
from onecard.capture import autocast
from onecard.capture.precision import Precision
from onecard.capture.specs import CPU
from onecard.config.files import presets
from onecard.engine.dropout import KeyedDropout
from onecard.engine.planning import workload_of
from onecard.engine.rewriting import set_rewrites
from onecard.engine.setup import prepare
from onecard.planner.placement import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.runtime.layout import lay_out
from onecard.step_types import Replica, Update, freeze_other_params, map_tensors, tensors_in
from tests.cuda import Refused, Strict, SyncKernels, aten, cuda_autocast, fake_copy, fake_like, needs_cuda_build
from tests.helpers import quick_only
from tests.runtime.test_scheduled import runner_for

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
    workload = workload_of(setup)
    lay_out(workload.model, channels_last=True)
    set_rewrites(workload.model, True)
    return workload


class RepeatedOnCuda(TorchDispatchMode):
    """Each kind of call is made once more on fake CUDA tensors, and must give the same dtype and shape there."""

    def __init__(self):
        super().__init__()
        self.mode, self.seen = FakeTensorMode(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        key = op, *((each.dtype, each.ndim) for each in tensors_in(args))
        if tensors_in(result) and op.namespace != "onecard" and "batch_norm" not in op.name() and key not in self.seen:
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


class WithoutArithmetic(TorchDispatchMode):
    """Convolutions give zeros, since the CPU takes hours for them in half precision."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in (aten.convolution, aten.convolution_backward):
            return op(*args, **(kwargs or {}))
        with FakeMode():
            results = op(*tree_map_only(torch.Tensor, lambda each: fake_like(each, CPU), args))
        return tree_map_only(torch.Tensor, lambda each: fake_like(each, CPU).zero_(), results)


def replay_scheduled(model, updates, inputs, totals, monkeypatch):
    """In chunks, with all that can be offloaded and recomputed. Returns the CUDA BatchNorm kernels that were used."""
    monkeypatch.setattr("onecard.runtime.executor.has_cuda_kernels", lambda device: True)
    runner, one = runner_for(model, Strategy(1, RecomputeRule(1.15), room=0), None, FP16), torch.ones(())
    for update in updates(runner.model):
        frozen = freeze_other_params(runner.model, update)
        with WithoutArithmetic(), SyncKernels() as kernels, RepeatedOnCuda() as repeated, Strict(), frozen:
            terms = runner(update.loss, [Replica(0, inputs, [0, 1])], dict.fromkeys(totals, one), one)
        gradients = [each.grad for each in update.parameters if each.grad is not None]
        assert gradients
        assert {each.dtype for each in [terms["loss"], *gradients]} == {torch.float32}
        assert aten.convolution_backward.default in {op for op, *_ in repeated.seen}
    return kernels.used


def test_the_eager_step(workload):
    mode = FakeMode()
    model, given = fake_copy(workload.model, mode, CPU), workload.inputs(SAMPLES)
    updates = workload.updates(model)
    with RepeatedOnCuda() as repeated, Strict() as strict, mode:
        inputs = map_tensors(lambda each: fake_like(each, CPU), given)
        for update in updates:
            with BF16.rules(CPU), freeze_other_params(model, update):
                with BF16.autocast(CPU), KeyedDropout(model, torch.arange(SAMPLES)).active():
                    terms = update.loss(model, inputs, {name: torch.ones(()) for name in workload.totals})
                terms["loss"].backward()
    assert ("convolution_backward", torch.bfloat16) in {each[:2] for each in strict.calls}
    assert len(repeated.seen) > 20

    arguments = workload.model, updates[-1].loss, given, workload.totals
    assert forward_calls(*arguments, CPU) == forward_calls(*arguments, CUDA)


def test_the_scheduled_step(workload, monkeypatch):
    used = replay_scheduled(workload.model, workload.updates, workload.inputs(SAMPLES), workload.totals, monkeypatch)
    norms = (each for each in workload.model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
    assert len(used) == 4 * any(each.training for each in norms)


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

    return replay_scheduled(Small(function), updates, {"x": torch.zeros(SAMPLES, 2, 8, 8)}, [], monkeypatch)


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
