"""Runs under CUDA's real allocator: its cap, the block that is reserved, and what happens when memory is short."""

import json
from pathlib import Path

import pytest
import torch

from onecard.device.budgets import cap_allocator, card_budget
from onecard.device.cards import GIB
from onecard.device.reserving import allocator_retries, reserve
from onecard.planner.allocator import MIB, Reserved
from onecard.trainer import step
from onecard.trainer.device import open_device
from onecard.trainer.evaluation import evaluator_for
from onecard.trainer.setup import prepare
from onecard.trainer.world import World
from tests.helpers import assert_same_tensors, checkpoint, quick_only
from tests.standin import CONFIG
from tools import gpu_check, simulated

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]
CUDA = torch.device("cuda", 0)
TRAIN = ("train", "--config", CONFIG, "device=cuda", "memory.self_check=false", "memory.host=2GB")


def cap():
    return torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]


def leave_free(stand_in, size):
    """As if another program had taken the rest."""
    stand_in.total -= torch.cuda.mem_get_info()[0] - size


def test_opening_a_card_caps_it_below_what_is_free_and_auto_plans_within_that(stand_in, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    leave_free(stand_in, 7 * GIB)
    budget = card_budget("auto", open_device("auto", World(), cudnn_benchmark=True))
    assert (cap(), budget.reserved, budget.card / 0.9) == pytest.approx([6.75 * GIB] * 3, rel=0.03)
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize(("card", "gib"), [("4GB", 3.1), ("gtx1650", 3.1), ("24GB", 6.75), ("min", 6.75)])
def test_a_named_size_lowers_the_cap_and_never_raises_it(stand_in, card, gib):
    leave_free(stand_in, 7 * GIB - torch.cuda.memory_reserved())
    cap_allocator(CUDA, card_budget(card, CUDA).reserved)
    assert cap() == pytest.approx(gib * GIB)


def test_the_python_interface_keeps_a_lower_cap_of_the_caller_s():
    torch.cuda.set_per_process_memory_fraction(0.25)
    cap_allocator(CUDA, choose=min)
    assert cap() == 3 * GIB


@pytest.mark.parametrize("reserves", [True, False])
def test_requests_of_changing_sizes_retry_unless_a_block_is_reserved(reserves):
    held = torch.cuda.memory_reserved()
    cap_allocator(CUDA, held + 1000 * MIB)
    assert len([torch.empty(100 * MIB, dtype=torch.uint8, device=CUDA) for _ in range(9)]) == 9  # which stay cached
    if reserves:
        reserve(CUDA, Reserved(held + 950 * MIB, 8 * MIB))
    before = allocator_retries(CUDA)
    for sizes in ([300, 300, 300], [900], [500, 400]):
        assert len([torch.empty(size * MIB, dtype=torch.uint8, device=CUDA) for size in sizes]) == len(sizes)
    assert (allocator_retries(CUDA) == before) == reserves


def test_a_small_plan_leaves_a_large_card_to_others_and_its_block_is_no_peak():
    torch.cuda.reset_peak_memory_stats()
    torch.empty(100 * MIB, dtype=torch.uint8, device=CUDA)
    peak = torch.cuda.max_memory_allocated()
    reserve(CUDA, Reserved(2 * GIB, 8 * MIB))
    assert torch.cuda.max_memory_allocated() == peak
    assert 2 * GIB < torch.cuda.memory_reserved() <= 2.5 * GIB


def test_a_run_whose_memory_is_taken_goes_on_under_a_tighter_plan(cli, monkeypatch):
    words = (*TRAIN, "model.width=16", "data.crop=[96,96]", "batch.replicas=1", "train.max_steps=2")
    words += ("train.validate=false",)
    torch.cuda.reset_peak_memory_stats()
    cli(*words, "out=straight")
    peak, apply, taken = torch.cuda.max_memory_allocated(), step.Step._apply, []

    def apply_and_lose_memory(*arguments):
        cap_allocator(CUDA, reserved := torch.cuda.memory_reserved())
        taken[:] = taken or [torch.empty(reserved - int(0.85 * peak), dtype=torch.uint8, device=CUDA)]
        return apply(*arguments)

    monkeypatch.setattr(step.Step, "_apply", apply_and_lose_memory)
    assert "taken again within" in cli(*words, "out=broken").err
    assert_same_tensors(checkpoint("broken")["model"], checkpoint("straight")["model"])


def test_an_allocator_that_keeps_retrying_gets_a_tighter_plan(cli, monkeypatch):
    words = (*TRAIN, "model.width=16", "data.crop=[16,16]", "train.max_steps=4", "train.validate=false")
    assert "emptying its cache" not in cli(*words, "out=straight").err
    steps, apply = [], step.Step._apply
    monkeypatch.setattr(step.Step, "_apply", lambda *arguments: steps.append(1) or apply(*arguments))
    monkeypatch.setattr(step, "allocator_retries", lambda device: len(steps))
    assert cli(*words, "out=unsettled").err.count("keeps emptying its cache") == 1
    assert_same_tensors(checkpoint("unsettled")["model"], checkpoint("straight")["model"])


@pytest.mark.parametrize("expandable", quick_only([True, False], False))
@pytest.mark.parametrize("way", quick_only(["unfused", "fused"], "unfused"))
@pytest.mark.parametrize("preset", quick_only(gpu_check.SYSTEMS, "dim_1gpu"))
def test_a_published_step_holds_on_4_gb(preset, way, expandable):
    """`python -m tools.gpu_check --every-plan` takes all presets and sizes, and also judges the estimate."""
    check = gpu_check.Check(preset, "bf16", "4GB", "cuda", way, expandable=expandable)
    metrics = simulated.run_check(check, finds_races=expandable)
    assert "raced" not in (metrics["fault"] or "")
    assert (metrics.get("retries"), metrics.get("refusals"), metrics.get("expandable")) == (0, 0, expandable), metrics
    assert 2 * GIB < metrics["allocated_bytes"] < metrics["reserved_bytes"]
    assert metrics["reserved_bytes"] <= metrics["budget_bytes"]


@pytest.mark.parametrize("races", [0, 3])
def test_a_race_is_a_check_s_fault_although_its_gradients_are_right(stand_in, monkeypatch, races):
    monkeypatch.setattr(simulated.on_card, "run_check", lambda check: {"fault": None})
    stand_in.races = races
    fault = simulated.on_this_card(gpu_check.Check(str(CONFIG), "fp32", None, "cuda"), "parts")["fault"]
    stand_in.races = 0
    assert fault == ("3 accesses raced" if races else None)


@pytest.mark.full
def test_gpu_check_sets_the_stand_in_s_figures_beside_the_counts(monkeypatch):
    checks = [gpu_check.Check("dim_1gpu", "bf16", "4GB", "cuda", way) for way in ("fused", "unfused")]
    monkeypatch.setattr(simulated, "every_plan", lambda presets: checks)
    gpu_check.main(["--every-plan"])
    report = json.loads(Path("runs/gpu-check/report.json").read_text())
    scheduled, offloading = report["checks"]
    assert report["about"]["is_stand_in"]
    assert scheduled["allocated_bytes"] == pytest.approx(scheduled["counted_bytes"], rel=0.05)
    assert offloading["allocated_bytes"] <= offloading["counted_bytes"]  # which is a limit for the eager step
    figures = "reserved_bytes", "pinned_bytes", "step_seconds", "estimated_step_seconds"
    assert min(row[key] for row in report["checks"] for key in figures) > 0
    assert "Nothing here has run on a GPU" in Path("runs/gpu-check/report.md").read_text()


@pytest.mark.parametrize(("failures", "is_lifted"), [(1, False), (None, True)])
def test_inference_goes_beyond_a_named_size_only_as_its_last_resort(cli, failures, is_lifted):
    cli(*TRAIN, "out=run", "train.max_steps=1")
    evaluator = evaluator_for(prepare("run", ["memory.card=rtx3060-4GB"], "eval"), CUDA, World())
    infer, calls, named = evaluator.inference.infer, [], cap()

    def failing(*arguments):
        calls.append(cap())
        if len(calls) <= (failures or 99) and calls[-1] == named:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return infer(*arguments)

    evaluator.inference.infer = failing
    evaluator.infer(evaluator.task.eval_inputs())
    assert (cap() > named) == is_lifted
