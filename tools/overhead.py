"""What the scheduled step costs the host for each operation, on a network so small that its kernels cost nothing.

python -m tools.overhead
"""

import statistics
import timeit

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import onecard

SAMPLES, LAYERS = 8, 50
SETTINGS = {
    "eager": ["memory.step=eager"],
    "scheduled": ["memory.step=scheduled", "memory.recompute_ops=0"],
    "in chunks of 1": ["memory.chunk=1", "memory.recompute_ops=0"],
    "and offloaded": ["memory.chunk=1", "memory.recompute_ops=0", "memory.offload=all"],
}


def loss(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).flatten(1).mean(1)


def measure(name: str, settings: list[str]) -> None:
    layers = [each for _ in range(LAYERS) for each in (nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2), nn.ReLU())]
    model, x = nn.Sequential(*layers), torch.randn(SAMPLES, 2, 8, 8)
    backward = onecard.Backward(model, loss, [x], torch.optim.SGD(model.parameters()), settings)
    backward(x)  # traces
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        backward(x)
    calls = sum(_is_outermost_call(event) for event in trace.events() or [])
    seconds = statistics.median(timeit.repeat(lambda: backward(x), number=1, repeat=15))
    print(f"{name:<16}{calls:>7,} calls{1e3 * seconds:>8.1f} ms{1e6 * seconds / calls:>7.1f} microseconds a call")


def _is_outermost_call(event: object) -> bool:
    names = [getattr(each, "name", "") for each in (event, getattr(event, "cpu_parent", None))]
    return [name.startswith("aten::") for name in names] == [True, False]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for item in SETTINGS.items():
        measure(*item)
