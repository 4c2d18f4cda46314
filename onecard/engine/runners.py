"""Running a task's loss and its backward pass on a process's replicas: eagerly, or recorded and then as planned."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from onecard.capture.graph import NotRecordedYet
from onecard.capture.modes import recording
from onecard.capture.placeholder import Placeholder, placeholders_in
from onecard.capture.precision import Precision
from onecard.capture.recorder import Session
from onecard.capture.shared_norm import SharedNorm
from onecard.engine.dropout import KeyedDropout, seeded
from onecard.engine.rewriting import set_rewrites
from onecard.engine.savings import Savings
from onecard.messages import UserError
from onecard.planner.allocator import allocated
from onecard.planner.budgets import Budget
from onecard.planner.placement import Strategy
from onecard.planner.search import Options
from onecard.runtime.backend import Backend
from onecard.runtime.blocks import labelled
from onecard.runtime.buffers import preserve_buffers
from onecard.runtime.executor import Executable
from onecard.runtime.gradients import make_gradients_real
from onecard.runtime.inputs import deferred_copy
from onecard.runtime.layout import lay_out
from onecard.step_types import Inputs, Joined, Loss, Replica, Runner, Totals

_UNLIMITED = Budget(2**62, 2**62)


@dataclass(frozen=True)
class Span:
    """Says that BatchNorm sees all replicas of all processes.

    Attributes:
        joined: Makes a loss for several replicas at once, if the task has one.
        filler: Inputs for a process that has no replica in a short batch, and must still come to every layer.
    """

    joined: Joined | None = None
    processes: int = 1
    filler: Inputs | None = None


def runs_ahead(span: Span | None) -> bool:
    """Linked replicas are not recorded in the order in which they run, and a collective cannot be taken back."""
    return span is None or (span.joined is not None and span.processes == 1)


@contextmanager
def _forward(model: nn.Module, precision: Precision, seeds: list[int], device: torch.device) -> Iterator[None]:
    with KeyedDropout(model, torch.tensor(seeds)).active(), precision.autocast(device):
        yield


def _summed(shares: Sequence[dict[str, Tensor]]) -> dict[str, Any]:
    return {name: sum((each[name] for each in shares[1:]), shares[0][name]) for name in shares[0]} if shares else {}


class EagerRunner:
    """Ordinary autograd, on one replica after another."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.model, self.precision = model, precision
        self.device = next(model.parameters()).device

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        shares = []
        for replica in replicas:
            with ExitStack() as stack:
                stack.enter_context(self.precision.rules(self.device))
                stack.enter_context(seeded(replica.seeds[0], self.device))
                if replica.index > 0:  # DataParallel and DDP both keep the first GPU's buffers alone
                    stack.enter_context(preserve_buffers(self.model))
                with _forward(self.model, self.precision, replica.seeds, self.device):
                    terms = loss(self.model, self.precision.send(replica.inputs, self.device), totals)
                (terms["loss"] * scale).backward()
            shares.append({name: term.detach() for name, term in terms.items()})
            del terms
        return _summed(shares)


