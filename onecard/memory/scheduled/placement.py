"""Deciding where each wait is spent, on the card or on the host, and what that needs of both and of time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import fx

from onecard.memory.cards import TYPICAL
from onecard.memory.rates import COPY_DRAG, LAUNCH_SECONDS, Rates
from onecard.memory.scheduled.graph import own_bytes
from onecard.memory.scheduled.segments import Cut, RecomputeRule
from onecard.memory.scheduled.turns import Copy, Turns, queued
from onecard.memory.work import Work, total

Held = tuple[int, fx.Node]  # a chunk, and one of its values


@dataclass(frozen=True)
class Strategy:
    """All that the runner needs to derive the same schedule again, for chunks of any shape."""

    chunk: int | None = None  # the most samples in a chunk; None for whole replicas
    rule: RecomputeRule = RecomputeRule()  # noqa: RUF009 (it is frozen)
    room: int | None = None  # bytes of the card for activations; None offloads nothing
    longest_first: bool = False  # which saves host memory instead of copies
    overlap: bool = True  # copies with computing
    for_copies: float = 0  # the share of the room that is kept for copies in flight
    borrows: bool = False  # the gradients' memory, until backward makes them
    hoist: bool = True  # what is the same for every chunk, if there are several
    offload_idle: bool = False  # the optimisers' state, and the weights that this update does not read
    cuda_norm: bool = True  # CUDA's own BatchNorm kernels, on a card
    replicas: int = 1  # in a chunk, where BatchNorm spans them
    rates: Rates = TYPICAL.rates  # which time the copies


class Stay(NamedTuple):
    """A chunk's value is idle after turn `start`, and needed in turn `end`."""

    held: Held
    size: int
    start: int
    end: int


def _lists() -> dict[int, list[Held]]:
    return defaultdict(list)


@dataclass(frozen=True)
class Errands:
    """What the runner does around each turn, for the values listed by the turn's number."""

    written: dict[int, list[Held]] = field(default_factory=_lists)  # before it: wait for the copy out, and free it
    fetched: dict[int, list[Held]] = field(default_factory=_lists)  # before it: start the copy back
    needed: dict[int, list[Held]] = field(default_factory=_lists)  # before it: wait for that copy
    offloaded: dict[int, list[Held]] = field(default_factory=_lists)  # after it: start the copy to the host
    dropped: dict[int, list[Held]] = field(default_factory=_lists)  # after it: free a value that the host still has


@dataclass(frozen=True)
class Placement:
    """For all the chunks of a group together. Sizes are in bytes."""

    cuts: Sequence[Cut]  # of each chunk
    turns: Turns
    errands: Errands
    places: dict[Held, slice]  # in the host buffer
    card: int
    host: int
    moved: int
    work: Work
    seconds: float


def place(cuts: Sequence[Cut], strategy: Strategy) -> Placement:
    """Start with everything offloaded, and give the card to one wait after another while the room allows.

    If the room is less than the least that is possible, that least is used. What is left over carries the copies.
    """
    turns, rates = Turns([each.captured for each in cuts]), strategy.rates
    usage = _without_waits(cuts, turns, strategy.borrows)
    limit = max(strategy.room or 0, int(usage.max()))
    offloaded = _choose(cuts, turns, usage, None if strategy.room is None else limit, strategy)
    works = _work_by_turn(cuts, turns)
    seconds = [rates.seconds(work) for work in works]
    slack = np.maximum(limit - usage, 0) * strategy.overlap
    errands, in_flight, waited, sizes = _time_copies(offloaded, seconds, slack, rates.link)
    places, host = _lay_out(offloaded, len(usage))
    moved = sum(sizes)
    overhead = 2 * len(sizes) * LAUNCH_SECONDS + strategy.overlap * COPY_DRAG * moved / rates.link
    work = total(works) + Work(traffic=moved, launches=len(sizes))
    return Placement(
        cuts,
        turns,
        errands,
        places,
        int((usage + in_flight).max()),
        host,
        moved,
        work,
        sum(seconds) + waited + overhead,
    )


def _without_waits(cuts: Sequence[Cut], turns: Turns, borrows: bool) -> NDArray[np.int64]:
    """The bytes of each turn's own values and of the hoisted ones, less those of the gradients that are yet to come."""
    usage = np.array([cuts[chunk].segments[index].peak for chunk, index in turns.order], np.int64)
    for phase, span in enumerate(turns.phases):
        usage[span.start : span.stop] += max(sum(map(own_bytes, each.hoisted[phase])) for each in set(cuts))
    for index, size in cuts[0].captured.gradients.values() if borrows else ():
        usage[: turns.when[0][index]] -= size
    return usage


