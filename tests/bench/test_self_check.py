"""The check on the user's card, which is made to act as a sound or a faulty one."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from onecard.bench import self_check
from onecard.capture import norm, norm_kernels
from onecard.capture.recorder import Session
from onecard.device import cache
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.runtime.offloading import Transfer
from onecard.step.self_check import checked_kernels
from onecard.trainer.savings import Savings
from onecard.trainer.setup import prepare
from tests.helpers import assert_same_tensors, checkpoint
from tests.standin import CONFIG

pytestmark = pytest.mark.cuda
EAGER = ("train", "--config", CONFIG, "device=cuda")
TRAIN = (*EAGER, "batch.norm=global", "memory.offload=all", "memory.host=1GB", "train.max_steps=2")
PASSED = "agrees with the plain step"


@pytest.mark.full
def test_a_pass_is_remembered_for_that_network_and_those_savings(cli):
    assert PASSED in cli(*TRAIN).out
    assert PASSED not in cli(*TRAIN, "optim.lr=0.1").out
    for change in ("model.width=4", "memory.precision=bf16", "memory.chunk=1"):
        assert PASSED in cli(*TRAIN, change).out


def test_the_check_changes_nothing_and_can_be_skipped(cli):
    assert PASSED not in cli(*TRAIN, "out=unchecked", "memory.self_check=false").out
    assert PASSED not in cli(*EAGER, "train.max_steps=1").out  # an eager plan
    assert PASSED in cli(*TRAIN, "out=checked").out
    assert_same_tensors(checkpoint("checked")["model"], checkpoint("unchecked")["model"], 0)


@pytest.mark.full
def test_a_record_that_is_damaged_or_cannot_be_written_only_means_another_check(cli, monkeypatch):
    cli(*TRAIN)
    (record,) = (cache.folder() / "checks").iterdir()
    record.write_bytes(b"")
    assert PASSED in cli(*TRAIN).out
    monkeypatch.setenv("ONECARD_CACHE", str(record))
    assert PASSED in cli(*TRAIN).out


def too_early(transfer, finish=Transfer.finish):
    """A value that a side stream fetches has not arrived."""
    return finish(transfer).zero_() if transfer.done and transfer.copy.is_cuda else finish(transfer)


def test_streams_that_race_are_given_up_now_and_in_later_runs(cli, monkeypatch):
    cli(*TRAIN, "out=sound", "memory.self_check=false")
    monkeypatch.setattr(Transfer, "finish", too_early)
    for folder in ("first", "second"):
        assert "only without copies that overlap" in cli(*TRAIN, f"out={folder}").err
        assert_same_tensors(checkpoint(folder)["model"], checkpoint("sound")["model"])


@pytest.mark.full
@pytest.mark.parametrize("fault", [None, lambda dy, *_: dy.clone(), lambda *_: torch.ones(2) @ torch.ones(3)])
def test_cuda_s_kernels_are_given_up_if_they_are_wrong_or_raise(cli, monkeypatch, fault):
    cli(*TRAIN, "out=sound", "memory.self_check=false")
    if fault:
        monkeypatch.setitem(norm_kernels.ON_CUDA, norm_kernels.input_gradient, fault)
    result = cli(*TRAIN, "out=run")
    assert ("only without CUDA's own BatchNorm kernels" in result.err) == bool(fault)
    assert_same_tensors(checkpoint("run")["model"], checkpoint("sound")["model"])


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp64", "fp32", "bf16"])
def test_what_no_fallback_mends_is_never_trained_on(cli, monkeypatch, precision):
    real = norm_kernels.input_gradient
    monkeypatch.setitem(norm.PORTABLE, norm.INPUT_GRADIENT, lambda *arguments: 1.1 * real(*arguments))
    for _ in range(2):
        assert "the gradient error in" in cli(*TRAIN, f"memory.precision={precision}", "out=run", status=2).err
    assert not Path("run").exists()


@pytest.mark.full
@pytest.mark.parametrize("preset", ["psmnet_1gpu", "dim_1gpu", "reid_1gpu", "gscnn_1gpu", "fdgan_stage3_1gpu"])
def test_rounding_raises_no_false_alarm_and_leaves_the_check_sharp(preset):
    """The check of a run in bf16 is made in fp32 too."""
    setup = prepare(preset, [], "plan")
    strategy = Strategy(1, RecomputeRule(2.2, 700), room=0)
    savings, comparison = (
        Savings(schedules=(strategy,), channels_last=True),
        self_check.CardCheck(setup, Precision("bf16"), torch.device("cuda", 0)),
    )
    assert comparison.fault(savings) is None
    assert max(error.tolerance for error in comparison.errors(savings, Precision("fp32")).values()) < 0.5


@pytest.mark.parametrize("factor", [1, 0.9])
def test_the_library_s_own_check_sees_a_fault_in_the_convolutions_gradients_alone(monkeypatch, factor):
    read = Session.read
    monkeypatch.setattr(Session, "read", lambda own, x: read(own, x) * (factor if x.ndim == 4 else 1))
    with nullcontext() if factor == 1 else pytest.raises(UserError, match="disagrees"):
        assert checked_kernels(torch.device("cuda", 0)) == {}
