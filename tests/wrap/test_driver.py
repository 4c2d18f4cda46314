"""The driver's choices, as each of its users meets them."""

import copy

import pytest
import torch
from torch import nn

import onecard
from onecard.capture.recorder import Session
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


def test_a_size_that_fits_is_recorded_once_and_serves_the_smaller_ones(sessions):
    model, counts = onecard.wrap(small()), []
    for samples in (4, 4, 3, 6, 5):
        model(images(samples)).sum().backward()
        counts.append(len(sessions))
    assert counts == [1, 1, 1, 2, 2]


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


@pytest.mark.parametrize("other", [{"chunk": 2}, {"recompute": "all"}, {"compile": True}, {"offload": "all"}])
def test_it_is_refused_with_a_saving_that_needs_recording(other):
    with pytest.raises(onecard.UserError, match=r"Leave memory\.step at auto"):
        onecard.wrap(small(), step="eager", **other)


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
    ],
)
def test_settings_are_read_from_values_and_from_text(given, expected):
    assert MemoryConfig.from_keywords(given, "wrap") == MemoryConfig(**expected)


@pytest.mark.parametrize("given", [{"chunk": True}, {"chunk": 2.5}, {"tile": "big"}, {"recompute": [1]}, {"step": "["}])
def test_a_setting_of_the_wrong_type_is_named(given):
    with pytest.raises(onecard.UserError, match=rf"memory\.{next(iter(given))}=.* must be"):
        onecard.wrap(nn.Linear(1, 1), **given)
