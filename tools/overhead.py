"""What the engine costs the host, on one core: recording, planning, and a whole wrapped step.

python -m tools.overhead [recording] [planning] [step] [plain] [fused]
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import resnet50

import onecard
from onecard.capture.builder import Backend
from onecard.capture.graph import extract
from onecard.capture.modes import recording
from onecard.capture.recorder import Session
from onecard.capture.specs import CPU
from onecard.messages import gib
from onecard.planner.search import Planner
from onecard.step.backend import ScheduledBackend


class PassingOn(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def step(model: nn.Module, x: Tensor) -> None:
    model(x).square().mean().backward()
    model.zero_grad()


def in_alternation(rounds: int, *functions: Callable[[], object]) -> list[float]:
    """Return each one's median seconds, after a round that warms up."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(1 + rounds):
        for function, own in zip(functions, seconds, strict=True):
            began = time.process_time()
            function()
            own.append(time.process_time() - began)
    return [statistics.median(own[1:]) for own in seconds]


def measure_recording() -> None:
    """On tensors so small that their kernels cost next to nothing. It includes describing the graph and hashing it."""
    layers = [each for _ in range(50) for each in (nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), nn.ReLU())]
    model, x, backend = nn.Sequential(*layers), torch.randn(2, 2, 2, 2), Backend(CPU)
    operations = []

    def passed_on() -> None:
        with PassingOn():
            step(model, x)

    def recorded() -> None:
        with recording(session := Session(backend)):
            gradients: Any = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        hash(extract([], [each.lazy_storage.value for each in gradients], [], None).graph)
        operations.append(session.recorded)

    passing, ours = in_alternation(60, passed_on, recorded)
    print(
        f"Recording a step takes {ours / passing:.2f} times as long as running it under a mode that passes operations "
        f"on: {1e6 * ours / operations[-1]:.0f} microseconds for each of {operations[-1]:,}."
    )


def measure_planning() -> None:
    """All of a step's plans, forward and backward."""
    model, plan, seconds = onecard.wrap(resnet50(), card="4GB"), Planner.plan, [0.0]

    def timed(self: Planner, *arguments: Any) -> Any:
        began = time.process_time()
        found = plan(Planner(self.flow.graph, self.options), *arguments)
        seconds[0] += time.process_time() - began
        return found

    for side in (224, 208):
        with patch.object(Planner, "plan", timed):
            step(model, torch.randn(64, 3, side, side))
        print(f"Planning ResNet-50 at 64 x {side} x {side} on 4GB takes {seconds.pop():.1f} s.")
        seconds.append(0.0)


def compare(what: str, rounds: int, x: Tensor) -> None:
    plain = resnet50()
    wrapped = onecard.wrap(copy.deepcopy(plain), card="4GB")
    theirs, ours = in_alternation(rounds, lambda: step(plain, x), lambda: step(wrapped, x))
    print(f"{what}, a wrapped ResNet-50 step takes {ours / theirs:.2f} times the plain one's {theirs:.3g} s.")


def counted_and_measured(wrapped_step: Callable[[], object]) -> tuple[int, int]:
    """Return a step's peak beside what is fixed: as its plans count it, and as the CPU's allocator sees it."""
    counts, run = [], ScheduledBackend.run

    def noted(self: ScheduledBackend, *arguments: Any) -> None:
        run(self, *arguments)
        counts.append(self.latest.plan.now.card)  # type: ignore[union-attr]

    with patch.object(ScheduledBackend, "run", noted), torch.profiler.profile(profile_memory=True) as profile:
        wrapped_step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]  # type: ignore[union-attr]
    return max(counts), max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def compare_with_torch_compile() -> None:
    plain, x = resnet50().to(memory_format=torch.channels_last), torch.randn(32, 3, 224, 224)  # type: ignore[call-overload]
    x, models = x.contiguous(memory_format=torch.channels_last), {"plain": plain}
    models["torch.compile"] = torch.compile(copy.deepcopy(plain))  # type: ignore[assignment]
    models["fused on 2GB"] = ours = onecard.wrap(copy.deepcopy(plain), card="2GB", compile=True)
    seconds = in_alternation(5, *(partial(step, model, x) for model in models.values()))
    print("At 32 x 224 x 224:", ", ".join(f"{name} {each:.2f} s" for name, each in zip(models, seconds, strict=True)))
    print("Its tensors: {} counted, {} measured.".format(*map(gib, counted_and_measured(partial(step, ours, x)))))


MEASURES: dict[str, Callable[[], None]] = {
    "recording": measure_recording,
    "planning": measure_planning,
    "step": lambda: compare("At 64 x 224 x 224 on 4GB", 3, torch.randn(64, 3, 224, 224)),
    "plain": lambda: compare("At 2 x 64 x 64, which fits", 30, torch.randn(2, 3, 64, 64)),
    "fused": compare_with_torch_compile,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or MEASURES:
        MEASURES[name]()
