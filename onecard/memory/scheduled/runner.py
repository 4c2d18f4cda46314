"""The scheduled step for a loss that is traced with the network: a group's forward and backward run in one go."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from onecard.memory.dropout import seeded
from onecard.memory.fakes import state_of
from onecard.memory.idle import offloaded
from onecard.memory.precision import Precision
from onecard.memory.scheduled.calls import CallRunner
from onecard.memory.scheduled.capture import SCALE, SEEDS, total_key
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.offloading import Offloader
from onecard.memory.scheduled.passes import Pass, Piece, Schedule
from onecard.memory.scheduled.placement import Strategy
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.memory.scheduled.sync_points import Peers, Synchroniser
from onecard.memory.scheduled.tracer import Tracer
from onecard.step_types import Forward, Joined, Loss, Replica, Totals, stand_in_loss


class ScheduledRunner:
    """With `peers`, BatchNorm spans all replicas of all those processes. Without, it spans one replica.

    The runners of a step's updates may share their `offloader`, since they never run at once. A chunk of several
    replicas needs `joined`.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        strategy: Strategy,
        peers: Peers | None = None,
        offloader: Offloader | None = None,
        joined: Joined | None = None,
    ) -> None:
        self.model = model
        self.precision = precision
        self.strategy = strategy
        self.peers = peers
        self.joined = joined
        self.device = next(model.parameters()).device
        self.offloader = offloader or Offloader(self.device, strategy.overlap)
        self.sync_points = Synchroniser(self.device, peers)
        self._tracers: dict[Loss, Tracer] = {}
        self._schedules: dict[Hashable, Schedule] = {}

    def __call__(self, loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor) -> dict[str, Tensor]:
        """Add the gradient of `scale` times the replicas' loss to `.grad`, and return their summed terms."""
        tracer = self._tracers.setdefault(loss, Tracer(self.model, loss, list(totals), self.precision, self.joined))
        if isinstance(loss, Forward):  # with a stand-in loss, for the check on the card
            (replica,), shared = replicas, self.precision.send(dict(loss.shared), self.device)
            with seeded(replica.seeds[0], self.device), torch.set_grad_enabled(loss.backward):
                (outputs,) = CallRunner(tracer, self.strategy)(
                    [replica.inputs], {total_key(key): each for key, each in shared.items()}
                )
                if (value := stand_in_loss(outputs.values())).requires_grad:
                    (value * scale).backward()
            return {"loss": value.detach()}
        values = state_of(self.model) | {total_key(name): total for name, total in totals.items()} | {SCALE: scale}
        groups = [replicas] if self.peers else [[replica] for replica in replicas]
        traced = [list(self._chunks(tracer, group)) for group in groups]
        read = set().union(*(each.shared | each.gradients.keys() for chunks in traced for each, _ in chunks))
        idle = [each for name, each in self.model.named_parameters() if name not in read and self.strategy.offload_idle]
        sums: dict[str, Tensor] = {}
        with offloaded(idle, self.device):
            for group, chunks in zip(groups, traced, strict=True):
                # DataParallel and DDP both keep the first GPU's buffers alone.
                terms = self._run(chunks, values, moves_buffers=bool(self.peers) or group[0].index == 0)
                sums = {name: sums.get(name, 0) + term for name, term in terms.items()}
        return sums

    def _run(
        self, chunks: list[tuple[Capture, list[Piece]]], values: dict[str, Tensor], moves_buffers: bool
    ) -> dict[str, Tensor]:
        captures = tuple(captured for captured, _ in chunks)
        if captures and captures not in self._schedules:
            self._schedules[captures] = Schedule.of(captures, self.strategy, self.device)
        own = (captures[0].sync_points, captures[0].changed) if captures else None
        everyone = self.peers.gather(own) if self.peers else [own]
        assert everyone[0] is not None  # the first process always has a replica
        sync_points, changed = everyone[0]
        send = partial(self.precision.send, device=self.device)
        run = Pass(self._schedules.get(captures), [pieces for _, pieces in chunks], values, self.offloader, send)
        run.run(sync_points, self.sync_points)
        if captures and moves_buffers:
            run.apply_effects(values)
        if self.peers and None in everyone:  # a process without a chunk has no program for that
            for key, new in zip(changed, self.peers.gather([values[key].cpu() for key in changed])[0], strict=True):
                values[key].copy_(new)
        return run.terms

    def _chunks(self, tracer: Tracer, group: Sequence[Replica]) -> Iterator[tuple[Capture, list[Piece]]]:
        for first in range(0, len(group), self.strategy.replicas):
            together = group[first : first + self.strategy.replicas]
            inputs, sizes = together[0].inputs, [len(each.seeds) for each in together]
            tensors = [
                {("input", key): value for key, value in (each.inputs | {SEEDS: torch.tensor(each.seeds)}).items()}
                for each in together
            ]
            size = sizes[0] if len(sizes) > 1 else min(sizes[0], self.strategy.chunk or sizes[0])
            is_cut = size < sizes[0]
            whole = tracer.capture(inputs, *sizes, alone=not (self.peers or is_cut))
            if self.peers:
                require_no_draws(whole)
            with seeded(together[0].seeds[0], self.device):
                tensors[0] |= {("input", key): draw(self.device) for key, draw in whole.traced.draws.items()}
            if not is_cut:
                yield whole, [Piece(each, count, 0, count, {}) for each, count in zip(tensors, sizes, strict=True)]
                continue
            layouts = tracer.layouts(inputs, sizes[0], size)
            for start in range(0, sizes[0], size):
                count = min(size, sizes[0] - start)
                yield tracer.capture(inputs, count), [Piece(tensors[0], sizes[0], start, count, layouts)]


def require_no_draws(captured: Capture) -> None:
    if captured.traced.draws:
        op = next(iter(captured.traced.draws.values())).op
        what = f"{op} under batch.norm=global, where its numbers would depend on the plan"
        raise Unschedulable(what, "Use an nn.Dropout module, or draw the numbers into the batch.")
