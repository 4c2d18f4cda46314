"""Sizes that change: the eager step with offloading, and plans that start from earlier ones."""

import copy
import gc
import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import onecard
from onecard.capture.specs import CPU
from onecard.device import cache
from onecard.planner.eager import Offloading
from onecard.planner.rates import Rates
from onecard.planner.search import Planner
from onecard.runtime.ahead import RunAhead
from onecard.runtime.state import device_state
from onecard.step import plans
from tests.helpers import assert_same_tensors, gradients_of
from tests.wrap.steps import Apply, any_loss, assert_same_step, images, pair, small

MIB = 2**20
CARD = {"card": "0.565GB", "chunk": None, "tile": "none", "self_check": False}  # about 9 MiB


def deep(units=8, last=()):
    torch.manual_seed(0)
    layers = [(nn.Conv2d(8 if index else 3, 8, 1), nn.BatchNorm2d(8), nn.SiLU()) for index in range(units)]
    return nn.Sequential(*(layer for unit in layers for layer in unit), *last).double()


def sized(width, samples=8):
    return torch.randn(samples, 3, 32, width, dtype=torch.float64, generator=torch.Generator().manual_seed(width))


def calls_of(model):
    return [(each.eager, each.offloading, each.scheduled) for each in onecard.report(model)]


def everything_leaves(device=CPU):
    return device_state(device).saved.offloading(Offloading(), 0, 2**30)


@pytest.fixture(autouse=True)
def no_earlier_models():
    gc.collect()


def test_the_card_is_asked_seldom_far_below_the_limit_and_often_enough_near_it(monkeypatch):
    saved, levels = device_state(CPU).saved, []
    monkeypatch.setattr(saved, "_level", lambda: levels.append(saved.on_card) or saved.on_card)
    x = torch.ones(2**10, requires_grad=True)
    with saved.offloading(Offloading(), room=1000 * x.nbytes, host=2**30):
        for _ in range(1200):
            x = x.tanh()
    assert sum(each < 800 * x.nbytes for each in levels) < 20  # of 100 at the shortest interval
    assert 990 * x.nbytes < max(levels) < 1010 * x.nbytes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_new_sizes_are_neither_recorded_nor_planned_and_keep_to_the_card(device):
    ours, plain = pair(deep().to(device), **CARD)
    assert_same_step(ours, plain, sized(32).to(device))
    made = onecard.report(ours)[0].plans
    for width in (30, 34, 28):
        assert_same_step(ours, plain, sized(width).to(device))
    assert (calls_of(ours), onecard.report(ours)[0].plans) == ([(0, 3, 1)], made)
    saved = device_state(next(ours.parameters()).device).saved
    y = ours(sized(33).to(device).requires_grad_())
    assert 2 * MIB < saved.on_card < 9 * MIB < saved.on_card + saved.offloader.pool.used
    del y
    assert (saved.on_card, saved.offloader.pool.used) == (0, 0)


def test_nothing_leaves_where_a_new_size_fits():
    ours, plain = pair(deep(4), **CARD)
    assert_same_step(ours, plain, sized(16))
    y = ours(sized(20).requires_grad_())
    assert (calls_of(ours), device_state(CPU).offloader.pool.used, y.requires_grad) == ([(0, 1, 1)], 0, True)


def test_calls_before_one_backward_share_the_card():
    def twice(model, x):
        first, second = model(x), model(x[..., 2:])
        assert device_state(CPU).saved.on_card < 9 * MIB
        return first.sin().mean() * second.cos().mean()

    ours, plain = pair(deep(), **CARD)
    for width in (32, 30, 31):
        assert_same_step(ours, plain, sized(width), twice)
    assert calls_of(ours) == [(0, 4, 2)]


@pytest.mark.parametrize("settings", [{"host": "1MB"}, {"offload": "none"}], ids=["no RAM", "not allowed"])
def test_without_offloading_a_new_size_is_scheduled(settings):
    ours, plain = pair(deep(), **CARD | settings)
    for width in (32, 30):
        assert_same_step(ours, plain, sized(width))
    assert calls_of(ours) == [(0, 0, 2)]


def test_a_size_is_planned_once_offloading_has_lost_as_much_time_as_that_takes():
    model = onecard.wrap(deep(), **CARD)
    any_loss(model, sized(32)).backward()
    (driver,) = model.extra_repr.args[1].drivers.values()
    size = next(iter(*(each.sizes.values() for each in driver._sizes.values())))
    size.seconds, rates = 0, Rates(1e15, 1e15, 1e15, link=3e9, recording=1e-5)
    driver.backend.options = type(driver.backend.options)(rates=rates)
    while (calls := calls_of(model)[0])[2] == 1 and calls[1] < 12:
        any_loss(model, sized(31)).backward()
    assert 1 < calls[1] < 12