class ScheduledRunner:
    """Records all that BatchNorm sees at once, forward and backward, and then has `backend` compute it.

    Args:
        resting: The bytes on the card beside the gradients: weights, buffers, and optimiser state that stays.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        backend: Backend,
        recompute: Sequence[str] = (),
        span: Span | None = None,
        resting: int = 0,
    ) -> None:
        self.model, self.precision, self.backend, self.device = model, precision, backend, backend.device
        self.recompute, self.span, self.resting = recompute, span, resting
        self._first: Executable | None = None  # that the last step's first group had

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        groups = [list(replicas)] if self.span else [[replica] for replica in replicas]
        shares = [self._run(loss, group, totals, scale, group is groups[0]) for group in groups]
        if self.span and not replicas:
            self.model.zero_grad()
            return {}
        return _summed(shares)

    def _run(
        self, loss: Loss, group: list[Replica], totals: Totals, scale: Tensor, is_first: bool
    ) -> dict[str, Tensor]:
        """The card has nothing to do while a step's first group is recorded, unless it runs ahead."""
        with self.precision.rules(self.device), self.backend.expecting(self._first if is_first else None):
            try:
                session, terms = self.record(loss, group, totals, scale)
                session.finish(placeholders_in(terms))
            except NotRecordedYet as error:
                raise UserError(
                    "Under batch.norm=global each replica must call the same BatchNorm layers, and can read no value "
                    "that depends on the replicas after it. To take them all at once, give the task a joined_loss, or "
                    "set loss_adds_over_samples = True in its class if no sample's loss depends on another sample."
                ) from error
        make_gradients_real(session)
        if is_first and runs_ahead(self.span):
            self._first = self.backend.latest if len(session.plans) == 1 else None
        return {name: session.read(term) if type(term) is Placeholder else term for name, term in terms.items()}

    def record(
        self,
        loss: Loss,
        group: list[Replica],
        totals: Totals,
        scale: Tensor,
        watcher: AbstractContextManager[Any] | None = None,
    ) -> tuple[Session, dict[str, Tensor]]:
        """Run a group's Python. Return its session, which has yet to be finished, and its terms."""
        span, counts = self.span or Span(), bool(group)
        group = group or [Replica(0, span.filler or {}, [0])]
        passes = [group] if span.joined else [[replica] for replica in group]
        if span.joined:
            loss = span.joined(loss, tuple(len(replica.seeds) for replica in group))
        gradients = sum(allocated(each.nbytes) for each in self.model.parameters() if each.grad is not None)
        session = Session(self.backend, sum(len(each.seeds) for each in passes[0]), self.resting + gradients)
        norm = SharedNorm(len(passes), span.processes > 1, counts) if len(passes) * span.processes > 1 else None
        session.shared_norm, shares = norm, []
        inputs = [_on_the_card(session, [replica.inputs for replica in each]) for each in passes]
        with ExitStack() as stack:
            stack.enter_context(seeded(group[0].seeds[0], self.device))
            if not self.span and group[0].index > 0:  # DataParallel and DDP both keep the first GPU's buffers alone
                stack.enter_context(preserve_buffers(self.model))
            stack.enter_context(labelled(session, self.model, self.recompute))
            stack.enter_context(recording(session, norm.overrides if norm else None))
            stack.enter_context(watcher or nullcontext())
            for index, replicas in enumerate(passes):
                seeds = [seed for replica in replicas for seed in replica.seeds]
                with ExitStack() as own:
                    if norm and index:
                        norm.layer = 0
                        own.enter_context(seeded(seeds[0], self.device))
                        own.enter_context(preserve_buffers(self.model))
                    if span.joined and span.processes > 1:
                        own.enter_context(_without_draws(self.device))
                    given = self.precision.send(inputs.pop(0), self.device)
                    with _forward(self.model, self.precision, seeds, self.device):
                        shares.append(loss(self.model, given, totals))
                    del given
            terms = _summed(shares)
            del shares
            (terms["loss"] * scale).backward()
            terms = {name: term.detach() for name, term in terms.items()}
        if norm and norm.latest:
            terms["loss"].last_collective = session.holding(norm.latest)  # every process must come to every layer
        session.shared_norm = None
        return session, terms


def _on_the_card(session: Session, parts: list[Inputs]) -> Inputs:
    """Join replicas' inputs. A large tensor stays on the host until a chunk of it is needed."""
    joined: Inputs = {}
    for key, first in parts[0].items():
        if isinstance(first, Tensor):
            joined[key] = deferred_copy(session, [each[key] for each in parts])
        else:
            entries = first if len(parts) == 1 else [entry for each in parts for entry in each[key]]
            joined[key] = torch.utils._pytree.tree_map_only(Tensor, lambda x: deferred_copy(session, [x]), entries)
    return joined


@contextmanager
def _without_draws(device: torch.device) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state().tolist()
    yield
    if generator.get_state().tolist() != before:
        raise UserError(
            "This loss draws from torch's generator under batch.norm=global, so its numbers would depend on the number "
            "of processes. Use an nn.Dropout module, draw the numbers into the batch, or run one process."
        )


def runners_for(
    model: nn.Module, precision: Precision, savings: Savings, updates: int, span: Span | None = None
) -> list[Runner]:
    """Make one for each update. Only the scheduled step can span replicas."""
    set_rewrites(model, savings.rewrites, savings.replays)
    if savings.channels_last:
        lay_out(model, channels_last=True)
    device, room = next(model.parameters()).device, savings.room
    runners: list[Runner] = []
    for strategy in map(savings.schedule_for, range(updates)):
        if strategy is None and not (span or savings.recompute):
            runners.append(EagerRunner(model, precision))
            continue
        strategy = strategy or Strategy()
        if room is None:
            backend, resting = Backend(device, Options(forced=strategy), _UNLIMITED), 0
        else:
            options = replace(
                room.options, overlap=strategy.overlap, cuda_norm=strategy.cuda_norm, fused=strategy.fused
            )
            backend = Backend(device, options, room.budget, room.card)
            backend.hint, resting = strategy, room.resting - room.state * strategy.offload_idle
        backend.compile_seconds = savings.compile_seconds
        runners.append(ScheduledRunner(model, precision, backend, savings.recompute, span, resting))
    return runners
