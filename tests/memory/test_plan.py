import gc

import pytest
import torch

from onecard.engine.planning import workload_of
from onecard.engine.step import Step
from onecard.engine.world import World
from onecard.memory.cards import GIB, tensor_budget
from onecard.memory.counter import Counter
from onecard.memory.plan import make_plan
from onecard.memory.precision import Precision
from onecard.messages import UserError
from onecard.step_types import map_tensors
from tests.helpers import batch_of, task_for
from tests.standin import CONFIG, whole_batch

CPU = torch.device("cpu")
LARGER = ("model.width=32", "data.crop=[32,32]", "memory.precision=fp32")


def plan_for(budget, *overrides, precision="fp32"):
    task = task_for(CONFIG, *LARGER, *overrides)
    return make_plan(workload_of(task, task.build_model()), task.config.memory, Precision(precision), budget)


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
    assert tensor_budget(card, CPU) == pytest.approx(gib * GIB)


def test_a_card_that_is_no_size_is_refused():
    with pytest.raises(UserError, match=r"memory\.card=big"):
        tensor_budget("big", CPU)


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
    plan = plan_for(None, f"memory.recompute={recompute}", precision=precision)
    task = task_for(CONFIG, *LARGER)
    batch = batch_of(task, whole_batch(task, 10))
    gc.collect()
    with Counter() as counter:
        step = Step(task, task.build_model(), plan.precision, plan.savings, World())
        on_the_card = map_tensors(torch.clone, batch.replicas[0].inputs)  # on the CPU, sending copies nothing
        step(batch)
        step(batch)
    del on_the_card
    assert plan.train_peak == pytest.approx(counter.peak, rel=0.02)


def test_savings_are_taken_only_as_needed():
    roomy, least = plan_for(GIB), plan_for(None)
    assert (roomy.savings.recompute, roomy.flops_ratio) == ((), 1)
    assert least.train_peak < 0.8 * roomy.train_peak

    tight = plan_for(roomy.train_peak - 1)
    assert tight.fits
    assert least.train_peak <= tight.train_peak < roomy.train_peak
    assert 1 < tight.flops_ratio < least.flops_ratio


def test_blocks_named_by_hand_stand():
    assert plan_for(GIB, "memory.recompute=[trunk.*]").savings.recompute == ("trunk.0", "trunk.1")
    assert not plan_for(plan_for(GIB).train_peak - 1, "memory.recompute=none").fits
    with pytest.raises(UserError, match=r"matches no block.*trunk\.0"):
        plan_for(GIB, "memory.recompute=[trunc]")


def test_plan_reports_and_training_refuses_what_does_not_fit(cli):
    words = ("--config", CONFIG, "model.width=64", "data.crop=[512,512]", "memory.card=1GB")
    report = cli("plan", *words, "--json").json
    assert not report["fits"]
    assert report["train_peak_bytes"] > report["budget_bytes"]
    assert "Training needs" in cli("train", *words, status=2).err
