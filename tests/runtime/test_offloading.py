"""The copies between card and host: their timing, their order on CUDA's streams, and their pinned memory."""

import gc
from dataclasses import replace

import pytest
import torch

from onecard.capture.specs import CPU
from onecard.device.cards import TYPICAL
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.planner.turns import Copy, queued
from onecard.runtime import offloading
from tests.helpers import assert_same_tensors, quick_only
from tests.runtime.test_scheduled import runner_for, siamese_loss, stepped, whole_batch_step
from tests.standin import Network

STRATEGY = Strategy(3, RecomputeRule(1.15), room=0)


def step_on_the_card(rates=TYPICAL.rates, **changes):
    """Return the runner."""
    torch.manual_seed(0)
    model, x = Network(width=6, dropout=0.25).double().cuda(), torch.randn(7, 2, 8, 8, dtype=torch.float64)
    runner, expected = (
        runner_for(model, replace(STRATEGY, **changes), rates=rates),
        whole_batch_step(model, siamese_loss, x.cuda()),
    )
    assert_same_tensors(stepped(runner, siamese_loss, x, [3, 3, 1]), expected)
    return runner


@pytest.mark.cuda
@pytest.mark.parametrize("link", quick_only([1e6, 1e8, 1e12], 1e8))
@pytest.mark.parametrize(("room", "for_copies"), [(0, 0), (90_000, 0), (120_000, 0.4)])
def test_events_order_every_copy(room, for_copies, link):
    runner = step_on_the_card(replace(TYPICAL.rates, link=link), room=room, for_copies=for_copies)
    assert runner.driver.backend.state.offloader._streams.keys() == {"in", "out"}


@pytest.mark.cuda
@pytest.mark.stand_in
@pytest.mark.parametrize("wait", ["wait_stream", "wait_event"])
@pytest.mark.parametrize("overlap", [True, False])
def test_without_either_wait_copies_that_overlap_race(stand_in, monkeypatch, wait, overlap):
    if wait == "wait_event":
        monkeypatch.setattr(offloading.Transfer, "finish", lambda self: self.copy)
    else:
        monkeypatch.setattr(torch, "Stream", type("Stream", (torch.Stream,), {wait: lambda *_: None}))
    step_on_the_card(overlap=overlap)
    torch.cuda.synchronize()
    races, stand_in.races = stand_in.races, 0
    assert (races > 0) == overlap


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


@pytest.mark.cuda
@pytest.mark.stand_in
def test_the_buffer_is_pinned_at_its_exact_size_and_released(stand_in):
    gc.collect()
    pool, before = offloading.OffloadBufferPool(torch.device("cuda", 0)), stand_in.pinned
    for size, pinned in ((3000, 3000), (2000, 3000), (5000, 5000)):
        pool.reserve(size)
        assert stand_in.pinned - before == pinned
    pool.release()
    assert stand_in.pinned == before


@pytest.mark.cuda
@pytest.mark.stand_in
def test_a_system_that_pins_nothing_only_slows_the_step(stand_in, caplog):
    while gc.collect():  # or earlier tests' pinned tensors would be freed meanwhile, and make room
        pass
    stand_in.most_pinned = stand_in.pinned + 1024  # enough for the comparison's `.item()`
    step_on_the_card()
    assert "would not pin" in caplog.text


def test_a_place_in_the_pool_is_free_again_once_nothing_refers_to_it():
    pool, like = offloading.OffloadBufferPool(CPU), torch.empty(1024)
    pool.reserve(3 * like.nbytes)
    first, second, third = (pool.empty_like(like).fill_(each) for each in range(3))
    del first, second
    assert pool.empty_like(torch.empty(2048)).fill_(7).sum() == 7 * 2048
    assert (pool.size, third.unique().tolist()) == (3 * like.nbytes, [2])


@pytest.mark.parametrize(("limit", "size"), [(2**20, 33 * 4096), (0, 32 * 4096 + 512)])
def test_a_full_pool_grows_by_no_more_than_it_must_beyond_its_limit(limit, size):
    pool = offloading.OffloadBufferPool(CPU)
    pool.limit, full = limit, pool.empty_like(torch.empty(32 * 1024))
    assert (pool.empty_like(full[:1]).shape, pool.size) == ((1,), size)
