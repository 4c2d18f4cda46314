"""`wrap` in other people's programs: what it tells, what it leaves behind, and what it does when memory runs out."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import onecard
from onecard.runtime.executor import Execution
from onecard.step.reports import CallReport
from tests.helpers import assert_same_tensors, gradients_of
from tests.wrap.steps import LargestConvolution, any_loss, four_units, images, pair, small


def test_a_layer_that_another_model_shares_is_pickled_without_onecard():
    seen = (shared := nn.SiLU()).register_forward_hook(print)
    wrapped, other = onecard.wrap(small(shared), chunk=2), small(shared)
    assert b"onecard" not in (saved := pickle.dumps(other))
    assert list(pickle.loads(saved)[3]._forward_hooks.values()) == [print]
    assert b"onecard" not in pickle.dumps(copy.deepcopy(other))
    seen.remove()
    other(images())
    assert not onecard.report(wrapped)
    with LargestConvolution() as largest:
        copy.deepcopy(wrapped[0])(images())
    assert largest.samples == 2


def _assert_wrapped(model):
    model(images())
    assert "chunks of 2" in onecard.report(model)[0].savings
    assert b"onecard" not in pickle.dumps(model)


@pytest.mark.full
def test_a_model_that_is_handed_to_a_new_process_stays_wrapped():
    context, model = torch.multiprocessing.get_context("spawn"), pair(small())[0]
    (process := context.Process(target=_assert_wrapped, args=[model])).start()
    process.join()
    assert process.exitcode == 0


def test_a_model_that_is_wrapped_and_then_thrown_away_gets_one_notice(caplog):
    shared = nn.SiLU()
    onecard.wrap(small(shared))
    optimizer = torch.optim.SGD((other := small(shared)).parameters())
    for _ in range(2):
        other(images())
        optimizer.step()
    assert caplog.text.count("the wrapped Sequential has not been called") == 1
    onecard.wrap(other)(images())
    optimizer.step()
    assert caplog.text.count("has not been called") == 1


def test_a_part_that_refers_to_its_model_can_be_copied():
    model = small()
    vars(model[0])["owner"] = onecard.wrap(model, chunk=2)
    for part, samples in ((copy.deepcopy(model[0]), 2), (pickle.loads(pickle.dumps(model[0])), 5)):
        with LargestConvolution() as largest:
            part.owner(images())
        assert largest.samples == samples


def test_a_layer_that_is_replaced_is_freed():
    model = onecard.wrap(small(), chunk=2)
    old, model[0] = weakref.ref(model[0]), nn.Identity()
    gc.collect()
    assert old() is None


def test_a_result_outlives_its_model():
    actual, expected = (model(images()) for model in pair(small()))
    gc.collect()
    assert actual.sin().sum().item() == pytest.approx(expected.sin().sum().item())


def test_the_plan_of_training_is_still_shown_after_validation():
    model = pair(small())[0]
    any_loss(model, images()).backward()
    training = model.extra_repr()
    with torch.no_grad():
        model.eval()(images(5, 32))
    assert model.extra_repr().startswith(training + "\nPlan for")


def test_unwrap_puts_the_settings_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    models = [onecard.wrap(small(), cudnn_benchmark=True) for _ in range(2)]
    assert torch.backends.cudnn.benchmark
    assert b"onecard" not in pickle.dumps([onecard.unwrap(model) for model in models])
    assert not torch.backends.cudnn.benchmark


def test_the_report_has_each_kind_of_call():
    model = onecard.wrap(small(), card="4GB")
    assert "not been called" in str(onecard.report(model))
    for _ in range(3):
        any_loss(model, images()).backward()
    with torch.no_grad():
        model.eval()(images())
    training, validation = onecard.report(model)
    assert (training.eager, training.scheduled, training.plans, training.measured) == (2, 1, 2, None)
    assert min(training.counted, training.planning_seconds) > 0
    assert str(validation).startswith("Sequential in eval mode, without gradients\n  calls")
    with pytest.raises(onecard.UserError, match="wrapped"):
        onecard.report(small())


def test_a_count_that_is_far_too_low_gets_one_notice(caplog):
    report = CallReport("Net")
    report.note_run(2**30, 0, 2**30, 0), report.note_run(2**30, 2**30, 2**31, 2**30)
    assert not caplog.text
    (
        report.note_run(2**30, 2**31, 2**32, 0),
        report.note_run(2**30, 2**32, 2**33, 0),
        report.note_run(2**30, 2**34, 2**34, 0),
    )
    assert (report.measured, report.is_exact) == (2**33, True)
    assert caplog.text.count("Net was counted at 1.00 GiB") == 1


def failing(monkeypatch, is_too_large):
    take_turn = Execution._take_turn

    def or_fail(self, chunk, index):
        if is_too_large(self.executable.plan):
            raise torch.OutOfMemoryError("CUDA out of memory")
        take_turn(self, chunk, index)

    monkeypatch.setattr(Execution, "_take_turn", or_fail)


def test_a_graph_that_runs_out_of_memory_is_planned_for_less_without_the_user_s_python(monkeypatch, caplog):
    ours, plain = pair(four_units().double(), chunk=None, card="4GB")
    calls, x = [], images(16, 32)
    ours.register_forward_pre_hook(lambda *_: calls.append(1))
    failing(monkeypatch, lambda plan: plan.peak > 12 * 2**20)
    for model in (ours, plain):
        any_loss(model, x).backward()
    assert_same_tensors(gradients_of(ours) | ours.state_dict(), gradients_of(plain) | plain.state_dict(), 1e-7)
    assert (len(calls), "ran out of memory" in caplog.text) == (1, True)


def test_after_an_eager_call_has_run_out_of_memory_the_next_saves_memory():
    model = onecard.wrap(four_units().double(), card="4GB")
    any_loss(model, x := images(16, 32)).backward()
    with (
        model[4].register_forward_hook(Mock(side_effect=torch.OutOfMemoryError)),
        pytest.raises(torch.OutOfMemoryError),
    ):
        model(x)
    any_loss(model, x).backward()
    (report,) = onecard.report(model)
    assert (report.eager, report.offloading + report.scheduled) == (1, 2)


def test_an_allocator_that_retries_in_every_step_brings_a_smaller_plan(monkeypatch, caplog):
    monkeypatch.setattr("onecard.step.guest_backend.allocator_retries", lambda _, count=itertools.count(): next(count))  # noqa: B008
    model, notices = onecard.wrap(four_units().double(), card="4GB", step="scheduled"), []
    for _ in range(3):
        model(images(16, 32))
        notices.append(caplog.text.count("keeps emptying its cache"))
    assert notices == [0, 0, 1]


def test_when_no_plan_helps_the_loop_gets_the_error_and_is_told_what_holds_the_memory(monkeypatch):
    failing(monkeypatch, lambda plan: True)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        onecard.wrap(small(), card="4GB")(images())
    assert "Wrapped models take" in raised.value.__notes__[0]
