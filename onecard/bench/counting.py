"""Counting a row's memory and work on fake tensors, at the config's own size."""

from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from onecard.bench.fakes import FakeMode, fake_copy
from onecard.bench.trick import Trick, TrickStep
from onecard.capture.specs import CPU
from onecard.data.seeds import Seeds
from onecard.device.cards import Card
from onecard.device.precision import Precision
from onecard.planner.allocator import reserved_for
from onecard.planner.counter import Counter
from onecard.planner.rates import COPY_DRAG
from onecard.planner.work import Work
from onecard.step.layout import lay_out, wants_channels_last
from onecard.step.patching import replaced_forwards
from onecard.trainer.batches import cutter_for, make_batch
from onecard.trainer.planning import plan_run
from onecard.trainer.savings import Savings
from onecard.trainer.setup import Setup
from onecard.trainer.task.types import Batch, Replica, map_tensors, tensors_in
from onecard.trainer.world import World

# PyTorch keeps a fake tensor's device index, so this can stand for the card while "cpu" stays the host.
CARD = torch.device("cpu", 0)
_COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


@dataclass(frozen=True)
class Counted:
    """The counted memory of one step, in bytes, and its work and estimated time."""

    peak: int  # of the tensors on the card, in training
    reserved: int  # with workspace and the allocator's waste
    host: int  # offloaded to RAM
    moved: int  # copied between the card and the host
    work: Work
    seconds: float
    savings: Savings  # for a peer, only its layout


def count_plan(setup: Setup, size: str, precision: Precision, card: Card) -> Counted:
    """Plan a run for a card of `size`, such as 4GB, and return the planner's own count of its step.

    The planner uses the same counter and costs as `count_trick`, so the two can be compared.
    """
    plan = plan_run(setup.changed({"memory.card": size}), precision, CPU, World(), card, is_elsewhere=True)
    return Counted(plan.train_peak, plan.train_reserved, plan.host, plan.moved, plan.work, plan.seconds, plan.savings)


def count_trick(setup: Setup, trick: Trick, precision: Precision, card: Card) -> Counted:
    """Count a whole step with `trick` on fake tensors. The optimisers' state is included."""
    real, task, example = setup.build_model(initialise=False), setup.task, setup.task.example()
    sizes = cutter_for(task).replica_sizes(setup.config.batch.size)
    one = make_batch(task, {0: task.collate([example])}, [1], Seeds(0), World())
    channels_last = wants_channels_last(setup.config.memory.channels_last, real, precision, card.precision.is_half)
    lay_out(real, channels_last)
    mode, counter = FakeMode(), _CardAndHost()
    with mode:
        example = map_tensors(lambda each: torch.empty(each.shape, dtype=each.dtype), example)
        replicas = [Replica(index, task.collate([example] * size), [0] * size) for index, size in enumerate(sizes)]
        counter.inputs.update(each.untyped_storage() for each in tensors_in([each.inputs for each in replicas]))
    model, batch = fake_copy(real, precision, mode, CARD), Batch(replicas, one.totals)
    for tensor in [*model.parameters(), *model.buffers()]:
        counter.adopt(tensor)
    dropouts = (each for each in model.modules() if type(each) is nn.Dropout)
    with mode, counter, replaced_forwards({each: partial(_fused_dropout, each) for each in dropouts}):
        step = TrickStep(task, model, precision, trick)
        if type(trick).optimizer is Trick.optimizer:
            _make_state(step)
        else:
            step(batch)
        counter.restart()
        step(batch)
    work = counter.work
    computing = card.rates.seconds(work._replace(copied=0))
    copying = work.copied / card.rates.link
    hidden = min(computing, trick.overlap * (1 - COPY_DRAG) * copying)
    reserved = reserved_for(counter.events).total
    savings = Savings(rewrites=False, channels_last=channels_last)
    seconds = card.rates.seconds(work) - hidden
    return Counted(counter.peak, reserved, counter.host.peak, counter.moved, work, seconds, savings)


def _fused_dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    """Apply dropout as CUDA does, which keeps one byte of mask for each value. The CPU keeps a float."""
    is_fused = layer.training and 0 < layer.p < 1 and not layer.inplace
    return torch.native_dropout(x, layer.p, True)[0] if is_fused else nn.Dropout.forward(layer, x)


def _make_state(step: TrickStep) -> None:
    """Make the optimisers' state. A whole first step would do that too, but takes much longer."""
    for update in step.updates:
        for parameter in (each for each in update.parameters if each.requires_grad):
            parameter.grad = torch.empty_like(parameter)
        update.optimizer.step()
        update.optimizer.zero_grad()


class _CardAndHost(Counter):
    """A counter for the card that also counts the host's memory and the copies between the two.

    Computing on the host is taken as free.
    """

    def __init__(self) -> None:
        super().__init__()
        self.host, self.moved = Counter(), 0
        self.inputs: WeakSet[torch.UntypedStorage] = WeakSet()  # which every row must send

    def restart(self) -> None:
        super().restart()
        self.host.restart()
        self.moved = 0

    def adopt(self, tensor: Tensor) -> None:
        if tensor.device == CARD:
            super().adopt(tensor)
        elif tensor.ndim:
            self.host.adopt(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if op is torch.ops.prim.device.default or op.is_view:
            return super().__torch_dispatch__(op, types, args, kwargs)
        given = tensors_in((args, kwargs))
        if op not in _COPIES and any(each.device == CARD for each in given):
            # Code that was written on a CPU may leave out a `device=`, and means the card.
            args, kwargs = map_tensors(_on_the_card, (args, kwargs))
        elif given and all(each.untyped_storage() in self.inputs for each in given) and op not in _COPIES:
            result = op(*args, **kwargs or {})  # replicas are being joined
            self.inputs.update(each.untyped_storage() for each in tensors_in(result))
            return result
        before, result = self.work, super().__torch_dispatch__(op, types, args, kwargs)
        sides = {each.device == CARD for each in [*given, *tensors_in(result)]}
        if True not in sides:
            self.work = before
        elif op in _COPIES and False in sides:
            size = 0 if given[-1].untyped_storage() in self.inputs else result.nbytes
            self.work = before + Work(traffic=size, launches=bool(size), copied=result.nbytes)
            self.moved += size
        return result


def _on_the_card(tensor: Tensor) -> Tensor:
    return tensor if tensor.device == CARD or not tensor.ndim else tensor.to(CARD)
