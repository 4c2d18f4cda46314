"""Inference without autograd, and scoring a split with each sample counted once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onecard.data.images import Array
from onecard.engine.device import choose_precision
from onecard.engine.loading import load_groups
from onecard.engine.progress import counted
from onecard.engine.setup import Setup
from onecard.engine.step import Step
from onecard.engine.world import World
from onecard.memory.cards import tensor_budget
from onecard.memory.inference import BandPlanner, weight_bytes
from onecard.memory.plan import Plan
from onecard.memory.precision import Precision
from onecard.messages import UserError, notice
from onecard.models.bands import set_bands
from onecard.models.numerics import at_least_fp32
from onecard.seeds import Seeds
from onecard.step_types import Inputs, map_tensors
from onecard.tasks.base import Samples, Task

EVALUATION_SEEDS = Seeds(0).at("evaluation")  # the same in every run, so that scores compare


@dataclass(frozen=True)
class Evaluator:
    task: Task[Any]
    model: nn.Module
    precision: Precision
    world: World
    bands: BandPlanner

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @torch.no_grad()
    def infer(self, inputs: Inputs) -> Any:
        bands = self.bands.bands_for(inputs)
        if bands > 1 and not self.bands.is_exact:
            notice(
                "An image is too large for memory.card, so it is cut into bands. This network sees each whole image, "
                "so that changes the result a little; a larger card or data.resize avoids it."
            )
        set_bands(self.model, bands)
        with self.precision.autocast(self.device):
            outputs = self.task.infer(self.model.eval(), self.precision.send(inputs, self.device))
        return map_tensors(lambda x: at_least_fp32(x.cpu()) if x.is_floating_point() else x.cpu(), outputs)

    @torch.no_grad()
    def score(
        self, samples: Samples, indices: Sequence[int] | None = None
    ) -> tuple[dict[str, float], dict[str, Array]]:
        """Return the metrics and, in the main process, pictures of the first batch."""
        indices = range(len(samples)) if indices is None else indices
        if not indices:
            raise UserError("The split to be scored is empty. Check data.root, data.split and data.val_fraction.")
        self.world.copy_from_main_(self.model.buffers())  # only replica 0 has moved its running statistics
        size = self.task.eval_batch_size()
        # Batches are dealt out as they are. Padding the last round would count samples twice.
        starts = range(0, len(indices), size)[self.world.rank :: self.world.size]
        jobs = [(indices[start : start + size], EVALUATION_SEEDS) for start in starts]
        workers = self.task.config.data.workers if len(jobs) > 2 else 0
        groups = load_groups(samples, self.task.collate, jobs, workers, pin=self.device.type == "cuda")

        records: dict[int, list[Any]] = {}
        pictures: dict[str, Array] = {}

        def score_own() -> None:
            for start, inputs in zip(starts, counted(groups, len(jobs), "Scoring"), strict=True):
                outputs = self.task.outputs(self.infer, inputs)
                records[start] = self.task.score(inputs, outputs)
                if start == 0:
                    pictures.update(self.task.pictures(inputs, outputs))

        self.world.together(score_own)
        merged = {start: batch for part in self.world.gather_on_main(records) for start, batch in part.items()}
        ordered = [record for start in sorted(merged) for record in merged[start]]
        return self.world.from_main(lambda: self.task.summarise(self.model.eval(), ordered)), pictures


def validator_for(step: Step, plan: Plan) -> Evaluator:
    """For a run, whose training state stays on the card."""
    room = None if plan.budget.card is None else plan.budget.card - plan.resting
    bands = BandPlanner(step.model, step.task.infer, step.precision, room)
    return Evaluator(step.task, step.model, step.precision, step.world, bands)


def evaluator_for(setup: Setup, device: torch.device, world: World) -> Evaluator:
    """For the commands that use trained weights."""
    if setup.weights is None:
        raise UserError(f"{setup.purpose} needs weights=FILE: a run's folder, a checkpoint, or the authors' file.")
    precision = choose_precision(setup.config.memory.precision, device, world)
    model, budget = setup.build_model().eval(), tensor_budget(setup.config.memory.card, device)
    room = 0 if budget is None else budget - weight_bytes(model)
    # Scores must not depend on the card, so only `predict` may use bands that are not exact.
    bands = BandPlanner(model, setup.task.infer, precision, room, exact=setup.purpose != "predict" or budget is None)
    return Evaluator(setup.task, model.to(device), precision, world, bands)
