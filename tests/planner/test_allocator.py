"""The model of the caching allocator, and what a convolution and a schedule ask of it."""

from collections import Counter as Tally

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from onecard.bench.fakes import FakeMode
from onecard.planner.allocator import MIB, allocated, reserved_for
from onecard.planner.counter import Counter
from onecard.planner.placement import allocations
from tests.runtime.test_scheduled import STRATEGIES, runner_for, siamese_loss, stepped
from tests.standin import Network

BASE = 20  # MiB: one segment or page, of which cuBLAS has 18


def peak_of(events):
    live, peak = {}, 0
    for key, size in events:
        assert (key in live) != bool(size)
        live = {key: size for key, size in (live | {key: allocated(size)}).items() if size}
        peak = max(peak, sum(live.values()))
    return peak


@pytest.mark.parametrize(
    ("sizes", "expandable", "mib"),
    [
        ([1, 1, 2**19], False, 2),  # small ones share a segment
        ([MIB, MIB, 1], False, 4),
        ([3 * MIB] * 7, False, 40),  # so do those below 10 MiB
        ([11 * MIB, 101 * MIB], False, 12 + 102),  # larger ones have their own
        ([11 * MIB, 101 * MIB], True, 120),
    ],
)
def test_rounding(sizes, expandable, mib):
    assert reserved_for(enumerate(sizes), None, expandable) == (BASE + mib) * MIB


def test_a_small_block_pins_a_large_segment_unless_segments_expand():
    events = [("large", 500 * MIB), ("large", 0), ("small", 30 * MIB), ("next", 500 * MIB)]
    assert reserved_for(events, None, expandable=False) == (BASE + 1000) * MIB
    assert reserved_for(events, None, expandable=True) == 560 * MIB


def test_a_cap_makes_it_give_back_what_is_cached():
    events = [("a", 300 * MIB), ("a", 0), ("b", 400 * MIB), ("c", 20 * MIB)]
    assert reserved_for(events, None, expandable=False) == (BASE + 700) * MIB
    assert reserved_for(events, 500 * MIB, expandable=False) == (BASE + 420) * MIB


@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(1, 60 * MIB))), st.sampled_from([None, 100 * MIB]), st.booleans()
)
def test_it_reserves_at_least_what_is_alive_and_forgets_what_is_freed(requests, cap, expandable):
    seen, events = Tally(), []
    for key, size in requests:
        seen[key] += 1
        events.append((key, size if seen[key] % 2 else 0))
    assert reserved_for(events, cap, expandable) >= peak_of(events)
    events += [(key, 0) for key, times in seen.items() if times % 2] + [("last", 2000 * MIB)]
    assert reserved_for(events, cap, expandable) == (BASE + 2000) * MIB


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
def test_a_schedule_s_allocations_peak_where_its_placement_says(name):
    model, x = Network(width=6, dropout=0.25).double(), torch.randn(6, 2, 8, 8, dtype=torch.float64)
    runner = runner_for(model, STRATEGIES[name])
    stepped(runner, siamese_loss, x, [2, 2, 2])
    (placement,) = (each.placement for each in runner.plans)
    events = [each for each in allocations(placement) if each[0] != "workspace"]
    assert peak_of(events) + placement.schedule.program.unmoved == pytest.approx(placement.now.card, rel=0.02)