def test_features_that_the_loop_holds_rule_offloading_out():
    ours, kept = onecard.wrap(deep(), **CARD), []
    for layer in ours:
        layer.register_forward_hook(lambda _, args, out: kept.append(out))
    for width in (32, 30):
        kept.clear()
        any_loss(ours, sized(width)).backward()
    assert calls_of(ours) == [(0, 0, 2)]


@pytest.mark.parametrize(
    "inner", [lambda x: x + torch.func.grad(lambda x: x.sin().sum())(x), None], ids=["torch.func", "checkpoint"]
)
def test_code_that_hooks_would_break_gets_none(inner):
    ours, plain = pair(deep(4, [Apply(inner)] if inner else []), **CARD)

    def loss(model, x):
        return (model(x) if inner else checkpoint(model, x, use_reentrant=False)).sin().sum()

    for width in (16, 20):
        assert_same_step(ours, plain, sized(width), loss)
    assert all(offloading == 0 for _, offloading, _ in calls_of(ours))


class Own(torch.Tensor):
    pass


@pytest.mark.parametrize("cls", [torch.Tensor, Own])
def test_what_leaves_frees_its_memory_and_serves_any_number_of_backward_passes(cls):
    found = []
    for context in (everything_leaves(), nullcontext()):
        with context:
            loss = (model := deep(4))(sized(16).as_subclass(cls)).sin().sum()
        if not found:
            assert device_state(CPU).saved.on_card < MIB / 2 < 2 * MIB < device_state(CPU).offloader.pool.used
        (slope,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        (loss + slope.square().sum()).backward()
        found.append(gradients_of(model))
    assert_same_tensors(*found, 0)


def test_a_tensor_that_the_user_holds_stays_and_its_changes_count_as_in_the_plain_step():
    x = torch.ones(4, requires_grad=True)
    with everything_leaves():
        y = (held := x * 2).sin().exp().sum()
    held.data.zero_()
    assert torch.equal(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * torch.full([4], 2.0).sin().exp())
    held.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_saved_tensor_that_numpy_has_seen_stays():
    x = torch.linspace(-1, 1, 4, requires_grad=True)
    with everything_leaves():
        y = (logged := x * 2).sin()
        logged.detach().numpy()
        del logged
        loss = y.exp().sum()
    assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in (loss, (x * 2).sin().exp().sum())))


@pytest.mark.parametrize("first", [torch.sin, torch.exp], ids=["saves its input", "saves its result"])
def test_data_that_is_replaced_after_it_was_saved_counts_as_in_the_plain_step(first):
    found = []
    for context in (everything_leaves(), nullcontext()):
        x = torch.linspace(-1, 1, 4, requires_grad=True)
        with context:
            y = first(h := x * 2)
            h.data, y.data = h.sign(), y.round()
            loss = y.square().sum()
        del h, y
        found += torch.autograd.grad(loss, x)
    assert torch.equal(*found)


def test_a_pass_that_offloads_is_not_recorded_because_a_scheduled_one_shares_its_loss():
    (first, plain), second, kinds = pair(deep(), **CARD), pair(small())[0], []
    first[0].register_full_backward_pre_hook(lambda _, gradients: kinds.append(type(gradients[0])))
    for width in (32, 30):
        assert_same_step(
            first, plain, sized(width), lambda model, x: model(x).sin().mean() * second(images()).sin().mean()
        )
    assert (calls_of(first), kinds[-1]) == ([(0, 1, 1)], torch.Tensor)


def test_a_call_in_which_more_learns_is_recorded_anew():
    model = onecard.wrap(deep(4), **CARD)
    for learns, of_the_input in ((False, False), (False, False), (True, False), (True, True)):
        model[:-3].requires_grad_(learns)
        model(sized(8).requires_grad_(of_the_input)).sum().backward()
    assert calls_of(model) == [(1, 0, 3)]


def test_a_compiled_model_does_not_offload_and_its_copy_is_compiled_too():
    compiled = torch.compile(onecard.wrap(deep(), **CARD), backend="eager")
    for width in (32, 30):
        compiled(sized(width)).sum().backward()
    assert calls_of(compiled) == [(0, 0, 2)]
    assert copy.deepcopy(compiled).state_dict().keys() == compiled.state_dict().keys()


@pytest.mark.cuda
@pytest.mark.stand_in
def test_saved_tensors_make_way_for_gradients_that_grow():
    (cuda := torch.device("cuda", 0)), gc.collect()
    saved, x = device_state(cuda).saved, torch.ones(2**20, device=cuda, requires_grad=True)
    before, levels, y, held = torch.cuda.memory_allocated(), [], x, []
    with saved.offloading(Offloading(largest=4 * MIB), 64 * MIB, 2**30):
        for index in range(32):
            y = y.sin()
            y.register_hook(lambda _: levels.append(torch.cuda.memory_allocated() - before))
            if 20 < index < 28:
                y.register_hook(lambda gradient: held.append(torch.cat([gradient, gradient])))
    y.sum().backward()
    assert max(levels) < 100 * MIB


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = deep(8)

    def forward(self, x, boxes):
        return (self.backbone(x).mean((2, 3))[:, None, :4] - boxes).square().mean()


