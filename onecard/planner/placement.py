"""Choosing which kept values stay on the card and which go to host RAM, and counting the memory and time of that.

Early layers make values faster than the link carries them, so the copies queue up, and are followed turn by turn.
Activations use the gradients' memory until backward needs it, and again while finished gradients wait in RAM.
"""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecard.planner.budget import Budget
from onecard.planner.plan import Piece, Plan, Strategy, TransferSchedule, Usage
from onecard.planner.program import Var
from onecard.planner.rates import COPY_DRAG, Rates
from onecard.planner.segments import SegmentSchedule
from onecard.planner.turns import Copy, Turns, queued
from onecard.planner.work import Work, total

_PerTurn = NDArray[Any]
_turns_of = lru_cache(1)(Turns)  # the search tries one strategy after another on a program


class LiveInterval(NamedTuple):
    """A piece is idle after turn `start`, and needed in turn `end`."""

    piece: Piece
    size: int
    start: int
    end: int


def place(schedule: SegmentSchedule, strategy: Strategy, rates: Rates, budget: Budget) -> Plan:
    """Start with everything offloaded, and give the card to one interval after another while the room allows.

    If the room is less than the least that is possible, that least is used. What is left over carries the copies.
    """
    turns, between = _turns_of(schedule.program), budget.between
    usage, intervals, kept = _without_waits(schedule, turns)
    usage[turns.end] += between
    limit = max(strategy.room or 0, int(usage.max()))
    offloaded = _choose(intervals, usage, None if strategy.room is None else limit, strategy, rates)
    by_segment = [rates.seconds(segment.work) for segment in schedule.segments]
    seconds = [by_segment[index] * share for (_, index), share in zip(turns.order, turns.shares, strict=True)]
    slack = np.maximum(limit - usage, 0) * strategy.overlap
    transfers, in_flight, waited, copied, copies = _time_copies(offloaded, seconds, slack, rates.link, turns.end)
    usage += in_flight
    on_host = np.zeros(len(usage) + 1, np.int64)
    for first, *rest in offloaded:
        on_host[first.start] += first.size
        on_host[[first, *rest][-1].end + 1] -= first.size
        if any(each.start < turns.end < each.end for each in (first, *rest)):
            kept[first.piece] = True

    def figures(stop: int) -> Usage:
        moved, launches = int(copied[:stop].sum()), int(copies[:stop].sum())
        overhead = 2 * launches * rates.launch + strategy.overlap * COPY_DRAG * moved / rates.link
        done = [
            (each, times) for each, times, turn in zip(schedule.segments, *turns.repeats, strict=True) if turn < stop
        ]
        work = total([Work(traffic=moved, launches=launches), *(segment.work * times for segment, times in done)])
        card = usage[:stop].max() if stop > len(usage) else max(usage[: turns.end].max(), usage[turns.end] - between)
        return Usage(
            int(card),
            int(on_host.cumsum()[:stop].max()),
            moved,
            work,
            sum(seconds[:stop]) + waited[:stop].sum() + overhead,
        )

    now, predicted = figures(turns.end + 1), figures(len(usage) + 1)
    strategy = strategy if predicted.moved else replace(strategy, room=None)
    return Plan(strategy, budget, schedule, turns, transfers, kept, now, predicted, usage, seconds)


def _without_waits(
    schedule: SegmentSchedule, turns: Turns
) -> tuple[NDArray[np.int64], list[LiveInterval], dict[Piece, bool]]:
    """Return the bytes that each turn needs in any case, the intervals that may go either way, and what is kept."""
    peaks = np.array([segment.peak for segment in schedule.segments], np.int64)
    changes, intervals, kept, end = [0] * (len(turns.order) + 1), [], {}, turns.end
    for first, variables in schedule.shared.items():
        changes[turns.first[first]] += (size := sum(var.size for var in variables))
        changes[turns.last[first] + 1] -= size
    for var, before, after, is_pinned in schedule.waits:
        spans = zip(turns.when[before] if before else repeat(0), turns.when[after], strict=False)
        for chunk, (start, stop) in enumerate(spans if var.chunks else [(turns.last[before], turns.first[after])]):
            if start < end <= stop:
                kept[var, chunk] = False
            if (start == 0 and _starts_on_host(var, chunk)) or (stop > start + 1 and var.size and not is_pinned):
                intervals.append(LiveInterval((var, chunk), var.size, start, stop))
            else:
                changes[start + 1] += var.size
                changes[stop] -= var.size
    return peaks[turns.segments] + np.cumsum(changes[:-1]) + schedule.program.unmoved, intervals, kept


