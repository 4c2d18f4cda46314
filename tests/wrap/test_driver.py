"""The driver's choices, as each of its users meets them."""

import copy

import pytest
import torch
from torch import nn

import onecard
from onecard.capture.recorder import Session
from onecard.capture.specs import CPU
from onecard.device.out_of_memory import OutOfMemory
from onecard.messages import notice_once
from onecard.planner.budget import Budget
from onecard.step.driver import Driver
from onecard.step.optimizers import state_of
from onecard.step.settings import MemoryConfig
from onecard.trainer.task.rewriting import Applied
from tests.helpers import task_for
from tests.standin import CONFIG
from tests.wrap.steps import assert_same_step, images, small


@pytest.fixture
def sessions(monkeypatch):
    """All that are opened."""
    made, init = [], Session.__init__
    monkeypatch.setattr(
        Session, "__init__", lambda own, *args, **kwargs: made.append(own) or init(own, *args, **kwargs)
    )
    return made


def test_a_size_that_fits_is_recorded_once_and_serves_the_others(sessions):
    model, counts = onecard.wrap(small(), card="0.6GB"), []
    for samples in (4, 4, 3, 6, 5, 200):
        model(images(samples)).sum().backward()
        counts.append(len(sessions))
    assert counts == [1, 1, 1, 1, 1, 2]  # so far a guess is not trusted


def test_the_eager_step_is_never_recorded_under_wrap_or_backward(sessions):
    plain = small()
    assert_same_step(onecard.wrap(copy.deepcopy(plain), step="eager", card="min"), plain, images())
    optimizer = torch.optim.SGD(plain.parameters())
    onecard.Backward(plain, lambda model, x: model(x).mean(), [images()], optimizer, ["memory.step=eager"])(images())
    assert sessions == []


def test_nor_in_a_run_s_steps_its_validation_or_eval(cli, sessions):
    cli("train", "--config", CONFIG, "memory.step=eager", "train.max_steps=2", "out=run")
    assert sessions
    assert not any(each.plans for each in sessions)  # those were the plan's count, which computes nothing
    sessions.clear()
    cli("eval", "--config", "run", "memory.card=min")
    assert sessions == []


@pytest.mark.parametrize("other", [{"chunk": 2}, {"recompute_ops": 0}, {"offload": "all"}])
def test_it_is_refused_with_a_saving_that_needs_recording(other):
    with pytest.raises(onecard.UserError, match=r"Leave memory\.step at auto"):
        onecard.wrap(small(), step="eager", **other)


@pytest.mark.parametrize(("key", "value"), [("recompute", "all"), ("compile", True)])
def test_it_says_that_it_neither_recomputes_nor_fuses(cli, sessions, caplog, key, value):
    plain = small()
    notice_once.cache_clear()
    assert_same_step(onecard.wrap(copy.deepcopy(plain), step="eager", **{key: value}), plain, images())
    assert (sessions, "no block is recomputed" in caplog.text) == ([], True)
    assert (
        cli("plan", "--config", CONFIG, "memory.step=eager", f"memory.{key}={value}", "--json").json["step"] == "eager"
    )


def test_wrap_applies_no_rewrite_whatever_has_been_imported():
    def rewritten(model):
        return sum(isinstance(each, Applied) for layer in model.modules() for each in vars(layer).values())

    model = (task := task_for("psmnet_1gpu")).build_model()
    assert rewritten(onecard.wrap(model)) == 0
    assert task.apply_rewrites(model)
    assert rewritten(model) == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"card": 8, "chunk": "16"}, {"card": "8", "chunk": 16}),
        ({"recompute": ("a.*",), "compile": "false"}, {"recompute": ["a.*"], "compile": False}),
        ({"recompute": "[a,b]", "chunk": "null", "offload": "none"}, {"recompute": ["a", "b"], "offload": "none"}),
        ({"recompute": "[0,1]", "chunk": "010", "tile": "1e3"}, {"recompute": ["0", "1"], "chunk": 10, "tile": 1000}),
        ({"self_check": 0, "compile": 1, "chunk": 1}, {"self_check": False, "compile": True, "chunk": 1}),
    ],
)
def test_settings_are_read_from_values_and_from_text(given, expected):
    assert MemoryConfig.from_keywords(given, "wrap") == MemoryConfig(**expected)


@pytest.mark.parametrize(
    "given", [{"chunk": True}, {"chunk": 2.5}, {"tile": "big"}, {"recompute": [1]}, {"step": "["}, {"chunk": "1:30"}]
)
def test_a_setting_of_the_wrong_type_is_named(given):
    with pytest.raises(onecard.UserError, match=rf"memory\.{next(iter(given))}=.* must be"):
        onecard.wrap(nn.Linear(1, 1), **given)


def failing(driver, peaks):
    """Retry a call that runs out of memory with each of these peaks in turn. Return the budgets that it has had."""
    budgets = []

    def attempt():
        budgets.append(driver.backend.budget.card)
        if len(budgets) <= len(peaks):
            driver.backend.peak = max(driver.backend.peak, peaks[len(budgets) - 1])
            raise torch.OutOfMemoryError("CUDA out of memory")

    driver.retried(attempt, lambda: None)
    return budgets


def test_running_out_before_any_plan_ends_after_three_tries():
    assert failing(Driver(CPU, MemoryConfig(), Budget(1000, fixed=100)), [0, 0]) == [1000, 800, 800]
    with pytest.raises(OutOfMemory):
        failing(Driver(CPU, MemoryConfig(), Budget(1000, fixed=100)), [0, 0, 0])


@pytest.mark.parametrize(("host", "card"), [(0, 9608), (8192, 8000)])
def test_the_weights_cannot_shrink_but_the_optimiser_s_state_can_leave(host, card):
    driver = Driver(CPU, MemoryConfig(), Budget(10000, host, fixed=1024))
    driver.backend.optimizers.add(state_of(optimizer := torch.optim.Adam([nn.Parameter(torch.ones(1024))])))
    assert failing(driver, [10000]) == [10000, card]
    assert not optimizer.state  # it is counted before it exists


def test_an_earlier_call_that_was_too_large_does_not_keep_a_later_one_from_being_cut():
    driver = Driver(CPU, MemoryConfig(), Budget(1000))
    driver.backend.peak = 5000
    assert failing(driver, [500]) == [1000, 400]
