"""Train a preset or a config file: `python train.py --config psmnet_1gpu.yaml`. `onecard train` runs this file too.

`run` sets a run up, `fit_in_memory` plans its step, and `train` is the loop.
"""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from onecard.bench.self_check import checked
from onecard.cli import main
from onecard.config.trust import remember_own_run
from onecard.data.seeds import Seeds, seeded_generators
from onecard.device.budgets import cap_allocator
from onecard.messages import UserError, log, notice, some
from onecard.trainer import signals
from onecard.trainer.batches import TrainingBatches
from onecard.trainer.checkpoint import Checkpoints, record_of_data, require_like_data, require_same_run
from onecard.trainer.data_checks import check_some
from onecard.trainer.device import choose_precision, device_name, old_objects_frozen, open_device
from onecard.trainer.environment import record_environment
from onecard.trainer.evaluation import Evaluator, validator_for
from onecard.trainer.gauges import Gauges
from onecard.trainer.health import judge_validation, watch_run
from onecard.trainer.logbook import Logbook
from onecard.trainer.plan import RunPlan
from onecard.trainer.planning import plan_run, require_room
from onecard.trainer.progress import Progress, metrics_in_words
from onecard.trainer.run_folder import BEST, LAST, claimed, kept_table, write_config, write_table
from onecard.trainer.run_state import RunState
from onecard.trainer.setup import Setup, read_config, set_up
from onecard.trainer.step import NotFinite, Step
from onecard.trainer.task.types import Batch, State
from onecard.trainer.validation import Validation
from onecard.trainer.verdict import report_run
from onecard.trainer.world import World

MOST_SKIPS_IN_A_ROW = 10


def run(args: Namespace) -> dict[str, Any]:
    """Set the run up, and train it. Nothing is written until the settings, the data and the plan have passed."""
    layers, missing_data = read_config(args.config, args.overrides, "train")
    config, world = layers.config(), World.from_environment()
    if world.size > config.batch.replicas:
        raise UserError(
            f"There are {world.size} processes for batch.replicas={config.batch.replicas}, so some would have no "
            "work. Start fewer; raising batch.replicas would change the step."
        )
    device = open_device(config.device, world, config.memory.cudnn_benchmark)
    with world.connected(device), ExitStack() as stack:
        # The run's folder, and its task. A checkpoint has a say in the settings.
        folder = world.from_main(lambda: stack.enter_context(claimed(config.out, layers.name, args.resume)))
        checkpoints = Checkpoints(folder)
        checkpoint = world.from_main(checkpoints.latest) if args.resume else None
        if args.resume and not checkpoint:
            log.info(f"{folder} has no checkpoint yet, so the run starts afresh.")
        # A file of that name in the folder of an earlier release's run is the user's.
        table = world.from_main(lambda: kept_table(folder)) if checkpoint and checkpoint.get("has_table") else None
        setup = set_up(layers, "train", missing_data, checkpoint=checkpoint, table=table)
        task, config = setup.task, setup.config
        config.out = str(folder)
        announce(setup, world)
        if checkpoint:
            require_same_run(checkpoint, config, folder)

        # The data
        world.from_main(partial(check_some, task))
        batches = TrainingBatches(task, world, pin=device.type == "cuda")
        val_set = task.eval_set("val") if config.train.validate else None
        data_record = record_of_data(task, batches.samples, val_set)
        if checkpoint:
            require_like_data(checkpoint, data_record, folder)

        # The network, its optimisers and its step
        model = setup.build_model(initialise=checkpoint is None)
        step, evaluator, plan = fit_in_memory(setup, model, device, world)
        validation = None if val_set is None else Validation(evaluator, val_set, step.average)
        state = RunState(step, batches.per_epoch, checkpoints, data_record)
        if checkpoint:
            resume(state, checkpoint)
        elif config.optim.restore and setup.weights:
            step.restore_optimizers(setup.weights)
        del checkpoint  # a copy of the whole training state
        log.info(
            f"Training on {device_name(device)} in {world.size} process(es): {len(batches.samples):,} samples, "
            f"batches of {config.batch.size} as {batches.cutter.replica_sizes(config.batch.size)}, "
            f"{state.total_steps:,} steps, into {folder}"
        )

        world.from_main(partial(remember_own_run, folder, config.task))
        start = state.steps_done
        if state.finished:
            state.usable_weights()
            log.info(f"{folder} is complete at step {start}. Raise train.epochs or train.max_steps to go on.")
        else:
            if world.is_main:
                write_config(folder, config, is_resumed=start > 0)
                if task.has_a_table():
                    write_table(folder, task.table)
                record_environment(folder, start, device, world, plan)
                state.logbook = stack.enter_context(closing(Logbook(folder, start, state.owes_validation)))
            with saved_when_stopped(state), old_objects_frozen():
                train(state, batches, validation, Gauges(plan, device, world.size))
            weights = state.usable_weights()
            if val_set is not None and world.is_main:
                report_run(task, val_set, weights)
            log.info(f"Done. The weights to use are {weights}; see the curves with `tensorboard --logdir {folder}`.")
    if setup.uses_built_in_sample:
        how = missing_data or "For real data, leave out data.name=sample and give data.root=FOLDER."
        log.info(f"That was the built-in sample, which shows fitting, not generalisation. {how}")
    return {"out": str(folder), "step": state.steps_done}


