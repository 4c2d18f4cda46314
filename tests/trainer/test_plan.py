import gc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from onecard.device.budgets import card_budget
from onecard.device.cards import GIB, TYPICAL
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.planner.budget import Budget
from onecard.planner.counter import Counter
from onecard.runtime.state import device_state
from onecard.step.optimizers import state_of, weight_bytes
from onecard.trainer.planning import RunPlanner
from onecard.trainer.setup import prepare
from onecard.trainer.step import Step
from onecard.trainer.task.types import map_tensors
from onecard.trainer.workload import workload_of
from onecard.trainer.world import World
from tests.helpers import CardCounter, batch_of, task_for
from tests.standin import CONFIG, whole_batch

CPU = torch.device("cpu")
LARGER = ("model.width=32", "data.crop=[32,32]", "memory.precision=fp32")


def plan_for(budget, *overrides, precision="fp32"):
    setup = prepare(str(CONFIG), [*LARGER, *overrides], "plan")
    return RunPlanner(workload_of(setup), setup.config.memory, Precision(precision), Budget(budget, GIB)).plan()


@pytest.mark.parametrize(
    ("card", "gib"),
    [
        ("4GB", 2.8),
        ("6G", 4.6),
        ("8 gb", 6.4),
        ("8", 6.4),
        ("8192MiB", 6.4),
        ("11GB", 9),
        ("12GB", 10),
        ("7GB", 5.5),
        ("24GB", 20),
    ],
)
def test_budgets(card, gib):
    assert card_budget(card, CPU).card == pytest.approx(gib * GIB)


def test_a_card_that_is_no_size_is_refused():
    with pytest.raises(UserError, match=r"memory\.card=big"):
        card_budget("big", CPU)


def test_the_counter_follows_storages_and_arithmetic():
    with Counter() as counter:
        matrix = torch.ones(64, 64)
        view = matrix.t()
        product = matrix @ view
        del matrix, product
        assert (counter.live, counter.peak) == (64 * 64 * 4, 2 * 64 * 64 * 4)
    assert counter.work.flops == 2 * 64**3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_the_count_is_the_peak_of_real_tensors(recompute, precision):
    plan = plan_for(None, "data.crop=[64,64]", f"memory.recompute={recompute}", precision=precision)
    task = task_for(CONFIG, *LARGER, "data.crop=[64,64]")
    batch = batch_of(task, whole_batch(task, 10))
    gc.collect()
    with CardCounter() as counter:
        step = Step(task, task.build_model(), plan.precision, plan.savings, World())
        sent = {} if plan.savings.schedules else batch.replicas[0].inputs  # on the CPU, sending them copies nothing
        on_the_card = map_tensors(torch.clone, sent)
        step(batch)
        step(batch)
    del on_the_card
    assert plan.train_peak == pytest.approx(counter.peak, rel=0.02)


def test_savings_are_taken_only_as_needed():
    roomy, least = plan_for(GIB), plan_for(None)
    assert (roomy.savings.schedules, roomy.flops_ratio) == ((), 1)
    assert least.train_peak < 0.8 * roomy.train_peak

    tight = plan_for(roomy.train_peak - 1)
    assert tight.fits
    assert least.train_peak <= tight.train_peak < roomy.train_peak
    assert roomy.work.traffic < tight.work.traffic < least.work.traffic


def test_the_eager_step_gets_no_saving_even_if_it_does_not_fit():
    plan = plan_for(plan_for(GIB).train_peak - 1, "memory.step=eager")
    assert (plan.savings.schedules, plan.fits) == ((), False)


def test_blocks_named_by_hand_stand():
    assert plan_for(GIB, "memory.recompute=[trunk.*]").savings.recompute == ("trunk.0", "trunk.1")
    assert not plan_for(plan_for(GIB).train_peak - 1, "memory.recompute=none").fits
    with pytest.raises(UserError, match=r"matches no block.*trunk\.0"):
        plan_for(GIB, "memory.recompute=[trunc]")


def test_plan_reports_and_training_refuses_what_does_not_fit(cli):
    words = ("--config", CONFIG, "model.width=64", "data.crop=[512,512]", "memory.card=1GB", "memory.host=0")
    words += ("memory.tile=none",)
    report = cli("plan", *words, "--json").json
    assert not report["fits"]
    assert report["train_peak_bytes"] > report["budget_bytes"]
    assert "Training needs" in cli("train", *words, status=2).err


SCHEDULES = {
    "inside a replica": ["memory.step=scheduled"],
    "in chunks of one": ["memory.chunk=1"],
    "whole batch": ["batch.norm=global"],
}


def scheduled_plan(card, host, *overrides):
    setup = prepare(str(CONFIG), [*LARGER, "batch.size=12", *overrides], "plan")
    return setup.task, RunPlanner(workload_of(setup), setup.config.memory, Precision("fp32"), Budget(card, host)).plan()


