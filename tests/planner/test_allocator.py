"""The model of the caching allocator, and what a convolution and a schedule ask of it."""

from collections import Counter as Tally
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import onecard
from onecard.bench.fakes import FakeMode
from onecard.planner.allocator import FIXED, MIB, Reserved, allocated, most_of, reserved_for
from onecard.planner.counter import Counter
from onecard.planner.plan import Plan
from onecard.step.wrapping import _guests_of
from tests.runtime.test_scheduled import STRATEGIES, runner_for, siamese_loss, stepped
from tests.standin import Network
from tests.wrap.steps import images, small


def peak_of(events):
    live, peak = {}, 0
    for key, size in events:
        assert (key in live) != bool(size)
        live = {key: size for key, size in (live | {key: allocated(size)}).items() if size}
        peak = max(peak, sum(live.values()))
    return peak


def large_mib(events):
    """What the large pool needs, without cuBLAS's share and the spare half of the largest request."""
    need = reserved_for([(key, size * MIB) for key, size in events])
    return pytest.approx((need.total - need.small) / MIB - 18 - max(size for _, size in events) / 2, abs=4)


def test_small_requests_have_a_pool_of_their_own():
    assert reserved_for([]) == (26 * MIB, 8 * MIB)
    assert reserved_for(enumerate([MIB] * 8)) == (35 * MIB, 17 * MIB)
    assert most_of([Reserved(100, 10), Reserved(80, 30)]) == (120, 30)


def test_neighbours_that_are_freed_serve_a_larger_request():
    assert large_mib([("a", 100), ("b", 100), ("c", 50), ("a", 0), ("b", 0), ("d", 190)]) == 250


def test_a_gap_that_is_too_small_is_wasted_and_allowed_for_with_a_margin():
    assert large_mib([("a", 100), ("b", 100), ("a", 0), ("c", 200)]) == 300 + 1.25 * 100


def test_what_rests_on_the_card_needs_no_spare_room():
    assert reserved_for([(FIXED, 1000 * MIB)]).total == pytest.approx(1026 * MIB, abs=2 * MIB)


def test_the_smallest_gap_that_fits_is_taken():
    gaps = [("a", 300), ("b", 10), ("c", 100), ("d", 10), ("a", 0), ("c", 0)]
    assert large_mib([*gaps, ("e", 90), ("f", 290)]) == 420


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 60 * MIB))))
def test_it_reserves_at_least_what_is_alive_and_forgets_what_is_freed(requests):
    seen, events = Tally(), []
    for key, size in requests:
        seen[key] += 1
        events.append((key, size if seen[key] % 2 else 0))
    assert reserved_for(events).total >= peak_of(events)
    need = reserved_for([*events, *((key, 0) for key, times in seen.items() if times % 2), ("last", 9000 * MIB)])
    assert need.total - need.small == pytest.approx((9018 + 4500) * MIB, abs=2 * MIB)


@pytest.mark.parametrize(
    ("dtype", "layout", "channels", "copies"),
    [
        (torch.bfloat16, torch.contiguous_format, 16, 2),
        (torch.bfloat16, torch.channels_last, 16, 0),
        (torch.bfloat16, torch.channels_last, 4, 4),  # padded to 8
        (torch.float32, torch.contiguous_format, 16, 0),
        (torch.float32, torch.channels_last, 16, 2),
    ],
)
def test_a_convolution_takes_workspace_for_operands_in_the_wrong_layout(dtype, layout, channels, copies):
    shapes = (8, channels, 64, 64), (channels, channels, 3, 3)
    with FakeMode(), Counter() as counter:
        x, weight = (torch.empty(shape, dtype=dtype, memory_format=layout) for shape in shapes)
        F.conv2d(x, weight, padding=1)
    assert sum(size for key, size in counter.events if key == "workspace") == pytest.approx(copies * x.nbytes, rel=0.01)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_plan_s_allocations_peak_where_its_count_says(name):
    model, x = Network(width=6, dropout=0.25).double(), torch.randn(6, 2, 8, 8, dtype=torch.float64)
    runner = runner_for(model, STRATEGIES[name])
    stepped(runner, siamese_loss, x, [2, 2, 2])
    (plan,) = runner.plans
    events = [each for each in plan.allocations() if each[0] != "workspace"]
    assert peak_of(events) + plan.program.unmoved == pytest.approx(plan.now.card, rel=0.02)


def test_a_plan_does_not_fit_if_its_waste_is_more_than_its_tensors(monkeypatch):
    model = onecard.wrap(small(), chunk=2)
    model(images())
    ((plan,),) = ([trace.plan for trace in guest.traces] for guest in _guests_of(model))
    plan = replace(plan, budget=plan.budget._replace(card=2 * plan.peak, reserved=int(2.1 * plan.peak)))
    monkeypatch.setattr(Plan, "reserved", Reserved(int(2.2 * plan.peak)))
    assert not plan.fits