def fit_in_memory(
    setup: Setup, model: nn.Module, device: torch.device, world: World
) -> tuple[Step, Evaluator, RunPlan]:
    """Plan the step and the validation for `memory.card`, and move `model` to the device."""
    task, config = setup.task, setup.config

    precision = choose_precision(config.memory.precision, device, world)
    plan = plan_run(setup, precision, device, world)
    require_room(plan, config.memory.card, device, world)
    log.info(plan.describe())
    cap_allocator(device, plan.budget.reserved)
    savings = world.together(checked, plan.savings, setup, precision, device)

    model.to(device)
    world.copy_from_main_([*model.parameters(), *model.buffers()])
    step = Step(task, model, precision, savings, world)
    return step, validator_for(step, plan.budget), plan


def train(state: RunState, batches: TrainingBatches, validation: Validation | None, gauges: Gauges) -> None:
    """Take steps, save and validate until the run is finished."""
    config, world = state.config.train, state.world
    deadline = time.monotonic() + 3600 * (config.max_hours or math.inf)
    if validation:
        validation.try_out(state.steps_done, state.logbook)
        if state.owes_validation:  # the run was stopped between a step and its validation
            validate(state, validation)

    watch = watch_run(state)
    loader = batches.between(state.steps_done, state.total_steps)
    with closing(loader), closing(Progress(state.steps_done, state.total_steps, state.step.device)) as progress:
        while not state.finished:
            with signals.abandonable(), gauges.timing("data_seconds"):
                batch = next(loader)
            with gauges.timing("step_seconds"):
                metrics = take_step(state, batch, batches)
            done = state.steps_done

            if done < state.total_steps and config.max_hours and world.from_main(lambda: time.monotonic() > deadline):
                log.info(f"Stopping at step {done}, as train.max_hours asks. --resume goes on from there.")
                state.total_steps = done
            is_last = done == state.total_steps
            state.owes_validation = validation is not None and (done % state.val_every == 0 or is_last)

            metrics |= gauges.read(is_last)
            if state.logbook:
                state.logbook.write(done, "train", state.epoch, metrics)
            progress.show(done, state.epoch, metrics.get("loss", math.nan))
            watch.after_step(done, metrics, is_last)

            must_save = state.owes_validation or state.finished or done % config.save_every == 0
            if must_save or world.from_main(lambda: state.checkpoints.is_overdue(config.save_minutes)):
                state.save(LAST)  # before validating, which may take long or meet a broken file
            if validation and state.owes_validation:
                validate(state, validation)
    if state.schedule.gave_up:
        log.info(f"Stopping: no improvement in {state.config.optim.patience} validations.")


