"""Cards by name, the time model, and what `plan` makes of them."""

import re
import statistics
from dataclasses import astuple

import pytest
import torch

from onecard.capture.specs import CPU
from onecard.device import host, measuring
from onecard.device.budgets import card_budget
from onecard.device.cards import CARDS, GIB, TYPICAL, card_for, named_card
from onecard.messages import UserError
from onecard.planner import rates
from onecard.planner.work import Work
from onecard.step.estimates import pipelined_seconds
from tests.helpers import logged
from tests.standin import CONFIG
from tests.strict import Strict
from tools import fit_time_model

LARGER = ("--config", CONFIG, "model.width=64", "data.crop=[256,256]", "memory.precision=auto")


@pytest.mark.parametrize(
    ("typed", "name", "gigabytes"),
    [
        ("rtx3060", "rtx3060", 12),
        ("RTX 3060 Ti", "rtx3060ti", 8),
        ("NVIDIA GeForce GTX 1080 Ti", "gtx1080ti", 11),
        ("rtx_2070-super", "rtx2070super", 8),
        ("Tesla T4", "t4", 15),
        ("rtx4060ti-16GB", "rtx4060ti", 16),
        ("GeForce GTX 1060 3GB", "gtx1060", 3),
    ],
)
def test_names_as_people_type_them(typed, name, gigabytes):
    assert (named_card(typed).name, named_card(typed).gigabytes) == (name, gigabytes)
    assert card_budget(typed, CPU) == card_budget(f"{gigabytes}GB", CPU)


@pytest.mark.parametrize(
    ("typed", "gigabytes", "tflops", "bandwidth"),
    [
        ("RTX 3060 8 GB", 8, 12.74, 240),
        ("rtx3060-12GB", 12, 12.74, 360),
        ("rtx3050-6GB", 6, 6.77, 168),
        ("rtx3080-12GB", 12, 30.64, 912),
        ("rtx2060-12GB", 12, 7.18, 336),
        ("GTX 1060 3GB", 3, 3.94, 192),
        ("Laptop RTX 3050, 4 GB", 4, 5.5, 192),
        ("rtx3060-6GB", 6, 10.94, 336),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", 8, 11.61, 256),
    ],
)
def test_another_size_or_a_laptop_s_card_has_its_own_rates(caplog, typed, gigabytes, tflops, bandwidth):
    card = named_card(typed)
    found = card.gigabytes, card.rates.fp32 / 1e12, card.rates.bandwidth / 1e9
    assert (found, caplog.text) == (pytest.approx((gigabytes, tflops, bandwidth), rel=0.01), "")


def test_an_unknown_size_says_whose_rates_it_takes(caplog):
    assert named_card("rtx2080ti-22GB").gigabytes == 22
    assert "the one with 11 GB" in caplog.text


@pytest.mark.parametrize(("typed", "hint"), [("3060", "rtx3060"), ("rtx4090 laptop", "laptop"), ("", "gtx1650")])
def test_an_unknown_card_is_refused_with_a_hint(typed, hint):
    with pytest.raises(UserError, match=rf"memory\.card={typed} .*{hint}"):
        card_budget(typed, CPU)


@pytest.mark.parametrize(("size", "gib"), [(4, 3.1), (6, 5.1), (8, 7.1), (11, 10), (12, 11.1), (24, 22.2)])
def test_the_allocator_s_limit(size, gib):
    assert card_budget(f"{size}GB", CPU).reserved == pytest.approx(gib * GIB)


@pytest.mark.parametrize(
    ("name", "fp32", "half"),
    [
        ("gtx1080ti", 11.3, 11.3),
        ("rtx2080ti", 13.4, 53.8),
        ("t4", 8.1, 24.4),
        ("rtx3090", 35.6, 71),
        ("rtx4090", 82.6, 165.2),
        ("rtx5090", 104.8, 209.5),
    ],
)
def test_the_table_gives_the_makers_tflops(name, fp32, half):
    """But for the T4, whose power limit sustains less."""
    assert astuple(CARDS[name].rates)[:2] == pytest.approx((1e12 * fp32, 1e12 * half), rel=0.01)


def test_a_bare_size_takes_an_rtx_3060_on_a_slower_link():
    assert card_for("4GB", CPU) == TYPICAL
    assert astuple(TYPICAL.rates)[:4] == (*astuple(CARDS["rtx3060"].rates)[:3], 12e9)


def test_rates_are_measured_from_the_work_that_was_timed(monkeypatch):
    monkeypatch.setattr(measuring, "_seconds", lambda call, device: call() is not None and 0.5)
    found = measuring.measured_rates.__wrapped__(CPU, torch.bfloat16, side=8)
    assert astuple(found)[:4] == pytest.approx((4 * 8**3, 4 * 8**3, 2048 / 0.9, 1024))


def test_small_kernels_wait_for_the_host():
    assert TYPICAL.rates.seconds(Work(traffic=1000, launches=1000)) == 1000 * TYPICAL.rates.launch