def _starts_on_host(var: Var, chunk: int) -> bool:
    return var.stored is not None and var.stored.on_host[chunk]


def _choose(
    intervals: list[LiveInterval], usage: NDArray[np.int64], limit: int | None, strategy: Strategy, rates: Rates
) -> list[list[LiveInterval]]:
    """Return the intervals that are spent on the host, in order for each piece. The others are added to `usage`."""
    per_launch = rates.launch * rates.link / COPY_DRAG  # the bytes that cost as much to copy

    def price(interval: LiveInterval) -> float:
        """The card's bytes and turns that an interval takes, for each second of copying that it saves."""
        length = interval.end - interval.start
        return -length if strategy.longest_first else length * interval.size / (interval.size + per_launch)

    offloaded = defaultdict(list)
    most = float("inf") if limit is None else limit * (1 - strategy.for_copies)
    for interval in sorted(intervals, key=price):
        span = usage[interval.start + 1 : interval.end]
        is_away = interval.start == 0 and _starts_on_host(*interval.piece)
        if not is_away and (limit is None or span.max() + interval.size <= most):
            span += interval.size
        else:
            offloaded[interval.piece].append(interval)
    return [sorted(each, key=lambda interval: interval.start) for each in offloaded.values()]


def _time_copies(
    offloaded: list[list[LiveInterval]], seconds: list[float], slack: NDArray[np.int64], rate: float, end: int
) -> tuple[TransferSchedule, _PerTurn, _PerTurn, _PerTurn, _PerTurn]:
    """Return the transfers; and for each turn the bytes in flight, the seconds waited, and the bytes and copies due.

    No copy is in flight at turn `end`, where the user's Python goes on.
    """
    transfers, last = TransferSchedule(), len(seconds)
    copied, copies = np.zeros((2, last + 1), np.int64)
    if not offloaded:
        return transfers, np.zeros_like(slack), copied, copied, copies
    # A piece is written once, however often it is read back.
    leaving = [first for first, *_ in offloaded if not (first.start == 0 and _starts_on_host(*first.piece))]
    writes = [Copy(each.start + 1, min(each.end, end) if each.start < end else each.end, each.size) for each in leaving]
    ends, in_flight, stalls = queued(writes, seconds, slack.tolist(), rate)
    on_host = {interval.piece: turn for interval, turn in zip(leaving, ends, strict=True)}

    returns = []
    for intervals in offloaded:
        first, piece = intervals[0], intervals[0].piece
        if piece in on_host:
            transfers.offloaded[first.start].append(piece)
            transfers.written[on_host[piece]].append(piece)
            copied[first.start] += first.size
            copies[first.start] += 1
        for interval in intervals:
            transfers.dropped[interval.start].extend([piece] if interval is not first else ())
            transfers.needed[interval.end].append(piece)
            copied[interval.end] += interval.size
            copies[interval.end] += 1
            earliest = max(on_host.get(piece, 0), interval.start + 1, (end + 1) * (interval.end > end))
            returns.append((Copy(last - interval.end, last - earliest, interval.size), piece))
        transfers.released[intervals[-1].end].append(piece)
    returns.sort(key=lambda each: -each[0].ready)
    longer = np.add(seconds, stalls[1:])  # copies back go on while computing waits for the other direction
    room = (slack - in_flight)[::-1].tolist()
    starts, returning, more_stalls = queued([copy for copy, _ in returns], longer[::-1].tolist(), room, rate)
    for (_, piece), start in zip(returns, starts, strict=True):
        transfers.fetched[last - start].append(piece)
    return transfers, np.add(in_flight, returning[::-1]), np.add(stalls, more_stalls[::-1]), copied, copies
