"""Planning the scheduled step: for each update, the size of its chunks and a strategy for them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from onecard.config.schema import MemoryConfig
from onecard.memory.allocator import Event, allocated, has_expandable_segments, reserved_for
from onecard.memory.budgets import Budget
from onecard.memory.dry_run import DryRun
from onecard.memory.idle import pinned_bytes
from onecard.memory.options import Option, within_both_limits
from onecard.memory.rates import Rates
from onecard.memory.savings import Savings
from onecard.memory.scheduled.allocations import allocations
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.placement import Strategy
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.scheduled.runner import require_no_draws
from onecard.memory.scheduled.search import CHOICES, Idle, Search, least_card
from onecard.memory.scheduled.segments import RecomputeRule, cut
from onecard.memory.work import Work, total

# A smaller chunk must be estimated this much quicker. It launches more and smaller kernels, which is where the estimate
# is least sure, and trying it takes another trace.
_CLEARLY = 1.03
_MOST_PARTS_FOR_THE_LEAST = 16  # of a replica, when there is no budget to say which size is small enough


class Scheduler:
    def __init__(self, dry_run: DryRun, memory: MemoryConfig, blocks: Sequence[str] | None, rates: Rates) -> None:
        """`blocks` are those to recompute, if the user named any."""
        self.dry_run, self.workload, self.memory, self.rates = dry_run, dry_run.workload, memory, rates
        self.cut = cache(cut)
        self.refusal: str | None = None  # why smaller chunks were not tried
        self.offload = {"auto": None, "none": False, "all": True}[memory.offload]
        one_group = self.workload.spans_replicas or len(self.workload.shares) == 1
        borrows = one_group and not self.offload
        self.choices: dict[str, Sequence[Any]] = dict(CHOICES)
        if memory.recompute_ops == "none":
            self.choices["reads"] = (0,)
        elif isinstance(memory.recompute_ops, int):
            self.choices |= {"reads": CHOICES["reads"][1:], "flops": (memory.recompute_ops,), "depth": (1,)}
        elif blocks is not None:
            self.choices["flops"] = (0,)
        if self.offload is False:
            self.choices["offload_idle"] = (False,)
        rule = RecomputeRule(self.choices["reads"][0], self.choices["flops"][0], True, tuple(blocks or ()))
        self.start = Strategy(rule=rule, borrows=borrows, rates=rates)

    def option(self, budget: Budget) -> Option:
        """For all updates together. They run one after the other, so each has the card to itself."""
        parts = [self._for_update(update, budget) for update in range(len(self.dry_run.updates))]
        # The buffer is the largest that any needs, and PyTorch keeps what it pinned for the others.
        host = max(part.buffer for part in parts) + max(part.host - part.buffer for part in parts)
        if max(part.host for part in parts) <= budget.host < host:
            return self.option(replace(budget, host=budget.host // 2))
        return Option(
            Savings(self.memory.rewrites, schedules=tuple(part.savings.schedules[0] for part in parts)),
            peak=max(part.peak for part in parts),
            reserved=max(part.reserved for part in parts),
            work=total([part.work for part in parts]),
            seconds=sum(part.seconds for part in parts),
            host=host,
            moved=sum(part.moved for part in parts),
        )

    def _for_update(self, update: int, budget: Budget) -> Option:
        """In ever smaller chunks, until they fit and smaller ones are not clearly quicker."""
        best = None
        for chunk in self._chunk_sizes(update, budget):
            option = within_both_limits(partial(self._in_chunks, update, chunk, budget), budget)
            if best and (*best.excess(budget), best.seconds) <= (*option.excess(budget), _CLEARLY * option.seconds):
                break
            best = option
            keeping_all = total([op.work for op in self._captured(update, chunk).ops]) * (
                self.workload.batch_size / chunk
            )
            if best.fits(budget) and best.seconds <= _CLEARLY * self.rates.seconds(keeping_all):
                break
        assert best is not None
        return best

    def _in_chunks(self, update: int, chunk: int, budget: Budget, limit: int) -> Option:
        dry_run, replica = self.dry_run, self.workload.largest_replica
        group, together = self.workload.shares if self.workload.spans_replicas else [replica], max(1, chunk // replica)
        chunks = -(-sum(-(-size // chunk) for size in group) // together)
        groups = self.workload.batch_size / (chunk * chunks)  # each chunk is counted at the full size
        captured = self._captured(update, chunk)
        if self.workload.spans_replicas:
            require_no_draws(captured)
        # Random numbers are drawn for a whole replica, one tensor after the other, before any activation exists.
        draws = self._captured(update, replica).traced.draws.values() if captured.traced.draws else ()
        drawn = pinned_bytes(each.host_bytes for each in draws if each.host_bytes)
        drawing = dry_run.optimizers.peak + max((each.like.nbytes + each.like.numel() for each in draws), default=0)
        sync_points = _sync_bytes(captured, chunks) + sum(each.card_bytes for each in draws)
        fixed = dry_run.resting + dry_run.gradient_bytes[update] + sync_points
        used, unused = self._resting_sizes(captured)
        idle = Idle(sum(unused), pinned_bytes(unused), 2 * sum(unused) / self.rates.link / groups)
        room = max(limit, dry_run.optimizers.peak) - fixed
        search = Search(captured, chunks, room, budget.host - drawn, idle, self.cut, self.offload)
        outcome = search.best(
            replace(self.start, chunk=chunk if chunk < replica else None, replicas=together), self.choices
        )

        is_away, placement = outcome.strategy.offload_idle, outcome.placement
        resting = [*used, *([] if is_away else unused), sync_points]
        events: list[Event] = [(("resting", index), size) for index, size in enumerate(resting) if size]
        events += allocations(placement, outcome.strategy.borrows)
        return Option(
            Savings(schedules=(outcome.strategy,)),
            peak=max(fixed + outcome.card, drawing),
            reserved=reserved_for(events, budget.reserved, has_expandable_segments()),
            work=placement.work * groups + Work(copied=2 * idle.card * is_away),
            seconds=outcome.seconds * groups,
            host=outcome.host + drawn,
            moved=placement.moved * groups + 2 * idle.card * is_away,
            buffer=placement.host,
        )

    def _resting_sizes(self, captured: Capture) -> tuple[list[int], list[int]]:
        """The tensors that stay on the card, and those that `offload_idle` takes away."""
        model, states = self.dry_run.model, self.dry_run.state_sizes
        read = captured.shared | captured.gradients.keys()
        used = [self.workload.held, *(allocated(each.nbytes) for each in model.buffers())]
        unused: list[int] = []
        for name, parameter in model.named_parameters():
            (used if name in read else unused).append(allocated(parameter.nbytes))
        return (used, unused + states) if self.workload.owns_the_loop else (used + unused + states, [])

    def _captured(self, update: int, samples: int) -> Capture:
        return self.dry_run.captured(update, samples, self.memory.rewrites)

    def _chunk_sizes(self, update: int, budget: Budget) -> Iterator[int]:
        """From all that BatchNorm sees down by halves, as far as the loss allows; without those that have no chance."""
        workload, asked = self.workload, self.memory.chunk
        replica = workload.largest_replica
        if asked is not None:
            if asked < replica:
                self._require_allowed(update, asked)
            yield min(asked, replica)
            return
        joins = len(workload.shares) if workload.spans_replicas and workload.joined else 1
        sizes = [replica * each for each in _halvings(joins)] + _halvings(replica)[1:] * workload.may_split
        if budget.card is None:
            sizes = [-(-replica // _MOST_PARTS_FOR_THE_LEAST) if workload.may_split else replica]
        elif len(sizes) > 1:
            captured = self._captured(update, replica)
            room = budget.card - sum(self._resting_sizes(captured)[0]) - self.dry_run.gradient_bytes[update]
            per_sample = least_card(captured, self.cut) / replica
            sizes = [size for size in sizes if size * per_sample <= room] or sizes[-1:]
        for size in sizes:
            try:
                if size != replica and workload.may_split:
                    self._require_allowed(update, size)
            except Unschedulable as error:
                self.refusal = str(error)
                yield replica
                return
            yield size

    def _require_allowed(self, update: int, chunk: int) -> None:
        self.dry_run.require_separable(update, chunk, self.memory.rewrites)
        if not self.workload.may_split:
            raise Unschedulable("this task's loss on less than a whole replica", "Leave memory.chunk unset.")


def _halvings(count: int) -> list[int]:
    return sorted({-(-count // 2**times) for times in range(count.bit_length() + 1)}, reverse=True)


def _sync_bytes(captured: Capture, chunks: int) -> int:
    """Every sync point's two results; and all chunks' two parts of one, with the float64 copies that combine them."""
    sizes = [sync_point.channels * sync_point.dtype.itemsize for sync_point in captured.sync_points]
    largest = max(sizes, default=0)
    return 2 * sum(map(allocated, sizes)) + chunks * (2 * allocated(largest) + 12 * largest)
