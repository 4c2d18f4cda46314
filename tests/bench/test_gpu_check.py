"""`make gpu-check` itself, tried on the CPU."""

import json
from pathlib import Path

import pytest
import torch

from onecard.bench import on_card
from onecard.capture import norm
from onecard.planner.budget import Budget
from tests.standin import CONFIG
from tools import gpu_check, simulated

WORDS = ["--device", "cpu", str(CONFIG)]


@pytest.fixture(autouse=True)
def in_one_process(monkeypatch):
    monkeypatch.setattr(gpu_check, "_in_a_new_process", lambda function, *arguments: function(*arguments))


def written():
    return json.loads(Path("runs/gpu-check/report.json").read_text())["checks"], Path(
        "runs/gpu-check/report.md"
    ).read_text()


@pytest.mark.full
def test_it_checks_gradients_first_and_then_steps_in_each_precision(monkeypatch):
    monkeypatch.setitem(on_card._PRECISIONS, "fp32", ["bf16", "fp32"])
    assert gpu_check.main(WORDS) == 0
    rows, report = written()
    assert [(row["precision"], row["card"], row["way"]) for row in rows[:7]] == [
        ("bf16", None, "unfused"),
        ("fp32", None, "unfused"),
        ("bf16", None, "fused"),
        ("bf16", "4GB", "unfused"),
        ("bf16", "4GB", "fused"),
        ("bf16", None, "plain"),
        ("bf16", None, "torch.compile"),
    ]
    assert all(0 < row["gradient_error"] < row["tolerance"] for row in rows[:3])
    for row in rows[3:]:
        assert row["step_seconds"] * row["estimated_step_seconds"] > 0
        assert row["counted_bytes"] < row["simulated_bytes"]
    assert report.count("| ok ") == len(rows)


@pytest.mark.full
def test_wrong_gradients_fail_it(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")  # so that the checks which would compile are left out
    monkeypatch.setitem(norm.PORTABLE, norm.INPUT_GRADIENT, lambda dy, *_: dy.clone())
    assert gpu_check.main(WORDS) == 1
    assert "FAILED: the gradient error in fp32 is" in written()[1]


def test_what_was_found_before_an_interruption_is_written(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(on_card, "_ours", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gpu_check.main(WORDS)
    rows, report = written()
    assert len(rows) == 2
    assert "were not run" in report


@pytest.mark.parametrize(("free_gib", "cards"), [(2.6, ["auto"]), (4.5, ["4GB"]), (9, ["4GB", "8GB"])])
def test_a_small_card_gets_the_plans_that_it_can_hold(monkeypatch, free_gib, cards):
    real = on_card.card_budget
    monkeypatch.setattr(
        on_card, "card_budget", lambda size, device: Budget(free_gib * 2**30) if size == "auto" else real(size, device)
    )
    assert on_card.about_the_card("cpu")["cards"] == cards


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a card")
def test_without_a_card_or_a_stand_in_it_says_so(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert gpu_check.main([]) == 0
    assert "nothing was checked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"refusals": 1}, "it ran out of memory"),
        ({"retries": 1}, "the allocator retried"),
        ({"reserved_bytes": 101}, "it reserved more than its budget"),
        ({"estimated_step_seconds": 0.84}, "the estimate is too low"),
    ],
)
def test_a_plan_on_the_stand_in_is_judged_by_its_figures(change, fault):
    memory = {"refusals": 0, "retries": 0, "reserved_bytes": 100, "budget_bytes": 100}
    assert simulated.fault_in(memory | {"estimated_step_seconds": 0.85, "step_seconds": 1} | change) == fault
