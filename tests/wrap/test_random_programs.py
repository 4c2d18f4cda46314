"""Random programs under random plans equal plain autograd in float64. Each run of operations gets another plan."""

import copy
import gc
import random

import pytest
import torch

import onecard
from onecard.planner.eager import Offloading
from onecard.planner.search import Planner
from onecard.runtime.compilation import Compilation
from onecard.runtime.executor import Executable, Execution
from onecard.step.driver import Driver
from onecard.step.guest_backend import GuestBackend
from onecard.step.plans import Plans
from tests.helpers import gradients_of, quick_only
from tests.wrap.programs import LOOPS, SIDE, Program, random_strategy


def results_of(model, loops, x):
    random.seed(0), torch.manual_seed(0)
    found = {}
    for step, loop in enumerate(loops):
        leaf = (x + step).requires_grad_()
        found |= {f"result {step}": loop(model, leaf).detach().clone(), f"input {step}": leaf.grad}
    return found | gradients_of(model) | dict(model.named_buffers()) | {"next draw": torch.rand(1, device=x.device)}


@pytest.fixture(autouse=True)
def _with_earlier_programs_frozen(freeze=gc.freeze):
    """Thousands of them fill the caches, which every retry's collection would go through."""
    gc.collect()
    freeze()


@pytest.mark.parametrize("seed", quick_only(range(1500), *range(100), 562, 763, 1465))
def test_a_random_program_under_random_plans(seed, monkeypatch):
    """A fused step runs as its parts, which tries the planner's side of fusing at no cost."""
    monkeypatch.setattr(Executable, "compilation", lambda *_: Compilation([], []))
    assert_exact(seed, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(1500, 1520))
def test_a_random_program_with_compiled_kernels(seed, monkeypatch):
    assert_exact(seed, monkeypatch)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", quick_only(range(2000, 2400), *range(2000, 2012)))
def test_a_random_program_on_a_card(seed, monkeypatch):
    monkeypatch.setattr(Executable, "compilation", lambda *_: Compilation([], []))
    assert_exact(seed, monkeypatch, "cuda")


@pytest.mark.cuda
@pytest.mark.full
@pytest.mark.parametrize("seed", range(2400, 2420))
def test_a_random_program_with_triton_s_kernels(seed, monkeypatch):
    assert_exact(seed, monkeypatch, "cuda")


@pytest.mark.parametrize("seed", quick_only(range(3000, 3500), *range(3000, 3030), 3389))
def test_a_random_program_that_writes_raises_and_runs_out_of_memory(seed, monkeypatch):
    assert_exact_in_trouble(seed, monkeypatch, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", quick_only(range(4000, 4150), *range(4000, 4006)))
def test_such_a_program_on_a_card(seed, monkeypatch):
    assert_exact_in_trouble(seed, monkeypatch, "cuda")


@pytest.mark.parametrize("seed", quick_only(range(5000, 5500), *range(5000, 5040)))
def test_a_random_program_whose_calls_offload_or_are_scheduled(seed, monkeypatch):
    assert_exact_in_any_way(seed, monkeypatch, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", quick_only(range(6000, 6150), *range(6000, 6008)))
def test_such_calls_on_a_card(seed, monkeypatch):
    assert_exact_in_any_way(seed, monkeypatch, "cuda")


def assert_exact_in_any_way(seed, monkeypatch, device):
    rng = random.Random(seed)

    def any_way(self, sizes, shapes, fixed, may_hook):
        offloading, room = Offloading(excess=rng.choice([0, 10**4, 10**6])), rng.choice([0, 10**4, 10**5])
        return self._offloading(offloading, room) if may_hook and rng.random() < 0.8 else None

    monkeypatch.setattr(Executable, "compilation", lambda *_: Compilation([], []))
    monkeypatch.setattr(Driver, "_eager_way", any_way)
    assert_exact(seed, monkeypatch, device, is_unruly=True)


def assert_exact_in_trouble(seed, monkeypatch, device):
    """One allocation in thirty fails. So does a graph's first turn, at times, which only a new plan gets past."""
    rng, with_room, take_turn = random.Random(seed), GuestBackend.with_room, Execution._take_turn

    def fail(chance):
        if rng.random() < chance:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def unreliable(self, function, *args):
        chances = [0, 1 / 30]
        return with_room(self, lambda: (fail(chances.pop()), function(*args))[1])

    def may_not_start(self, chunk, index):
        fail(0.2 * (not vars(self).get("has_begun")))
        self.has_begun = True
        take_turn(self, chunk, index)

    monkeypatch.setattr(Executable, "compilation", lambda *_: Compilation([], []))
    monkeypatch.setattr(GuestBackend, "with_room", unreliable)
    monkeypatch.setattr(Execution, "_take_turn", may_not_start)
    monkeypatch.setattr(
        Driver, "tighten", lambda self, news: vars(self.backend).update(plans=Plans(self.device)) or True
    )
    monkeypatch.setattr("onecard.runtime.executor.SMALL", 0)
    assert_exact(seed, monkeypatch, device, is_unruly=True)


def assert_exact(seed, monkeypatch, device="cpu", is_unruly=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    without = ("through numpy", "complex") if device == "cuda" else ()  # the stand-in has no Fourier transform
    plain, loops = Program(rng, without, is_unruly).to(device, torch.float64), rng.choices(LOOPS, k=2)
    x = torch.randn(rng.choice([3, 4, 5]), 3, SIDE, SIDE, dtype=torch.float64).to(device)
    recompute = rng.choice(["auto", "auto", "all"])
    ours = onecard.wrap(copy.deepcopy(plain), step="scheduled", recompute=recompute, self_check=False)
    fixed = rng.choice([None, random_strategy(rng)])
    monkeypatch.setattr(Planner, "plan", lambda self, limits, hint: self.placed(fixed or random_strategy(rng), limits))
    print([each.name for each in plain.body], [each.__name__ for each in loops], fixed)
    try:
        expected = results_of(plain, loops, x)
    except RuntimeError as error:  # as for a second derivative that PyTorch lacks
        with pytest.raises(RuntimeError, match=str(error)[:20]):
            results_of(ours, loops, x)
        return
    torch.testing.assert_close(results_of(ours, loops, x), expected, rtol=1e-8, atol=1e-9)