class Captioner(nn.Module):
    """Its words take far fewer bytes than its images, and drive nearly all of its memory."""

    def __init__(self):
        super().__init__()
        self.encoder, self.words, self.head = deep(1), nn.Embedding(2000, 8).double(), nn.Linear(8, 2000).double()

    def forward(self, x, words):
        logits = self.head((self.encoder(x).mean((2, 3))[:, None] + self.words(words)).tanh())
        return nn.functional.cross_entropy(logits.flatten(0, 1), words.flatten(), reduction="sum")


def caption(model, length):
    model(sized(32), torch.arange(8 * length).view(8, length)).backward()


@pytest.mark.parametrize("lengths", [(4,), (0,), (4, 12), (40, 4)], ids=str)
def test_a_small_input_that_outgrows_the_card_is_scheduled(lengths):
    model = onecard.wrap(Captioner(), **CARD)
    for length in lengths:
        caption(model, length)
    scheduled = calls_of(model)[0][2]
    caption(model, 40)
    assert calls_of(model)[0][2] == scheduled + 1


def test_a_small_input_that_has_driven_little_memory_may_grow_unrecorded():
    model = onecard.wrap(Detector(), **CARD)
    for count in (1, 10, 30, 60):
        model(sized(32), torch.ones(8, count, 4).double()).backward()
    assert calls_of(model) == [(0, 2, 2)]


def test_after_an_eager_call_has_run_out_of_memory_the_next_is_recorded():
    def fail_once(x):
        if len(failures) == 1:
            raise failures.pop()
        return x

    failures = []
    model = onecard.wrap(deep(2, [Apply(fail_once)]), **CARD)
    any_loss(model, sized(8)).backward()
    failures.append(torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        model(sized(8))
    any_loss(model, sized(8)).backward()
    assert calls_of(model) == [(1, 0, 2)]


def test_a_backbone_is_not_planned_again_for_another_number_of_boxes(monkeypatch):
    monkeypatch.setattr("onecard.step.backend.WORTH_KEEPING", 40)
    lengths, planned = [], plans.planned
    monkeypatch.setattr(
        plans, "planned", lambda own, *rest: lengths.append(len(own.flow.graph.entries)) or planned(own, *rest)
    )
    ours, plain = pair(Detector())
    for count in (3, 4, 5, 6, 3):
        lengths.clear()
        for model in (ours, plain):
            model.zero_grad()
            model(images(), torch.ones(5, count, 4).cumsum(1).double()).backward()
        assert_same_tensors(gradients_of(ours) | ours.state_dict(), gradients_of(plain) | plain.state_dict(), 1e-7)
        assert count < 5 or max(lengths, default=0) < 40


def test_a_near_size_starts_from_the_strategy_that_an_earlier_one_chose(monkeypatch):
    searches, search = [], Planner._over_chunk_sizes
    monkeypatch.setattr(Planner, "_over_chunk_sizes", lambda *args: searches.append(1) or search(*args))
    model, counts = onecard.wrap(deep(), **CARD, step="scheduled"), []
    for width in (32, 34, 30):
        any_loss(model, sized(width)).backward()
        counts.append(len(searches))
    assert counts[0] == counts[-1] > 0


def test_the_plans_in_ram_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_ENTRIES", 100)
    model = pair(small())[0]
    for samples in range(3, 15):
        model(images(samples)).sum().backward()
    (driver,) = model.extra_repr.args[1].drivers.values()
    assert len(driver.backend.plans._by_graph) <= plans._FEWEST_GRAPHS + 1 < driver.backend.plans.made


def test_the_files_on_disk_are_bounded_and_those_in_use_stay(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FILES", 8)
    (used := cache.Entry("trial", "used")).write(b"kept")
    for index in range(30):
        cache.Entry("trial", index).write(b"")
        for file in used.path.parent.iterdir():  # a clock's ticks may be longer than this loop
            os.utime(file, (0, file.stat().st_mtime - 1))
        assert used.read() == b"kept"
    assert len(list(used.path.parent.iterdir())) <= 8


@pytest.mark.cuda
def test_the_card_starts_on_the_last_plan_and_a_call_that_differs_is_still_exact(monkeypatch):
    confirmed, confirm = [], RunAhead.confirmed
    monkeypatch.setattr(RunAhead, "confirmed", lambda *args: confirmed.append(bool(run := confirm(*args))) or run)
    ours, plain = pair(deep(8, [Apply(lambda x: x.sin() if differs else x)]).cuda(), self_check=False)
    for differs in (False, False, False, True):  # noqa: B007
        assert_same_step(ours, plain, images().cuda())
    assert confirmed[-2:] == [True, False]
