"""How long a step would take: the host's measured time, and the real order of launches, copies and waits.

Each kernel is priced by its arithmetic and bytes. It is one ruler for any program, and it knows nothing of onecard.
"""

import ctypes
import math
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tests.card import values
from tests.card.driver import counters
from tests.card.driver import library as driver

aten = torch.ops.aten
# FLOP/s in half precision and in fp32, and bytes a second in memory and to the host. They are the makers' peaks.
CARDS = {
    "rtx3060": (25.5e12, 12.7e12, 360e9, 24e9),
    "rtx3060-8GB": (25.5e12, 12.7e12, 240e9, 24e9),
    "rtx4070": (58.3e12, 29.1e12, 504e9, 24e9),
}
# BatchNorm reads its maps more than once.
PASSES = {
    "cudnn_batch_norm": 1.5,
    "cudnn_batch_norm_backward": 5 / 3,
    "native_batch_norm": 1.5,
    "native_batch_norm_backward": 5 / 3,
}


class Simulated(NamedTuple):
    """The seconds of one step."""

    step: float
    host: float  # in which the host is busy
    kernels: float


def traffic(*tree):
    return sum(min(x.nbytes, values.extent(x)[1]) for x in tree_leaves(tree) if values.on_card(x))


def flops(op, args, kwargs, result):
    if op.overloadpacket is aten.cudnn_convolution_transpose:
        return 2 * args[0].numel() * math.prod(args[1].shape[1:])
    if op.__name__.startswith(("cudnn_convolution.", "_conv_depthwise", "conv_depthwise")):
        return 2 * result.numel() * math.prod(args[1].shape[1:])
    if op.overloadpacket is aten.convolution_backward:
        return 2 * args[1 if args[7] else 0].numel() * math.prod(args[2].shape[1:]) * sum(args[10][:2])
    formula = flop_registry.get(op.overloadpacket)
    return formula(*args, **{key: x for key, x in kwargs.items() if key != "out"}, out_val=result) if formula else 0


def priced(step, rates):
    """Run the step once, and return the seconds of each launch."""
    half, full, bandwidth, _ = rates
    first, seconds, run = counters.launches, [], CachingAutotuner.run

    def charge(amount):
        if (new := counters.launches - first - len(seconds)) > 0:
            seconds.extend([amount / new] * new)

    def observe(op, args, kwargs, result):
        name, returned = op.__name__.split(".")[0], {id(x) for x in tree_leaves(result)}
        is_filled = name in ("copy_", "fill_", "zero_") or "out" in kwargs
        read = [x for x in tree_leaves((args, kwargs)) if not (is_filled and id(x) in returned)]
        rate = half if any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in args) else full
        charge(flops(op, args, kwargs, result) / rate + traffic(read, result) * PASSES.get(name, 1) / bandwidth)

    def run_triton(kernel, *args, **kwargs):
        result = run(kernel, *args, **kwargs)
        charge(traffic(args) / bandwidth)
        return result

    values.install()
    try:
        with patch.object(values, "observers", [observe]), patch.object(CachingAutotuner, "run", run_triton):
            step()
    finally:
        values.uninstall()
    charge(0)
    return seconds


def simulate(step, rates, steps=3):
    """Return the quickest of some steps, in dry mode. Warm `step` up first: all must launch the same kernels."""
    seconds, marks = priced(step, rates), []
    driver.standin_timeline((ctypes.c_double * len(seconds))(*seconds), len(seconds), rates[3])
    try:
        for _ in range(steps + 1):
            step()
            driver.standin_times(times := (ctypes.c_double * 2)())
            marks.append((*times, counters.launches))
    finally:
        driver.standin_timeline(None, 0, 0)
    whole, host, launches = torch.tensor(marks, dtype=torch.float64).diff(dim=0).T.tolist()
    assert set(launches) == {len(seconds)}, f"the steps differ: {len(seconds)} launches, then {launches}"
    return Simulated(min(whole), min(host), sum(seconds))