def take_step(state: RunState, batch: Batch, batches: TrainingBatches) -> dict[str, float]:
    """Update the weights from one batch, and return its metrics. A step that is not finite is skipped."""
    try:
        # Keyed on the step, so that a resumed run draws what the unbroken one does.
        with seeded_generators(Seeds(state.config.seed).at("python", state.steps_done, state.world.rank).value):
            metrics = state.step(batch, state.schedule.factor(state.steps_done))
        state.skips_in_a_row = 0
        state.had_a_gradient |= any(value > 0 for name, value in metrics.items() if name.endswith("gradient_norm"))
    except NotFinite as error:
        metrics = {"loss": math.nan}
        state.skips_in_a_row += 1
        names = some(batches.names(state.steps_done), 64)
        notice(f"Step {state.steps_done + 1} was skipped, because its {error} is not finite. Its samples: {names}")
        if state.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"{state.skips_in_a_row} steps in a row were not finite. Check those samples, lower optim.lr, "
                "or set memory.precision=fp32."
            ) from error
        state.skips += 1
    state.steps_done += 1
    return metrics


def validate(state: RunState, validation: Validation) -> None:
    """Score the validation split, keep the best weights, and go back to them if the schedule says so."""
    done, schedule, history = state.steps_done, state.schedule, state.schedule.history
    review = state.step.task.start_review(state.step.model, validation.samples)
    metrics, pictures = validation.score(review=review)
    log.info(f"Validation at step {done}: {metrics_in_words(metrics)}")
    if state.logbook:
        state.logbook.write(done, "val", state.epoch, metrics)
        state.logbook.show(done, pictures)
        judge_validation(review, metrics, done, state.total_steps)

    score = validation.lower_is_better(metrics, done) if state.skips < done else math.nan  # nothing is trained yet
    if done % state.val_every and schedule.follows_validation:
        # The extra validation at a stop must not steer a run that is continued later.
        is_best = history.best is None and math.isfinite(score)
        roll_back = False
    else:
        is_best, roll_back = history.improves(score), schedule.observe(score)
    state.owes_validation = False
    if is_best:
        state.save(BEST)
    if roll_back:
        log.info(f"Back to {BEST}, at {history.factor:.3g} times the first learning rate.")
        state.restore_weights(state.world.from_main(lambda: state.checkpoints.read(BEST)))
    state.save(LAST)


@contextmanager
def saved_when_stopped(state: RunState) -> Iterator[None]:
    """Save the last finished step after a signal or an error. A step is taken whole or not at all."""
    with signals.deferred():
        try:
            with signals.errors_as_interruption():
                yield
        except (signals.Interrupted, UserError, OSError):
            is_new = state.saved_step < state.steps_done
            if state.world.is_main and is_new and state.skips_in_a_row < MOST_SKIPS_IN_A_ROW:
                state.save_alone(LAST)  # the other processes may have left
                log.info(f"Saved step {state.steps_done}.")
            raise


def resume(state: RunState, checkpoint: State) -> None:
    """Continue from a checkpoint, with the `weights` setting that the run started with."""
    state.restore(checkpoint)
    started_from = checkpoint["config"]["weights"]
    if state.config.weights not in (None, started_from):
        notice(f"The run started from {started_from}, and goes on from its checkpoint: weights= is not loaded.")
    state.config.weights = started_from
    log.info(f"Resuming {state.checkpoints.folder} after step {state.steps_done}.")


def announce(setup: Setup, world: World) -> None:
    """Say how this run differs from what the user may expect."""
    if world.size > (parts := setup.task.replica_count()):
        notice(f"This batch is cut into {parts} part(s), so only that many of the {world.size} processes will work.")
    if setup.uses_built_in_sample:
        reason = "No data was found, so this" if setup.missing_data else "This"
        notice(f"{reason} is a short, scaled-down run on the built-in sample. {setup.task.sample_note}")
    if departures := setup.layers.departures():
        notice(f"This run departs from the published setup: {', '.join(departures)}.")


if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], run))
