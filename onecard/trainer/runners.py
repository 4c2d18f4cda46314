"""Running a task's loss and its backward pass on a process's replicas, as the published run's GPUs did."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onecard.capture.graph import NotRecordedYet
from onecard.capture.modes import recording
from onecard.capture.recorder import Session
from onecard.capture.shared_norm import SharedNorm
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.planner.allocator import allocated
from onecard.runtime.inputs import deferred_copy
from onecard.step.blocks import labelled
from onecard.step.buffers import preserve_buffers
from onecard.step.driver import Driver
from onecard.trainer.dropout import KeyedDropout, seeded
from onecard.trainer.task.types import Inputs, Joined, Loss, Replica, Totals, map_tensors


@dataclass(frozen=True)
class GlobalNorm:
    """How BatchNorm comes to see all replicas of all processes, under `batch.norm=global`.

    Attributes:
        joined: Makes a loss for several replicas at once, if the task has one.
        filler: Inputs for a process that has no replica in a short batch, and must still come to every layer.
    """

    joined: Joined | None = None
    processes: int = 1
    filler: Inputs | None = None


def runs_ahead(span: GlobalNorm | None) -> bool:
    """Return whether the card may start before a group is recorded in full.

    Replicas that are recorded in turn do not run in that order, and a collective cannot be taken back.
    """
    return span is None or (span.joined is not None and span.processes == 1)


@dataclass
class Runner:
    """Takes an update's forward and backward passes. A *group* is the replicas that BatchNorm sees at once.

    Attributes:
        recompute: The names of the blocks that are to be recomputed.
        span: If it is given, all replicas are one group. Otherwise each is its own.
    """

    model: nn.Module
    precision: Precision
    driver: Driver
    recompute: Sequence[str] = ()
    span: GlobalNorm | None = None

    def __call__(
        self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor, update: int = 0
    ) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        driver, shares = self.driver, list[dict[str, Tensor]]()
        for group in [list(replicas)] if self.span else [[replica] for replica in replicas]:
            # The card has nothing to do while a step's first group is recorded, unless it runs ahead.
            session, hooks, _ = driver.start(update, fixed=self._gradient_bytes() if shares else 0)
            is_ahead = session and not shares and runs_ahead(self.span)
            ahead = driver.backend.running_ahead(session, update, driver.backend.budget) if is_ahead else nullcontext()
            with self.precision.rules(driver.device), ahead, hooks:
                try:
                    shares.append(driver.finish(session, self.passes(session, loss, group, totals, scale)))
                except NotRecordedYet as error:
                    raise UserError(
                        "Under batch.norm=global each replica must call the same BatchNorm layers, and .item() is not "
                        "supported on a value that follows from them. Give the task a joined_loss, or set "
                        "loss_adds_over_samples = True in its class if no sample's loss depends on another sample."
                    ) from error
        if not replicas:  # this process has only come to the BatchNorm layers
            self.model.zero_grad()
            return {}
        return _summed(shares)

    def _gradient_bytes(self) -> int:
        return sum(allocated(each.nbytes) for each in self.model.parameters() if each.grad is not None)

    def passes(
        self,
        session: Session | None,
        loss: Loss,
        group: list[Replica],
        totals: Totals,
        scale: Tensor,
        watcher: AbstractContextManager[Any] | None = None,
    ) -> dict[str, Tensor]:
        """Run a group's Python, forward and backward, and return its terms. With a session they are only recorded."""
        span = self.span or GlobalNorm()
        counts = bool(group)
        device = self.driver.device
        model = self.model
        group = group or [Replica(0, span.filler or {}, [0])]
        calls = [group] if span.joined else [[replica] for replica in group]
        if span.joined:
            loss = span.joined(loss, tuple(len(replica.seeds) for replica in group))
        norm = SharedNorm(len(calls), span.processes > 1, counts) if len(calls) * span.processes > 1 else None
        inputs, shares = [group[0].inputs], []
        if session:
            session.samples = sum(len(each.seeds) for each in calls[0])
            session.shared_norm = norm
            session.model, session.fixed = model, self._gradient_bytes()
            inputs = [_on_the_card(session, [replica.inputs for replica in each]) for each in calls]
        drops_buffers = not self.span and group[0].index > 0  # DataParallel and DDP keep the first GPU's alone
        with (
            seeded(group[0].seeds[0], device),
            preserve_buffers(model) if drops_buffers else nullcontext(),
            labelled(session, model, self.recompute),
            recording(session, norm.overrides if norm else None),
            watcher or nullcontext(),
        ):
            for index, replicas in enumerate(calls):
                seeds = [seed for replica in replicas for seed in replica.seeds]
                with ExitStack() as own:
                    if norm and index:
                        norm.layer = 0
                        own.enter_context(seeded(seeds[0], device))
                        own.enter_context(preserve_buffers(model))
                    if span.joined and span.processes > 1:
                        own.enter_context(_without_draws(device))
                    given = self.precision.send(inputs.pop(0), device)
                    with KeyedDropout(model, torch.tensor(seeds)).active(), self.precision.autocast(device):
                        shares.append(loss(model, given, totals))
                    del given
            terms = _summed(shares)
            del shares
            (terms["loss"] * scale).backward()
            terms = {name: term.detach() for name, term in terms.items()}
        if session and norm:
            session.shared_norm = None
            if norm.latest:
                terms["loss"].last_collective = session.holding(norm.latest)  # every process must come to every layer
        return terms


def _summed(shares: Sequence[dict[str, Tensor]]) -> dict[str, Any]:
    return {name: sum((each[name] for each in shares[1:]), shares[0][name]) for name in shares[0]}


def _on_the_card(session: Session, parts: list[Inputs]) -> Inputs:
    """Join replicas' inputs. A large tensor stays on the host until a chunk of it is needed."""
    joined: Inputs = {}
    for key, first in parts[0].items():
        if isinstance(first, Tensor):
            joined[key] = deferred_copy(session, [each[key] for each in parts])
        else:
            entries = first if len(parts) == 1 else [entry for each in parts for entry in each[key]]
            joined[key] = map_tensors(lambda x: deferred_copy(session, [x]), entries)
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
