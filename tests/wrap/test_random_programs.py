"""Random programs under random plans equal plain autograd in float64. Each run of operations gets another plan."""

import copy
import random

import pytest
import torch

import onecard
from onecard.planner.search import Planner
from onecard.runtime.compilation import Compilation
from onecard.runtime.executor import Executable
from tests.helpers import gradients_of, quick_only
from tests.wrap.programs import LOOPS, SIDE, Program, random_strategy


def results_of(model, loops, x):
    random.seed(0), torch.manual_seed(0)
    found = {}
    for step, loop in enumerate(loops):
        leaf = (x + step).requires_grad_()
        found |= {f"result {step}": loop(model, leaf).detach().clone(), f"input {step}": leaf.grad}
    return found | gradients_of(model) | dict(model.named_buffers()) | {"next draw": torch.rand(1, device=x.device)}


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


def assert_exact(seed, monkeypatch, device="cpu"):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    without = ("through numpy", "complex") if device == "cuda" else ()  # the stand-in has no Fourier transform
    plain, loops = Program(rng, without).to(device, torch.float64), rng.choices(LOOPS, k=2)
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