def _work_by_turn(cuts: Sequence[Cut], turns: Turns) -> list[Work]:
    works = [cuts[chunk].segments[index].work for chunk, index in turns.order]
    for phase, span in enumerate(turns.phases):
        once = [each.captured.hoisted[node] for each in set(cuts) for node in each.hoisted[phase]]
        sync_point = [
            Work(launches=each.launches(len(cuts))) for each in cuts[0].captured.sync_points[phase : phase + 1]
        ]
        works[span.start] = total([works[span.start], *once, *sync_point])
    return works


def _choose(
    cuts: Sequence[Cut], turns: Turns, usage: NDArray[np.int64], limit: int | None, strategy: Strategy
) -> list[list[Stay]]:
    """The stays on the host, in order for each value. Those on the card are added to `usage`."""
    per_launch = LAUNCH_SECONDS * strategy.rates.link / COPY_DRAG  # the bytes that cost as much to copy
    stays = [
        Stay((chunk, wait.value), wait.size, when[wait.start], when[wait.end])
        for chunk, (plan, when) in enumerate(zip(cuts, turns.when, strict=True))
        for wait in plan.waits
        if wait.size and when[wait.end] > when[wait.start] + 1
    ]

    def price(stay: Stay) -> float:
        """The card's bytes and turns that a stay takes, for each second of copying that it saves."""
        length = stay.end - stay.start
        return -length if strategy.longest_first else length * stay.size / (stay.size + per_launch)

    offloaded = defaultdict(list)
    for stay in sorted(stays, key=price):
        span = usage[stay.start + 1 : stay.end]
        if limit is None or span.max() + stay.size <= limit * (1 - strategy.for_copies):
            span += stay.size
        else:
            offloaded[stay.held].append(stay)
    return [sorted(each, key=lambda stay: stay.start) for each in offloaded.values()]


def _time_copies(
    offloaded: list[list[Stay]], seconds: list[float], slack: NDArray[np.int64], rate: float
) -> tuple[Errands, NDArray[np.int64], float, list[int]]:
    """The errands, each turn's bytes in flight, the seconds that computing waits, and every copy's size."""
    errands, last = Errands(), len(seconds)
    if not offloaded:
        return errands, np.zeros_like(slack), 0, []
    # A value is written once, however often it is read back.
    writes = [Copy(first.start + 1, first.end, first.size) for first, *_ in offloaded]
    ends, leaving, stalls = queued(writes, seconds, slack.tolist(), rate)

    returns = []
    for stays, on_host in zip(offloaded, ends, strict=True):
        errands.written[on_host].append(stays[0].held)
        for stay in stays:
            (errands.offloaded if stay is stays[0] else errands.dropped)[stay.start].append(stay.held)
            errands.needed[stay.end].append(stay.held)
            returns.append((Copy(last - stay.end, last - max(on_host, stay.start + 1), stay.size), stay.held))
    returns.sort(key=lambda each: -each[0].ready)
    reads = [copy for copy, _ in returns]
    longer = np.add(seconds, stalls[1:])  # copies back go on while computing waits for the other direction
    starts, returning, more_stalls = queued(reads, longer[::-1].tolist(), (slack - leaving)[::-1].tolist(), rate)
    for (_, held), start in zip(returns, starts, strict=True):
        errands.fetched[last - start].append(held)
    in_flight = np.add(leaving, returning[::-1])
    return errands, in_flight, sum(stalls) + sum(more_stalls), [each.size for each in writes + reads]


def _lay_out(offloaded: list[list[Stay]], turns: int) -> tuple[dict[Held, slice], int]:
    """Places in one buffer, and its size. Stays mostly nest, so the longest go at the bottom and each next on top."""
    heights, places = np.zeros(turns, np.int64), {}
    for stays in sorted(offloaded, key=lambda stays: stays[0].start - stays[-1].end):
        span = heights[stays[0].start : stays[-1].end]
        offset = int(span.max())
        span[:] = offset + stays[0].size
        places[stays[0].held] = slice(offset, offset + stays[0].size)
    return places, int(heights.max())
