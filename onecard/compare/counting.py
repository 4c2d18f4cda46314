"""Counting a benchmark row on fake tensors, at the config's own size."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onecard.compare.plain import PlainRunner
from onecard.compare.rows import Row, saved_on_cpu
from onecard.engine.planning import plan_run, workload_of
from onecard.engine.setup import Setup
from onecard.engine.world import World
from onecard.memory.cards import card_for
from onecard.memory.dry_run import DryRun
from onecard.memory.fakes import CPU
from onecard.memory.layout import wants_channels_last
from onecard.memory.precision import Precision
from onecard.memory.rewriting import set_rewrites
from onecard.memory.savings import Savings
from onecard.memory.work import Work


@dataclass(frozen=True)
class Counted:
    peak: int  # of training
    host: int
    moved: int
    flops_ratio: float
    seconds: float  # as the planner estimates a step
    savings: Savings
    reserved: int | None = None  # as simulated for our rows, with validation


def count_row(setup: Setup, row: Row, precision: Precision, device: torch.device = CPU) -> Counted:
    model, card = setup.build_model(initialise=False), card_for(setup.config.memory.card, device)
    if row.card:
        plan = plan_run(setup.changed({"memory.card": row.card}).task, model, precision, CPU, World(), card)
        return Counted(
            plan.train_peak, plan.host, plan.moved, plan.flops_ratio, plan.seconds, plan.savings, plan.reserved
        )

    workload = workload_of(setup.task, model)
    channels_last = wants_channels_last(setup.config.memory.channels_last, model, precision, card.precision.is_half)
    dry_run = DryRun(workload, precision, channels_last)
    plain, _ = dry_run.plain()
    set_rewrites(dry_run.model, False)
    offload, trick = _Offload(), row.load_trick()
    runner = PlainRunner(
        setup.task, dry_run.model, precision, row.accumulate, offload if trick is saved_on_cpu else trick
    )
    sizes = workload.shares if workload.spans_replicas else [workload.largest_replica]
    count, groups = dry_run.count(runner, sizes), workload.batch_size / sum(sizes)
    work = (count.work + Work(copied=offload.moved)) * groups  # its copies are not overlapped with anything
    ratio = work.flops / plain.flops if plain.flops else 1.0
    seconds = card.rates.seconds(work + dry_run.optimizers.work)
    savings = Savings(rewrites=False, channels_last=channels_last)
    return Counted(count.peak, offload.host, round(groups * offload.moved), ratio, seconds, savings)


@dataclass
class _Offload:
    """Stands in for `save_on_cpu`, whose copies would not leave a card that is itself the CPU."""

    host: int = 0
    moved: int = 0

    def __call__(self, model: nn.Module) -> Any:
        return torch.autograd.graph.saved_tensors_hooks(self._leave, self._return)

    def _leave(self, tensor: Tensor) -> Any:
        self.host += tensor.nbytes
        self.moved += tensor.nbytes
        return tensor.shape, tensor.dtype

    def _return(self, offloaded: Any) -> Tensor:
        tensor = torch.empty(offloaded[0], dtype=offloaded[1])
        self.moved += tensor.nbytes
        return tensor
