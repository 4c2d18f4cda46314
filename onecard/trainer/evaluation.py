"""Inference without autograd, and scoring a split with each sample counted once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from onecard.data.images import Array
from onecard.data.seeds import Seeds, seeded_generators
from onecard.device.budgets import cap_allocator, card_budget, host_budget
from onecard.device.cards import native_precision
from onecard.messages import UserError, notice
from onecard.models.numerics import at_least_fp32
from onecard.planner.budget import Budget
from onecard.step.layout import lay_out, wants_channels_last
from onecard.step.optimizers import weight_bytes
from onecard.trainer.device import choose_precision
from onecard.trainer.inference import Inference
from onecard.trainer.loading import load_groups
from onecard.trainer.progress import counted
from onecard.trainer.setup import Setup
from onecard.trainer.step import Step
from onecard.trainer.task import Review, Samples, Task
from onecard.trainer.task.types import Inputs, map_tensors
from onecard.trainer.world import SINGLE_PROCESS, World

EVALUATION_SEEDS = Seeds(0).at("evaluation")  # the same in every run, so that scores compare


@dataclass
class Evaluator:
    """Runs a task's network without autograd, and scores its splits."""

    task: Task[Any]
    model: nn.Module
    world: World
    inference: Inference
    layout_is_untried: bool = False  # channels last, which a network with a `view` may not take

    @torch.no_grad()
    def infer(self, inputs: Inputs) -> Any:
        """Return `Task.infer`'s result on the host. If memory runs out, the batch is taken again in smaller parts."""
        is_untried, self.layout_is_untried = self.layout_is_untried, False
        driver = self.inference.driver
        lift_cap = partial(cap_allocator, driver.device, choose=max)  # a result matters more than a named size
        try:
            outputs = driver.retried(partial(self.inference, inputs), lambda: None, lift_cap)
            return map_tensors(_on_the_host, outputs)
        except (RuntimeError, ValueError):  # any other fault recurs
            if not is_untried:
                raise
        lay_out(self.model, channels_last=False)
        return self.infer(inputs)

    @torch.no_grad()
    def score(
        self, samples: Samples, indices: Sequence[int] | None = None, review: Review[Any] | None = None
    ) -> tuple[dict[str, float], dict[str, Array]]:
        """Return the metrics and, in the main process, pictures. There, `review` gets its notes too."""
        if indices is None:
            limit = max(self.task.config.data.val_limit or len(samples), len(samples.trial()))
            indices = range(min(limit, len(samples)))
            if limit < len(samples):
                notice(f"Only the first {limit:,} of {len(samples):,} samples are scored, as data.val_limit asks.")
        if not indices:
            raise UserError("The split to be scored is empty. Check data.root, data.split and data.val_fraction.")
        self.world.copy_from_main_(self.model.buffers())  # only replica 0 has moved its running statistics
        size = self.task.eval_batch_size()
        # Batches are dealt out as they are. Padding the last round would count samples twice.
        starts = range(0, len(indices), size)[self.world.rank :: self.world.size]
        jobs = [(indices[start : start + size], EVALUATION_SEEDS) for start in starts]
        workers = self.task.config.data.workers if len(jobs) > 2 else 0
        groups = load_groups(samples, self.task.collate, jobs, workers, pin=self.inference.driver.device.type == "cuda")

        batches = []  # of each: the place of its first sample, its records and its notes
        pictures: dict[str, Array] = {}

        def score_own() -> None:
            for start, inputs in zip(starts, counted(groups, len(jobs), "Scoring"), strict=True):
                with seeded_generators(EVALUATION_SEEDS.at("batch", start).value):
                    outputs = self.task.outputs(self.infer, inputs)
                    records = self.task.score(inputs, outputs)
                batches.append((start, records, review.observe(inputs, outputs, records) if review else []))
                if start == 0:
                    pictures.update(self.task.pictures(inputs, outputs))

        self.world.together(score_own)
        gathered = sorted(chain(*self.world.gather_on_main(batches)))
        ordered = [record for _, records, _ in gathered for record in records]
        if review:
            review.notes = [note for _, _, notes in gathered for note in notes]

        def summarise() -> dict[str, float]:
            pictures.update(self.task.split_pictures(samples, ordered))
            return self.task.summarise(self.model.eval(), ordered)

        return self.world.from_main(summarise), pictures

    @torch.no_grad()
    def run_one(self, samples: Samples, index: int) -> tuple[Inputs, Any]:
        """Return the inputs and the outputs of one sample, as a batch of one."""
        (inputs,) = load_groups(samples, self.task.collate, [([index], EVALUATION_SEEDS)], workers=0, pin=False)
        with seeded_generators(EVALUATION_SEEDS.at("batch", index).value):
            return inputs, self.task.outputs(self.infer, inputs)


def _on_the_host(output: Tensor) -> Tensor:
    moved = output.cpu().contiguous()
    return at_least_fp32(moved) if moved.is_floating_point() else moved


def validator_for(step: Step, budget: Budget) -> Evaluator:
    """Return a run's evaluator. It leaves room for the optimisers' state, wherever that is."""
    inference = Inference(
        step.model, step.task.infer, step.precision, step.task.config.memory, budget, step.savings.rates
    )
    inference.driver.backend.optimizers = step.driver.backend.optimizers
    return Evaluator(step.task, step.model, step.world, inference)


def evaluator_for(setup: Setup, device: torch.device, world: World = SINGLE_PROCESS) -> Evaluator:
    """Return the evaluator of a command that uses trained weights."""
    if setup.weights is None:
        raise UserError(f"{setup.purpose} needs weights=FILE: a run's folder, a checkpoint, or the authors' file.")
    task, memory = setup.task, setup.config.memory
    precision = choose_precision(memory.precision, device, world)
    model, budget = setup.build_model().eval(), card_budget(memory.card, device)
    cap_allocator(device, budget.reserved)
    task.apply_rewrites(model, memory.rewrites)
    tensor_cores = device.type == "cpu" or native_precision(device).is_half
    if channels_last := wants_channels_last(memory.channels_last, model, precision, tensor_cores):
        lay_out(model, channels_last=True)
    budget = Budget(budget.card or 0, host_budget(memory.host), budget.reserved, weight_bytes(model))
    inference = Inference(model.to(device), task.infer, precision, memory, budget, reserves=True)
    return Evaluator(task, model, world, inference, channels_last and memory.channels_last == "auto")
