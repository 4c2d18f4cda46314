"""The scheduled step's CUDA path, without a GPU: on fake CUDA tensors, and with streams that run late."""

import contextlib
import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from onecard.engine.world import World
from onecard.memory.precision import Precision
from onecard.memory.scheduled import norm, parking
from onecard.memory.scheduled.placement import Strategy
from onecard.memory.scheduled.runner import ScheduledRunner
from onecard.memory.scheduled.segments import RedoRule
from onecard.messages import UserError
from tests.helpers import assert_same_tensors
from tests.memory.test_scheduled import FP64, siamese_loss, stepped, whole_batch_step
from tests.standin import Network

STRATEGY = Strategy(rule=RedoRule(1.15), room=0)


class LateStream:
    """The worst side stream that the rules allow: a copy happens only once the main stream waits for it."""

    def __init__(self):
        self.queue, self.done, self.follows_main = [], 0, False

    def wait_stream(self, main):
        self.follows_main = True

    def enqueue(self, transfer):
        assert self.follows_main or not transfer.copies
        self.follows_main = False
        for name, destination in transfer.copies.items():
            self.queue.append((destination, transfer.originals[name]))

    def record_event(self):
        return len(self.queue)

    def run_until(self, event):
        for destination, source in self.queue[self.done : event]:
            destination.copy_(source)
        self.done = max(self.done, event)


def run_late(monkeypatch, main_waits, overlap=True):
    torch.manual_seed(0)
    model, x = Network(width=6, dropout=0.25).double(), torch.randn(7, 2, 8, 8, dtype=torch.float64)
    runner, side = (
        ScheduledRunner(copy.deepcopy(model), FP64, replace(STRATEGY, overlap=overlap), World()),
        LateStream(),
    )
    runner.parking._stream = side
    main = SimpleNamespace(wait_event=side.run_until if main_waits else lambda event: None)
    monkeypatch.setattr(parking, "_copy", side.enqueue)
    monkeypatch.setattr(runner.parking, "drain", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: main)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    assert_same_tensors(stepped(runner, siamese_loss, x, [3, 3, 1]), whole_batch_step(model, siamese_loss, x))
    return side


@pytest.mark.parametrize("overlap", [True, False])
def test_events_order_every_copy(monkeypatch, overlap):
    side = run_late(monkeypatch, main_waits=True, overlap=overlap)
    assert side.done == len(side.queue) > 0


def test_without_the_events_that_test_fails(monkeypatch):
    with pytest.raises(AssertionError, match="not close"):
        run_late(monkeypatch, main_waits=False)


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")
def test_a_program_traced_on_the_cpu_keeps_to_the_card(monkeypatch):
    """Fake tensors raise if an operation mixes devices."""
    model, x = Network(width=6, dropout=0.25), torch.randn(7, 2, 8, 8)
    runner = ScheduledRunner(model, Precision("fp16"), STRATEGY, World())
    stepped(runner, siamese_loss, x, [3, 2, 2])
    runner._programs.clear()  # the traces stay
    monkeypatch.delitem(norm.FUNCTIONS, norm.CHUNK_MOMENTS)  # its kernel has no fake form
    runner.device = runner.parking.device = torch.device("cuda", 0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                store.update(
                    {name: torch.empty_like(each, device="cuda:0") for name, each in store.items() if each is not None}
                )
        runner.parking.buffer = torch.empty(len(runner.parking.buffer), dtype=torch.uint8)
        results = stepped(runner, siamese_loss, torch.empty(x.shape), [3, 2, 2])
    assert {result.device.type for result in results.values()} == {"cuda"}


@pytest.mark.parametrize("status", [0, 2])
def test_the_buffer_is_pinned_at_its_exact_size_and_released(monkeypatch, status):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: calls.append(size) or status,
        cudaHostUnregister=lambda address: calls.append("released"),
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda device: SimpleNamespace(synchronize=lambda: calls.append("drained"))
    )
    place = parking.Parking(torch.device("cuda"))
    if status:
        with pytest.raises(UserError, match=r"memory\.host"):
            place.reserve(3000)
    else:
        for size in (3000, 2000, 5000):
            place.reserve(size)
        assert calls == [3000, "drained", "released", 5000]
