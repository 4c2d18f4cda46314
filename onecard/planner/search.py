"""Trying chunks, tiles, and rules for recomputing and offloading, to find the quickest plan within the budget."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from typing import Any, Literal

from onecard.capture.graph import Graph
from onecard.planner.budget import Budget
from onecard.planner.cuts import Flow
from onecard.planner.grids import SMALLEST_TILE, grid_for, grids_within, stored_grid
from onecard.planner.lowering import lower
from onecard.planner.ordering import ordered
from onecard.planner.placement import place
from onecard.planner.plan import Plan, Strategy
from onecard.planner.rates import A_CARD, Rates
from onecard.planner.segments import RecomputeRule, SegmentSchedule, schedule
from onecard.planner.tiles import Grid, Tiling

# What is tried for each field of a rule or a strategy, in this order.
_CHOICES: Mapping[str, Sequence[Any]] = {
    "max_read_ratio": (0, 1.15, 1.3, 2.2, 4.5),
    "flops": (0, 140, 300, 700, 2000, 6000),  # a 3x3 convolution of 64 channels in half precision costs 576 a byte
    "hold_near": (True, False),
    "offload_idle": (False, True),
    "depth": tuple(eighths / 8 for eighths in range(8, 0, -1)),
    "for_copies": (0, 0.1, 0.2),
    "longest_first": (False, True),
    "hoist": (True, False),
}
_ROUNDS = 3
_CLEARLY = 1.03  # a smaller chunk must be this much quicker. Its small kernels are where the estimate is least sure.
_CRAMPED, _ABOUT = 0.85, 0.99  # below this share of its limit, a plan yields to one that is about as quick
_CLOSE_ENOUGH = 1.03  # when the least memory is asked for, this much more is accepted for a quicker step
_FEWEST_CHUNKS_FOR_THE_LEAST = 16  # when there is no budget to say which size is small enough
_MOST_CHUNKS = 256  # that are tried. A long sequence has thousands of samples, and each chunk takes time to plan.
_WORTH_HALVING = 1.5  # and then chunks get smaller still while the peak is this many times what is fixed
_WORTH_TILING = 1 / 8  # of the room, that one sample's largest value must take before tiles may be quicker
_BESIDE_CHUNKS = 1 / 4  # of the largest value, below which a model stays in its chunks while its loss runs in tiles
_SHARES = 1, 0.97, 0.94, 0.9, 0.85, 0.8, 0.75  # of the tensors' limit, in case the allocator's waste does not fit
_GRIDS = 4  # that are searched at most
_ATTEMPTS, _LEAST_STEP = 8, 0.01  # to lower the tensors' limit, by a share of it, until the allocator's waste fits too


@dataclass(frozen=True)
class Options:
    """What the user has set by hand, which no search overrides."""

    chunk: int | None = None
    may_cut: bool = True
    tile: Literal["auto", "none"] | int = "auto"
    recompute_ops: Literal["auto", "none"] | int = "auto"
    offload: Literal["auto", "none", "all"] = "auto"
    overlap: bool = True
    cuda_norm: bool = True
    fused: bool = False
    forced: Strategy | None = None  # in place of any search, for the checks
    rates: Rates = A_CARD


class Planner:
    """Plans one graph. It remembers its work, so asking again with another budget is quicker."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.options, self.flow = options, Flow(graph)
        order = ordered(self.flow)
        stored = self._stored_chunk()
        share = _BESIDE_CHUNKS if stored and self._may_choose_tiles else 0
        tiled = cache(lambda grid: self.tiling.calls_on(grid, share) if grid else {})
        lowered = cache(lambda chunk, grid, fused: lower(self.flow, order, chunk, tiled(grid), fused))
        self._schedule = cache(lambda chunk, grid, fused, rule: schedule(lowered(chunk, grid, fused), rule))
        self._choices = dict(_CHOICES)
        if options.recompute_ops == "none":
            self._choices["max_read_ratio"] = (0,)
        elif isinstance(options.recompute_ops, int):
            self._choices |= {
                "max_read_ratio": _CHOICES["max_read_ratio"][1:],
                "flops": (options.recompute_ops,),
                "depth": (1,),
            }
        if options.offload == "none":
            del self._choices["offload_idle"]
        rule = RecomputeRule(self._choices["max_read_ratio"][0], self._choices["flops"][0], hold_near=True)
        self._kernels: dict[str, Any] = {
            "overlap": options.overlap,
            "cuda_norm": options.cuda_norm,
            "fused": options.fused,
        }
        self._start = Strategy(options.chunk or stored, rule, grid=self._given_grid(), **self._kernels)

    @cached_property
    def tiling(self) -> Tiling:
        """The graph's spatial axes. They are found only if tiles are tried."""
        return Tiling(self.flow)

    def plan(self, budget: Budget, hint: Strategy | None = None) -> Plan:
        """Return the quickest plan that fits, or else the one that comes nearest. A `hint` that fits is taken."""
        if self.options.forced:
            return self.placed(self.options.forced, budget)
        if hint:
            hint = replace(
                hint, **self._kernels, grid=self._start.grid or (hint.grid if self._may_choose_tiles else ())
            )
        keeping_all = self._within(self._start, budget, None)
        if keeping_all.fits and not keeping_all.predicted.moved:
            return keeping_all
        if hint and (hinted := self._from(hint, budget)).fits:
            return hinted
        best = self._over_grids(budget, self._over_chunk_sizes(budget))
        if budget.card is None:
            relaxed = budget._replace(card=int(_CLOSE_ENOUGH * max(best.peak, budget.floor)))
            if grid := best.strategy.grid:
                quicker = self._searched(replace(self._start, grid=grid), relaxed)
            else:
                quicker = self._over_chunk_sizes(relaxed, down_to=best.strategy.chunk)
            best = _best_of([replace(best, budget=relaxed), quicker])
        return best

    def _from(self, hint: Strategy, budget: Budget) -> Plan:
        """Follow a hint, with more offloading if need be. If it does not fit, search from there in the same pieces."""
        most = budget.limit
        own = min(most, (hint.room or most) + budget.fixed - budget.idle.size * hint.offload_idle)
        for limit in sorted({own, *(int(share * most) for share in _SHARES)}, reverse=True):
            if (plan := self._within(hint, budget, limit if budget.host else None)).fits:
                return plan
            if plan.peak > limit:
                break
        return plan if budget.card is None else self._searched(hint, budget)

    @property
    def _may_choose_tiles(self) -> bool:
        return self.options.tile == "auto" and self.options.may_cut

    def _given_grid(self) -> Grid:
        if isinstance(self.options.tile, int):
            return grid_for(self.options.tile, self.tiling)
        return stored_grid(self.flow) if self._may_choose_tiles else ()

    def _over_grids(self, budget: Budget, best: Plan) -> Plan:
        """Try ever more tiles, if the best plan so far does not fit or is held back by the size of one sample."""
        room, sample = budget.room, self.flow.largest_sample
        if best.fits or budget.card is None:
            is_worth_it = not best.strategy.grid and sample > _WORTH_TILING * room
        else:
            is_worth_it = room > 0
        if not (is_worth_it and self._may_choose_tiles) or sample < 2 * SMALLEST_TILE:
            return best

        def schedule_on(grid: Grid) -> SegmentSchedule:
            return self._schedule(self._chunk_within(self._start.chunk), grid, False, self._start.rule)

        # A plan needs room beside the turn that is running, for the values that wait and for their copies.
        floor = max(room / 2, _WORTH_TILING * budget.fixed if budget.card is None else 0)
        grids = grids_within(floor, self.tiling, self._start.grid, schedule_on, self.options.rates)
        for grid in islice(grids, 1 if budget.card is None else _GRIDS):
            plan = self._searched(replace(self._start, grid=grid), budget)
            if not _is_clearly_better(plan, best):
                break
            best = plan
        return best

    def _chunk_within(self, chunk: int | None) -> int | None:
        return chunk if chunk and chunk < self.flow.samples else None

    def _stored_chunk(self) -> int | None:
        """Return the size of the chunks that an earlier run has left, since they are best read in the same."""
        stored = (getattr(entry, "stored", None) for entry in self.flow.graph.entries)
        kept = (chunks for each in stored if each and each.is_owned and (chunks := each.form.chunks))
        sizes = (
            each.largest[0].count for each in kept if not each.directions and each.whole[0].length == self.flow.samples
        )
        return next(sizes, None) if self.options.may_cut else None

    def _chunk_sizes(self, budget: Budget) -> Iterator[int | None]:
        """Yield the sizes to try: from the whole batch down by halves, without those that cannot fit."""
        samples, options = self.flow.samples, self.options
        if options.chunk or not options.may_cut or samples == 1 or self._start.grid:
            yield self._start.chunk
            return
        stored = self._start.chunk
        first = stored or (samples if budget.card is not None else -(-samples // _FEWEST_CHUNKS_FOR_THE_LEAST))
        least = min(first, -(-samples // _MOST_CHUNKS))
        sizes = sorted({max(least, -(-first // 2**times)) for times in range(first.bit_length() + 1)}, reverse=True)
        if budget.card is None:
            yield from sizes[:1] if stored else sizes
            return
        # Any operation on the largest value has at least that and a result on the card.
        per_sample = 2 * self.flow.largest[samples] / samples
        for size in [size for size in sizes if size * per_sample <= budget.room] or sizes[-1:]:
            yield None if size == samples else size

    def _over_chunk_sizes(self, budget: Budget, down_to: int | None = None) -> Plan:
        """Try ever smaller chunks, until they fit and smaller ones are not clearly quicker."""
        best = None
        for chunk in self._chunk_sizes(budget):
            if best and chunk and down_to and chunk < down_to:
                break
            plan = self._searched(replace(self._start, chunk=chunk), budget)
            if best and not _is_clearly_better(plan, best):
                break
            # All further halvings together gain about as much as this one.
            if best and budget.card and 0 <= 2 * (best.peak - plan.peak) < plan.peak - budget.card:
                return plan
            best = plan
            if budget.card is None and best.peak <= _WORTH_HALVING * max(budget.fixed, budget.floor):
                break
            keeping_all = self.placed(replace(self._start, chunk=chunk), budget)
            if best.fits and best.seconds <= _CLEARLY * keeping_all.seconds:
                break
        assert best is not None
        return best

    def _searched(self, start: Strategy, budget: Budget) -> Plan:
        """Keep the tensors within their limit, and lower that until workspace and waste fit too."""
        limit = too_much = budget.limit
        found = [plan := self._descended(start, budget, limit, _ROUNDS)]
        for attempt in range(1, _ATTEMPTS):
            if plan.peak > limit or not plan.excess()[1]:
                break
            # Waste does not shrink smoothly with the tensors, so the steps grow.
            too_much = plan.peak
            limit = plan.peak - max(plan.excess()[1], int(_LEAST_STEP * attempt * limit))
            found.append(plan := self._descended(plan.strategy, budget, limit, rounds=1))
        if plan.predicted.moved and too_much - limit > 3 * _LEAST_STEP * limit:  # the last step was long
            found += [self._within(plan.strategy, budget, limit + (too_much - limit) * each // 4) for each in (1, 2, 3)]
            if (best := _best_of(found)) in found[-3:] and best.fits:  # its rule was chosen for less room
                found.append(self._descended(best.strategy, budget, best.peak, rounds=1))
        return _best_of(found)

    def _descended(self, start: Strategy, budget: Budget, limit: int, rounds: int) -> Plan:
        """Change one field at a time, and keep whatever comes nearer to fitting or, once it fits, is quicker."""
        choices = self._choices
        may_offload = self.options.offload == "all" or budget.host > 0
        found: dict[Strategy, Plan] = {}

        def cost(strategy: Strategy) -> tuple[float, float, float]:
            if strategy not in found:
                found[strategy] = self._within(strategy, budget, limit if may_offload else None)
            plan = found[strategy]
            return max(0, plan.host - budget.host), max(0, plan.peak - limit), plan.seconds

        best = replace(start, room=None)
        for _ in range(rounds):
            before = best
            for name, values in choices.items():
                is_short = cost(best)[:2] > (0, 0)
                starts = [best] if _matters(name, found[best], is_short) else []
                # Convolutions may pay only where little else is recomputed, and a value that is needed again soon is
                # recomputed only if two fields change at once.
                if starts and (name == "flops" or (name == "hold_near" and is_short)):
                    starts.append(
                        _with(best, "max_read_ratio", min(filter(None, choices["max_read_ratio"]), default=0))
                    )
                best = min([best, *(_with(each, name, value) for each in starts for value in values)], key=cost)
            if best == before:
                break
        if cost(best)[0] and self.options.offload == "auto" and may_offload:  # what comes nearest then offloads nothing
            return replace(self._descended(start, budget._replace(host=0), limit, rounds), budget=budget)
        return found[best]

    def _within(self, strategy: Strategy, budget: Budget, limit: int | None) -> Plan:
        """Offload what is beyond `limit`, or nothing if that is None, unless the user has said otherwise."""
        if self.options.offload == "all":
            strategy = replace(strategy, offload_idle=budget.idle.size > 0)
        room = None if limit is None else max(0, limit - budget.fixed + budget.idle.size * strategy.offload_idle)
        return self.placed(replace(strategy, room={"auto": room, "none": None, "all": 0}[self.options.offload]), budget)

    def placed(self, strategy: Strategy, budget: Budget) -> Plan:
        """Return the plan that follows from a strategy, whether or not it fits."""
        found = self._schedule(self._chunk_within(strategy.chunk), strategy.grid, strategy.fused, strategy.rule)
        return place(found, strategy, self.options.rates, budget)


def _is_clearly_better(plan: Plan, than: Plan) -> bool:
    """Return whether a plan in smaller pieces comes nearer to fitting, or comes as near and is clearly quicker.

    Beside a cramped plan, it need only be about as quick.
    """
    margin = _ABOUT if _is_cramped(than) and not _is_cramped(plan) else _CLEARLY
    return (plan.excess(), margin * plan.seconds) < (than.excess(), than.seconds)


def _is_cramped(plan: Plan) -> bool:
    """Return whether a plan offloads for a backward pass that is yet to come, and loses much room to waste.

    That pass then has less room for its copies than was predicted, and waits for them.
    """
    return plan.predicted.moved > plan.now.moved and plan.peak < _CRAMPED * plan.budget.limit


def _best_of(plans: list[Plan]) -> Plan:
    return min(plans, key=lambda plan: (*plan.excess(), plan.seconds))


def _matters(name: str, best: Plan, is_short: bool) -> bool:
    if name in ("flops", "hold_near", "depth"):
        return best.strategy.rule.max_read_ratio > 0 or (name == "hold_near" and is_short)
    return {
        "offload_idle": best.budget.idle.size > 0,
        "for_copies": best.predicted.host > 0,
        "longest_first": best.host > best.budget.host,
        "hoist": is_short and best.program.chunks is not None,
    }.get(name, True)


def _with(strategy: Strategy, name: str, value: Any) -> Strategy:
    if hasattr(strategy.rule, name):
        return replace(strategy, rule=replace(strategy.rule, **{name: value}))
    return replace(strategy, **{name: value})
