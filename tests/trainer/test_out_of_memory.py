"""A card that runs out of memory, in each of the ways that it says so."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode

import onecard
from examples.own_model import loss
from onecard.capture.specs import CPU
from onecard.device.out_of_memory import is_out_of_memory
from onecard.trainer.evaluation import evaluator_for
from onecard.trainer.setup import prepare
from onecard.trainer.world import World
from tests.helpers import assert_same_tensors, checkpoint, gradients_of, logged, task_for
from tests.standin import CONFIG

aten = torch.ops.aten
# How each library says it, as in its source or its users' reports.
OUT_OF_MEMORY = {
    "allocator": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB."),
    "driver": lambda: torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later."),
    "cuDNN engine": lambda: RuntimeError("GET was unable to find an engine to execute this computation"),
    "cuDNN algorithm": lambda: RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
    "cuDNN handle": lambda: RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    "cuBLAS": lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "cuBLAS start": lambda: RuntimeError(
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
    ),
    "cuDNN start": lambda: RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
}
every_spelling = pytest.mark.parametrize("spelling", OUT_OF_MEMORY)
TRAIN = ("train", "--config", CONFIG, "model.width=16", "data.crop=[16,16]", "train.max_steps=2")


class Failing(TorchDispatchMode):
    """Raises in those real calls of an operator that `when(how many so far, first argument)` picks."""

    def __init__(self, op, when, error):
        super().__init__()
        self.op, self.when, self.error, self.calls, self.failures = op, when, error, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is self.op and not is_fake(args[0]):
            self.calls += 1
            if self.when(self.calls, args[0]):
                self.failures += 1
                raise self.error()
        return op(*args, **(kwargs or {}))


def test_other_errors_are_not_taken_for_it():
    others = RuntimeError("CUDA error: device-side assert triggered"), ValueError("out of memory")
    assert not any(map(is_out_of_memory, others))


@pytest.mark.parametrize(
    ("spelling", "settings"),
    [
        *(pytest.param(spelling, ["memory.card=4GB"], marks=pytest.mark.full) for spelling in OUT_OF_MEMORY),
        ("driver", ["memory.host=1GB"]),
        pytest.param("cuBLAS", ["batch.norm=global", "memory.card=min"], marks=pytest.mark.full),
        ("allocator", ["memory.recompute=none"]),  # which has no tighter plan
    ],
)
def test_training_takes_the_step_again_with_nothing_lost_or_applied_twice(cli, spelling, settings):
    """It comes in step 2's backward pass, when some gradients are there and the statistics have moved."""
    words = (*TRAIN, *settings)
    with Failing(aten.convolution_backward, lambda *_: False, None) as counting:
        cli(*words, "out=straight")
    with Failing(
        aten.convolution_backward, lambda calls, _: calls == counting.calls - 2, OUT_OF_MEMORY[spelling]
    ) as card:
        result = cli(*words, "out=broken")
    assert card.failures == 1
    assert ("taken again within" in result.err) == ("memory.recompute=none" not in settings)
    assert_same_tensors(checkpoint("broken")["model"], checkpoint("straight")["model"])
    assert logged("broken", "train") == [pytest.approx(line) for line in logged("straight", "train")]


@pytest.mark.full
def test_when_no_plan_helps_the_run_stops_with_its_steps_saved(cli):
    with Failing(aten.convolution_backward, lambda *_: False, None) as counting:
        cli(*TRAIN, "out=straight")
    with Failing(
        aten.convolution_backward, lambda calls, _: calls > counting.calls // 2, OUT_OF_MEMORY["cuDNN engine"]
    ):
        assert "ran out of memory" in cli(*TRAIN, "out=broken", status=2).err
    assert checkpoint("broken")["step"] == 1
    cli(*TRAIN, "out=broken", "--resume")
    assert_same_tensors(checkpoint("broken")["model"], checkpoint("straight")["model"], 0)


@every_spelling
def test_scoring_goes_on_in_smaller_batches(cli, spelling):
    cli(*TRAIN, "out=run")
    expected = cli("eval", "--config", "run", "--json").json
    with Failing(aten.convolution, lambda calls, x: calls > 8 and len(x) > 1, OUT_OF_MEMORY[spelling]) as card:
        result = cli("eval", "--config", "run", "--json")
    assert card.failures == 1
    assert "smaller batches" in result.err
    assert result.json | {"published": 0} == pytest.approx(expected | {"published": 0}, rel=1e-12)


def test_validation_in_a_run_does_too(cli):
    cli(*TRAIN, "out=straight")
    with Failing(aten.convolution, lambda calls, _: calls == 2, OUT_OF_MEMORY["driver"]):
        assert "smaller batches" in cli(*TRAIN, "out=broken").err
    assert logged("broken", "val") == [pytest.approx(line) for line in logged("straight", "val")]


def test_a_large_image_goes_on_in_tiles():
    torch.save(task_for("dim_1gpu").build_model().state_dict(), "weights.pt")
    evaluator = evaluator_for(prepare("dim_1gpu", ["weights=weights.pt"], "predict"), CPU, World())
    inputs = {"input": torch.randn(1, 4, 800, 32)}
    expected = evaluator.infer(inputs)
    with Failing(aten.convolution, lambda _, x: x.shape[2] == 800, OUT_OF_MEMORY["cuDNN engine"]) as card:
        torch.testing.assert_close(evaluator.infer(inputs), expected)
    assert card.failures > 0
    assert evaluator.inference.driver.backend.latest.plan.strategy.grid


@every_spelling
def test_an_error_outside_a_step_is_a_message_too(cli, monkeypatch, spelling):
    def fail(*_):
        raise OUT_OF_MEMORY[spelling]()

    monkeypatch.setattr(nn.Module, "to", fail)
    assert "ran out of memory" in cli(*TRAIN, status=2).err


def test_backward_goes_on_without_losing_earlier_gradients():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 14), nn.Flatten()
    model, batch = nn.Sequential(*layers).double(), (torch.randn(8, 2, 16, 16).double(), torch.randint(3, (8,)))
    plain = copy.deepcopy(model)
    backward = onecard.Backward(model, loss, batch, torch.optim.SGD(model.parameters()))
    for _ in range(2):
        loss(plain, *batch).mean().backward()
        with Failing(aten.convolution_backward, lambda calls, _: calls == 2, OUT_OF_MEMORY["cuBLAS"]) as card:
            backward(*batch)
        assert card.failures == 1
        assert_same_tensors(gradients_of(model) | model.state_dict(), gradients_of(plain) | plain.state_dict())
    with (
        Failing(aten.convolution_backward, lambda *_: True, OUT_OF_MEMORY["cuBLAS"]),
        pytest.raises(torch.OutOfMemoryError),
    ):
        backward(*batch)
