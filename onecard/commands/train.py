"""`onecard train`: put a run together, say what it is, and hand it to the loop."""

from argparse import Namespace
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from onecard.compare.trial import small_trial
from onecard.engine.batches import TrainingBatches
from onecard.engine.checkpoint import Checkpoints, record_of_data, require_like_data, require_same_run
from onecard.engine.data_checks import check_some
from onecard.engine.device import choose_precision, device_name, open_device
from onecard.engine.environment import record_environment
from onecard.engine.evaluation import validator_for
from onecard.engine.gauges import Gauges
from onecard.engine.logbook import Logbook
from onecard.engine.planning import plan_run, require_room, workload_of
from onecard.engine.run_folder import BEST, LAST, claimed, write_config
from onecard.engine.setup import Setup, read_config, set_up
from onecard.engine.step import Step
from onecard.engine.trainer import Trainer
from onecard.engine.world import World
from onecard.planner.budgets import cap_allocator
from onecard.engine.plan import Plan
from onecard.engine.recovery import tighter_plans
from onecard.engine.report import describe
from onecard.engine.savings import Savings
from onecard.compare.self_check import checked, is_due
from onecard.messages import UserError, log, notice
from onecard.step_types import State


def run(args: Namespace) -> dict[str, Any]:
    layers, missing_data = read_config(args.config, args.overrides, "train")
    config, world = layers.config(), World.from_environment()
    if world.size > config.batch.replicas:
        raise UserError(
            f"There are {world.size} processes for batch.replicas={config.batch.replicas}, so some would have no "
            "work. Start fewer; raising batch.replicas would change the step."
        )
    device = open_device(config.device, world, config.memory.cudnn_benchmark)
    with world.connected(device), ExitStack() as stack:
        folder = world.from_main(lambda: stack.enter_context(claimed(config.out, layers.name, args.resume)))
        checkpoints = Checkpoints(folder)
        checkpoint = world.from_main(checkpoints.latest) if args.resume else None
        if args.resume and not checkpoint:
            log.info(f"{folder} has no checkpoint yet, so the run starts afresh.")
        setup = set_up(layers, "train", missing_data, checkpoint=checkpoint)
        setup.config.out = str(folder)
        _announce(setup, world)
        trainer, plan = _assemble(setup, checkpoints, checkpoint, device, world)
        del checkpoint
        if trainer.finished:
            log.info(f"{folder} is complete at step {trainer.done}. Raise train.epochs or train.max_steps to go on.")
        else:
            logbook = None
            if world.is_main:
                write_config(folder, setup.config, is_resumed=trainer.done > 0)
                record_environment(folder, trainer.done, device, world, plan)
                logbook = stack.enter_context(closing(Logbook(folder, trainer.done, trainer.owes_validation)))
            trainer.run(logbook)
            weights = folder / (BEST if config.train.validate else LAST)
            log.info(f"Done. The weights to use are {weights}; see the curves with `tensorboard --logdir {folder}`.")
    if config.data.is_sample:
        how = missing_data or "For real data, leave out data.name=sample and give data.root=FOLDER."
        log.info(f"That was the built-in sample, which shows fitting, not generalisation. {how}")
    return {"out": str(folder), "step": trainer.done}


def _announce(setup: Setup, world: World) -> None:
    if world.size > (parts := setup.task.replica_count()):
        notice(f"This batch is cut into {parts} part(s), so only that many of the {world.size} processes will work.")
    if setup.config.data.is_sample:
        reason = "No data was found, so this" if setup.missing_data else "This"
        notice(f"{reason} is a short, scaled-down run on the built-in sample. {setup.task.sample_note}")
    if departures := setup.layers.departures():
        notice(f"This run departs from the published setup: {', '.join(departures)}.")


def _assemble(
    setup: Setup, checkpoints: Checkpoints, checkpoint: State | None, device: torch.device, world: World
) -> tuple[Trainer, Plan]:
    """Everything that can be refused is checked here, before anything is written."""
    task, config, folder = setup.task, setup.config, checkpoints.folder
    if checkpoint:
        require_same_run(checkpoint, config, folder)
    batches = TrainingBatches(task, world, pin=device.type == "cuda")
    val_set = task.eval_set("val") if config.train.validate else None
    record = record_of_data(task, batches.samples, val_set)
    if checkpoint:
        require_like_data(checkpoint, record, folder)
    world.from_main(partial(check_some, task))
    model = setup.build_model(initialise=checkpoint is None)
    precision = choose_precision(config.memory.precision, device, world)
    plan = plan_run(task, model, precision, device, world)
    require_room(plan, config.memory.card, device, world)
    log.info(describe(plan))
    cap_allocator(device, plan.budget.reserved)
    savings = world.together(_trusted, plan, setup, device)

    model.to(device)
    world.copy_from_main_([*model.parameters(), *model.buffers()])
    step = Step(task, model, precision, savings, world)
    tighter = tighter_plans(lambda: workload_of(task, model, world.size), config.memory, plan)
    step.fallbacks = (_trusted(each, setup, device) for each in tighter)
    validator = validator_for(step, plan.budget, plan.resting)
    trainer = Trainer(step, batches, validator, val_set, checkpoints, Gauges(plan, device, world.size), record)
    if checkpoint:
        trainer.restore(checkpoint)
        started_from = checkpoint["config"]["weights"]
        if config.weights not in (None, started_from):
            notice(f"The run started from {started_from}, and goes on from its checkpoint: weights= is not loaded.")
        config.weights = started_from
        log.info(f"Resuming {folder} after step {trainer.done}.")
    elif config.optim.restore and setup.weights:
        step.restore_optimizers(setup.weights)
    log.info(
        f"Training on {device_name(device)} in {world.size} process(es): {len(batches.samples):,} samples, "
        f"batches of {config.batch.size} as {batches.cutter.replica_sizes(config.batch.size)}, "
        f"{trainer.total:,} steps, into {folder}"
    )
    return trainer, plan


def _trusted(plan: Plan, setup: Setup, device: torch.device) -> Savings:
    """The plan's savings, once they have passed their check on this card."""
    if not is_due(plan.savings, setup.config.memory, device):
        return plan.savings
    what = repr((setup.config.task, setup.config.model, setup.config.batch.norm))
    return checked(plan.savings, partial(small_trial, setup), what, plan.precision, device)