def test_the_host_is_measured_once_and_without_a_trace_in_the_caller(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setenv("ONECARD_CACHE", str(tmp_path))
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autograd.set_detect_anomaly(True), Strict() as seen:
        seconds = host.recording_seconds.__wrapped__()
    assert (seconds > 0, seen.calls, torch.equal(before, torch.get_rng_state())) == (True, [], True)
    monkeypatch.setattr(host, "_record_a_step", None)
    assert host.recording_seconds.__wrapped__() == seconds


def test_a_slow_host_shows_in_the_estimate(cli, monkeypatch):
    def estimate(recording):
        monkeypatch.setattr(host, "recording_seconds", lambda: recording)
        plan = cli("plan", "--config", CONFIG, "memory.card=rtx4070", "memory.chunk=2", "--json").json
        return plan["estimated_step_seconds"]

    assert estimate(2e-3) == pytest.approx(2 * estimate(1e-3), rel=0.01)


@pytest.mark.parametrize(
    ("recording", "launching", "first_wait", "seconds"),
    [
        (2, 1, 2, 42),  # the card waits for the first recording only
        (2, 1, 0, 40),  # unless it runs ahead
        (9, 3, 9, 55),  # it is idle for 2 s before each later group, and ends 7 s after the last launch
        (9, 30, 0, 156),
    ],
)
def test_the_host_records_one_group_while_the_card_computes_another(recording, launching, first_wait, seconds):
    assert pipelined_seconds(4, recording, launching, 10, first_wait) == seconds


@pytest.mark.full
def test_the_model_is_the_fit_and_holds_on_networks_left_out_of_it(samples):
    path = samples.parent / "reference" / "rtx3090-training.csv"
    if not path.exists():
        pytest.skip(f"needs timm's published speeds in {path}")
    timings = [each for each in fit_time_model.read(path) if each.is_dense]
    assert fit_time_model.fit(timings) == pytest.approx((rates.ARITHMETIC_SHARE, rates.BANDWIDTH_SHARE), abs=0.01)
    errors = fit_time_model.held_out_errors(timings)
    for layout in fit_time_model.LAYOUTS:
        assert statistics.median(abs(error) for each, error in errors.items() if each.layout == layout) <= 0.15


@pytest.mark.parametrize(("layout", "published"), [("nchw", 1132.96), ("channels_last", 1524.02)])
def test_a_published_speed_on_an_rtx_3090(layout, published):
    """timm's, for DLA-34 in batches of 512."""
    timing = fit_time_model.counted("dla34", layout, 224, 512, published)
    assert CARDS["rtx3090"].rates.seconds(timing.work) == pytest.approx(timing.seconds, rel=0.15)


def test_a_named_card_brings_its_precision_layout_and_speed(cli):
    old, turing, new = (
        cli("plan", *LARGER, f"memory.card={name}", "--json").json for name in ("gtx1650", "rtx2060", "rtx4090")
    )
    assert [(each["precision"], each["channels_last"]) for each in (old, turing, new)] == [
        ("fp32", False),
        ("fp16", True),
        ("bf16", True),
    ]
    assert old["estimated_step_seconds"] > 3 * turing["estimated_step_seconds"] > 6 * new["estimated_step_seconds"]
    for plan in (old, turing, new):
        assert plan["train_peak_bytes"] < plan["reserved_bytes"] <= plan["reserved_budget_bytes"]
        assert plan["time_ratio"] == pytest.approx(1)
        assert plan["launches"] == plan["baseline_launches"]


def test_plan_says_how_long_with_validation_and_how_much_ram_and_disk(cli):
    words = ("plan", *LARGER, "memory.card=rtx3060", "data.train=2400", "train.epochs=50", "--json")
    result, rarely = cli(*words), cli(*words, "train.val_every=10").json
    plan = result.json
    training = plan["steps"] * plan["estimated_step_seconds"] / 3600
    assert plan["estimated_hours"] == pytest.approx(training + plan["estimated_val_hours"])
    assert plan["estimated_val_hours"] == pytest.approx(10 * rarely["estimated_val_hours"])
    assert re.search(
        r"whole run .* steps, .* of it validation \(estimated\)\n.*as long again.*\n.*of RAM, and .* of disk",
        result.err,
    )


def test_the_disk_estimate_is_that_of_four_checkpoints(cli, tmp_path):
    words = ("--config", CONFIG, "model.width=128", "train.max_steps=1")
    cli("train", *words, "out=run")
    assert cli("plan", *words, "--json").json["disk_bytes"] == pytest.approx(
        4 * (tmp_path / "run/last.pt").stat().st_size, rel=0.05
    )


def test_a_run_logs_what_it_measures_beside_the_plan(cli):
    result = cli("train", "--config", CONFIG, "train.epochs=3", "out=run")
    assert len(re.findall(r"Measured on the CPU: \S+ s a step \(planned: \S+ s on ", result.out)) == 1
    lines = logged("run", "train", with_gauges=True)
    assert len(lines) == 9
    assert all(
        min(each["step_seconds"], each["data_seconds"]) > 0 and each["peak_memory_bytes"] > 2**26 for each in lines
    )
