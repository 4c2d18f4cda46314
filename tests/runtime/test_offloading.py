"""The copies between card and host, without a GPU: their timing, and their order under streams that run late."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from onecard.capture.specs import CPU
from onecard.planner.cards import TYPICAL
from onecard.planner.placement import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.planner.turns import Copy, queued
from onecard.runtime import offloading
from tests.helpers import assert_same_tensors
from tests.runtime.test_scheduled import runner_for, siamese_loss, stepped, whole_batch_step
from tests.standin import Network

STRATEGY = Strategy(3, RecomputeRule(1.15), room=0)


class LateStream:
    """The worst side stream that the rules allow: a copy happens only once the main stream waits for it."""

    def __init__(self):
        self.queue, self.done, self.follows_main = [], 0, False

    def wait_stream(self, main):
        self.follows_main = True

    def enqueue(self, transfer):
        assert self.follows_main
        self.follows_main = False
        self.queue.append((transfer.copy.detach(), transfer.source.detach()))  # which hold no place in the pool

    def record_event(self):
        return SimpleNamespace(stream=self, place=len(self.queue), device=CPU)

    def run_until(self, event):
        for destination, source in self.queue[self.done : event]:
            destination.copy_(source)
        self.done = max(self.done, event)


def with_late_streams(monkeypatch, main_waits=True):
    """Every `Offloader` that overlaps gets two. Returns the list that they are added to."""
    streams, current, copy_at_once = [], [], offloading._copy

    def new_stream(device):
        streams.append(LateStream())
        return streams[-1]

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    main = SimpleNamespace(wait_event=lambda event: main_waits and event.stream.run_until(event.place))
    monkeypatch.setattr(offloading, "has_streams", lambda device: True)
    monkeypatch.setattr(torch.cuda, "Stream", new_stream)
    monkeypatch.setattr(
        offloading, "_copy", lambda transfer: (current[0].enqueue if current else copy_at_once)(transfer)
    )
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: main)
    monkeypatch.setattr(torch.cuda, "stream", on)
    return streams


def run_late(monkeypatch, main_waits, rates=TYPICAL.rates, **changes):
    torch.manual_seed(0)
    model, x = Network(width=6, dropout=0.25).double(), torch.randn(7, 2, 8, 8, dtype=torch.float64)
    streams = with_late_streams(monkeypatch, main_waits)
    runner = runner_for(model, replace(STRATEGY, **changes), rates=rates)
    assert_same_tensors(stepped(runner, siamese_loss, x, [3, 3, 1]), whole_batch_step(model, siamese_loss, x))
    return streams, runner


@pytest.mark.parametrize("link", [1e6, 1e8, 1e12])
@pytest.mark.parametrize(("room", "for_copies"), [(0, 0), (90_000, 0), (120_000, 0.4)])
def test_events_order_every_copy(monkeypatch, room, for_copies, link):
    rates = replace(TYPICAL.rates, link=link)
    streams, _ = run_late(monkeypatch, main_waits=True, room=room, for_copies=for_copies, rates=rates)
    assert len(streams) == 2
    assert all(each.done == len(each.queue) > 0 for each in streams)


def test_without_the_events_that_test_fails(monkeypatch):
    with pytest.raises(AssertionError, match="not close"):
        run_late(monkeypatch, main_waits=False)


def test_without_overlap_no_event_is_needed(monkeypatch):
    streams, runner = run_late(monkeypatch, main_waits=False, overlap=False)
    assert not streams
    assert runner.backend.state.offloader.pool.size > 0


@pytest.mark.parametrize(
    ("slack", "ends", "waited"),
    [
        (0, [1, 2], 4),  # no room: each copy is waited for at once
        (20, [2, 6], 1),  # room for one
        (40, [4, 7], 0),  # both hide, and each is given half as long again as it should take
    ],
)
def test_copies_hide_behind_later_turns_as_far_as_there_is_room(slack, ends, waited):
    copies = [Copy(ready=1, due=9, size=20), Copy(ready=2, due=9, size=20)]
    found, in_flight, stalls = queued(copies, [1.0] * 10, [slack] * 10, rate=10)
    assert (found, max(in_flight), sum(stalls)) == (ends, slack, waited)


def test_a_copy_is_over_before_its_value_is_needed():
    ends, _, stalls = queued([Copy(1, 9, 100), Copy(2, 3, 10)], [1.0] * 10, [1000] * 10, rate=10)
    assert (ends, sum(stalls)) == ([3, 3], 9)


@pytest.mark.parametrize("status", [0, 2])
def test_the_buffer_is_pinned_at_its_exact_size_and_released(monkeypatch, caplog, status):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: calls.append(size) or status,
        cudaHostUnregister=lambda address: calls.append("released"),
    )

    def launch(*_, device):
        calls.append("took the error")
        raise torch.AcceleratorError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("drained"))
    monkeypatch.setattr(torch, "ones", launch)
    pool = offloading.OffloadBufferPool(torch.device("cuda"))
    if status:
        pool.reserve(3000)
        assert calls == [3000, "took the error"]
        assert "would not pin" in caplog.text
        assert pool.empty_like(torch.empty(100)).fill_(1).sum() == 100
    else:
        for size in (3000, 2000, 5000):
            pool.reserve(size)
        assert calls == [3000, "drained", "released", 5000]


def test_a_place_in_the_pool_is_free_again_once_nothing_refers_to_it():
    pool, like = offloading.OffloadBufferPool(CPU), torch.empty(1024)
    pool.reserve(3 * like.nbytes)
    first, second, third = (pool.empty_like(like).fill_(each) for each in range(3))
    del first, second
    assert pool.empty_like(torch.empty(2048)).fill_(7).sum() == 7 * 2048
    assert (pool.size, third.unique().tolist()) == (3 * like.nbytes, [2])
