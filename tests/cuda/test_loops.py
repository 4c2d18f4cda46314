"""Ordinary loops around a wrapped model, on a card that is nearly full."""

import copy
import gc
import weakref
from contextlib import suppress

import pytest
import torch

import onecard
from onecard.device.reserving import allocator_retries, start_cublas
from onecard.planner.allocator import MIB
from onecard.runtime import loans
from onecard.runtime.executor import Execution
from tests.helpers import gradients_of, on_a_stand_in, relative_error
from tests.wrap.steps import four_units, images

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
FREE = 130 * MIB  # and the plain step takes 110


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=CUDA)


def allow(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])


def take_all(held, but=0):
    with suppress(torch.OutOfMemoryError):
        while True:
            held.append(block(2))
    del held[len(held) - but // 2 :]


def trained(before=lambda step: None, between=lambda step: None, steps=3, **settings):
    """Return the report of a loop that has given the plain gradient."""
    torch.manual_seed(0)
    plain, x = four_units().double(), images(16, 64)
    ours = onecard.wrap(copy.deepcopy(plain).cuda(), self_check=False, host="1GB", **settings)
    gc.collect(), start_cublas(CUDA), allow(FREE), torch.cuda.reset_peak_memory_stats()
    plain(x).sin().mean().backward()
    for step in range(steps):
        before(step), ours.zero_grad()
        loss = ours(x.cuda()).sin().mean()
        between(step)
        loss.backward()
        assert (
            relative_error({name: each.cpu() for name, each in gradients_of(ours).items()}, gradients_of(plain)) < 1e-9
        )
    return onecard.report(ours)[0]


@pytest.mark.parametrize("card", ["auto", "8GB"])
def test_a_plan_is_made_for_what_the_loop_has_left(card):
    held, retries = [], allocator_retries(CUDA)
    report = trained(before=lambda step: step == 1 and held.append(block(60)), card=card, steps=2)
    assert (report.shortages, allocator_retries(CUDA) - retries, report.savings != "none are needed") == (0, 0, True)


def test_the_loop_may_need_much_between_forward_and_backward():
    report = trained(between=lambda step: block(80))
    assert report.shortages == 0
    assert 0.5 * report.counted < report.measured <= torch.cuda.max_memory_allocated()


def test_memory_that_goes_in_the_middle_of_a_run_slows_that_step(monkeypatch, caplog):
    take_turn, held = Execution._take_turn, []

    def robbed(self, chunk, index):
        if chunk == 7 and not held:
            take_all(held)
        take_turn(self, chunk, index)

    def rob(step):
        monkeypatch.setattr(Execution, "_take_turn", robbed if step == 1 else take_turn)

    report = trained(before=rob, between=lambda step: held.clear(), chunk=2)
    assert report.shortages > 0
    assert "ran out of memory, so the run goes on" in caplog.text


def test_what_does_not_fit_names_the_tensors_of_the_loop():
    held = []
    with pytest.raises(onecard.UserError, match=r"other tensors of this program hold 0\.1"):
        trained(before=lambda step: step == 1 and take_all(held, but=4), tile="none", offload="none")


def test_unwrap_lifts_the_cap_and_takes_its_kernels_out_of_the_dispatcher(monkeypatch):
    monkeypatch.setattr(loans, "_borrowers", weakref.WeakSet())  # without the models that other tests have left
    model = onecard.wrap(four_units().double().cuda(), chunk=2, self_check=False)
    model(images().cuda()).sum().backward()
    assert (torch.cuda.get_per_process_memory_fraction() < 1, len(loans._guards)) == (True, 1)
    onecard.unwrap(model)
    assert (torch.cuda.get_per_process_memory_fraction(), loans._guards) == (1, [])


A_STEP_OF_MANY_GRAPHS = """
import torch, transformers, onecard
from tests.card.driver import counters
with torch.device("cuda"):
    model, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), torch.zeros(16, 1024).long()
onecard.wrap(model.train(), card="rtx3060-8GB", host="12GB", self_check=False, compile=False)
with torch.autocast("cuda", torch.bfloat16):
    loss = model(input_ids=tokens, labels=tokens).loss
loss.backward()
print(counters.pinned / 2**30)
"""


@pytest.mark.full
@pytest.mark.stand_in
def test_a_step_that_could_fill_the_host_leaves_room_for_the_pool_s_gaps():
    assert 9 < float(on_a_stand_in("-c", A_STEP_OF_MANY_GRAPHS, mode="dry", mib=7800).split()[-1]) <= 12


ENDS_ON_ONE_CORE = """
import os, torch, onecard
from tests.wrap.steps import four_units
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model = onecard.wrap(four_units().cuda(), card="rtx3060", chunk=2, self_check=False, compile=False)
model(torch.zeros(4, 3, 32, 32, device="cuda")).sum().backward()
print("done")
"""


@pytest.mark.stand_in
def test_a_program_that_ends_with_its_backward_pass_does_not_abort():
    assert on_a_stand_in("-c", ENDS_ON_ONE_CORE, mode="dry").endswith("done\n")