@pytest.mark.parametrize("card", [GIB, None])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduled_count_is_the_peak_of_real_tensors(name, card):
    task, plan = scheduled_plan(card, GIB, "data.crop=[64,64]", *SCHEDULES[name])
    batch = batch_of(task, whole_batch(task, 12))
    step = Step(task, task.build_model(), plan.precision, plan.savings, World())
    step(batch)  # plans
    gc.collect()
    with CardCounter() as counter:
        step(batch)
    state = state_of(step.updates[0].optimizer)
    assert bool(state.in_ram) == plan.savings.schedules[0].offload_idle
    assert plan.train_peak == pytest.approx(plan.weights + state.on_card(CPU) + counter.peak, rel=0.05)
    on_host = device_state(CPU).offloader.pool.size + state.in_ram
    assert 0.999 * plan.host <= on_host <= 1.032 * plan.host  # a pool whose gaps are too small grows by a 32nd
    assert plan.work.flops == counter.work.flops


def test_a_run_fits_a_card_that_has_no_room_for_its_optimiser_s_state(monkeypatch):
    monkeypatch.setattr("onecard.step.optimizers._PIECE", 1)
    setup = prepare(str(CONFIG), ["batch.size=2", "batch.replicas=1", "data.crop=[8,8]"], "plan")
    workload = workload_of(setup)
    workload.model.spare = torch.nn.ParameterList(torch.zeros(2**14) for _ in range(64))
    card = int(2.5 * weight_bytes(workload.model))
    plans = [
        RunPlanner(workload, setup.config.memory, Precision("fp32"), Budget(card, host)).plan() for host in (GIB, 0)
    ]
    assert [(each.fits, each.host) for each in plans] == [(True, plans[0].state), (False, 0)]
    assert plans[0].weights < plans[0].validation.peak < plans[0].state


@pytest.mark.full
def test_with_offloading_the_least_peak_does_not_grow_with_the_batch():
    # The crop is large beside each chunk's moments, which do add up.
    words = ("batch.norm=global", "data.crop=[128,128]", "memory.tile=none")
    small, large = (scheduled_plan(None, GIB, *words, f"batch.size={n}", f"batch.replicas={n}")[1] for n in (8, 32))
    assert large.train_peak == pytest.approx(small.train_peak, rel=0.05)
    assert large.host > 3 * small.host


@pytest.mark.full
def test_a_short_host_means_more_recomputation_and_then_a_refusal():
    words = ("batch.norm=global", "batch.size=16", "batch.replicas=16", "model.width=128")
    card = scheduled_plan(GIB, GIB, *words)[1].train_peak // 3
    roomy = scheduled_plan(card, GIB, *words)[1]
    short = scheduled_plan(card, int(0.4 * roomy.host), *words)[1]
    assert short.fits
    assert short.host <= 0.4 * roomy.host
    assert short.work.traffic - short.moved > roomy.work.traffic - roomy.moved
    assert not scheduled_plan(card // 8, 0, *words)[1].fits


def test_a_plan_beyond_the_machine_s_ram_is_refused_at_the_start(cli, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**34, available=2**16))
    words = ("--config", CONFIG, *LARGER, "batch.norm=global", "memory.card=min", "memory.host=1GB", "out=run")
    assert "smaller memory.host" in cli("train", *words, status=2).err
    assert not Path("run").exists()


def test_the_eager_step_is_never_passed_off_as_whole_batch_norm(cli):
    assert (
        "need the scheduled step"
        in cli("plan", "--config", CONFIG, "batch.norm=global", "memory.step=eager", status=2).err
    )


def test_a_ragged_input_and_two_updates_are_scheduled_too():
    Path("ragged.yaml").write_text(f"base: {CONFIG.as_posix()}\ntask: tests.standin:Adversarial\n")
    setup = prepare("ragged.yaml", LARGER, "plan")
    eager, least = (
        RunPlanner(workload_of(setup), setup.config.memory, Precision("fp32"), Budget(card, GIB)).plan()
        for card in (GIB, None)
    )
    assert len(least.savings.schedules) == 2
    assert least.train_peak < 0.7 * eager.train_peak


def test_where_the_host_is_the_limit_more_chunks_take_as_much_longer_as_their_launches():
    rates = replace(TYPICAL.rates, recording=1.0)  # so slow that the card only waits

    def plan(chunk):
        setup = prepare(str(CONFIG), [*LARGER, "batch.size=12", f"memory.chunk={chunk}"], "plan")
        card = replace(TYPICAL, rates=rates)
        return RunPlanner(workload_of(setup), setup.config.memory, Precision("fp32"), Budget(GIB, GIB), card).plan()

    few, many = plan(2), plan(1)
    assert many.work.launches > 1.2 * few.work.launches
    assert many.seconds - few.seconds == pytest.approx((many.work.launches - few.work.launches) * rates.launch)
    assert few.seconds > 1.5 * few.work.launches * rates.launch  # and recording comes on top
