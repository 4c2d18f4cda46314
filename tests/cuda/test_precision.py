"""Every preset in half precision on a card: nothing is summed too coarsely, and the CPU counts the same calls."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from onecard.bench.fakes import FakeMode, fake_copy
from onecard.capture import norm_kernels
from onecard.capture.specs import CPU
from onecard.config.files import presets
from onecard.device.precision import Precision
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.runtime import executor
from onecard.step.layout import lay_out
from onecard.trainer.dropout import KeyedDropout
from onecard.trainer.setup import prepare
from onecard.trainer.task.types import Replica, Update, freeze_other_params, map_tensors
from onecard.trainer.workload import workload_of
from tests.helpers import fake_like, quick_only, rewritten
from tests.runtime.test_scheduled import eager_runner, runner_for
from tests.strict import Refused, Strict

pytestmark = pytest.mark.cuda
BF16, FP16, CUDA = Precision("bf16"), Precision("fp16"), torch.device("cuda", 0)
CASES = [*presets(), "reid_1gpu model.backbone=resnet50_gn"]
SAMPLES = 2
_LAYOUT = {"_to_copy", "clone", "_unsafe_view", "empty"}


@pytest.fixture(autouse=True)
def without_arithmetic(stand_in, monkeypatch):
    """Only dtypes matter here."""
    if stand_in:
        monkeypatch.setattr("tests.card.values.VALUES", False)
    yield
    for constants in (norm_kernels._count_on, executor._shares):  # which now have no values
        constants.cache_clear()


@pytest.fixture(scope="module", params=quick_only(CASES, "dim_1gpu"))
def workload(request):
    preset, *settings = request.param.split()
    setup = prepare(preset, settings, "plan")
    setup = setup.changed({**setup.task.verify_settings, "batch.size": SAMPLES, "batch.replicas": 1})
    workload = workload_of(setup)
    lay_out(workload.model, channels_last=True)
    rewritten(workload.model)
    return workload


def forward_calls(workload, loss, inputs, device):
    """All that makes a floating-point tensor, but for casts and views, which kernels may do for themselves."""
    with FakeMode() as mode, torch.no_grad(), BF16.autocast(device):
        model = fake_copy(workload.model, BF16, mode, device)
        inputs = map_tensors(lambda each: fake_like(each, device), inputs)
        totals = {name: torch.empty((), device=device) for name in workload.totals}
        with Strict() as strict, KeyedDropout(model, torch.empty(SAMPLES, dtype=torch.int64)).active():
            loss(model, inputs, totals)
    packets = {name: getattr(torch.ops.aten, name, None) for name, *_ in strict.calls}
    views = {name for name, each in packets.items() if each and any(getattr(each, o).is_view for o in each.overloads())}
    calls = ((name.replace("cudnn_", "native_"), *rest) for name, *rest in strict.calls)
    return Counter(each for each in calls if each[1].is_floating_point and each[0] not in views | _LAYOUT)


def strict_step(runner, updates, inputs, totals):
    one = torch.ones((), device=CUDA)
    for update in updates(runner.model):
        with Strict() as strict, freeze_other_params(runner.model, update):
            terms = runner(update.loss, [Replica(0, inputs, [0, 1])], dict.fromkeys(totals, one), one)
        gradients = [each.grad for each in update.parameters if each.grad is not None]
        assert gradients
        assert {each.dtype for each in [terms["loss"], *gradients]} == {torch.float32}
        assert ("convolution", runner.precision.half) in {each[:2] for each in strict.calls}


def test_the_eager_step(workload):
    runner = eager_runner(copy.deepcopy(workload.model).cuda(), BF16)
    rewritten(runner.model)
    strict_step(runner, workload.updates, workload.inputs(SAMPLES), workload.totals)


def test_the_scheduled_step(workload):
    runner = runner_for(copy.deepcopy(workload.model).cuda(), Strategy(1, RecomputeRule(1.15), room=0), None, FP16)
    rewritten(runner.model)
    strict_step(runner, workload.updates, workload.inputs(SAMPLES), workload.totals)


def test_a_plan_that_is_made_on_the_cpu_counts_the_card_s_calls(workload):
    loss, inputs = workload.updates(workload.model)[-1].loss, workload.inputs(SAMPLES)
    assert forward_calls(workload, loss, inputs, CPU) == forward_calls(workload, loss, inputs, CUDA)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.softmax(1), "runs it in float32"),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), "atomic adds"),
        (lambda x: x.gather(1, torch.zeros_like(x, dtype=torch.int64)), "atomic adds"),
    ],
)
def test_a_faulty_network_fails_these(function, words):
    def loss(model, inputs, totals):
        return {"loss": torch.autocast("cuda", enabled=False)(function)(model(inputs["x"])).float().sum()}

    runner, inputs = eager_runner(nn.Conv2d(2, 8, 3).cuda(), BF16), {"x": torch.zeros(SAMPLES, 2, 8, 8)}
    with pytest.raises(Refused, match=words):
        strict_step(runner, lambda model: [Update(torch.optim.SGD(model.parameters()), loss)], inputs, [])
