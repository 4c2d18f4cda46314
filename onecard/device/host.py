"""How quick this machine's CPU is at what a step asks of it: running Python, and PyTorch's dispatcher."""

import platform
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch.nn import functional as F

from onecard._torch import FakeTensorMode
from onecard.capture.builder import Backend
from onecard.capture.graph import extract
from onecard.capture.modes import recording
from onecard.capture.origins import forget_origins
from onecard.capture.recorder import Session
from onecard.capture.specs import CPU
from onecard.device.cache import kept

_LAYERS, _ROUNDS = 24, 24
# A real step takes this much longer for each operation than the best round here, as measured on the stand-in card for
# the presets. It misses the CPU's caches, runs its modules' Python, and has its backward pass in another thread.
_IN_A_REAL_STEP = 1.8


@cache
def recording_seconds() -> float:
    """Return the time that recording one operation takes here. It is measured once, and kept in the cache."""
    return kept("hosts", (platform.node(), platform.python_version()), _measured_seconds)


def _measured_seconds() -> float:
    with FakeTensorMode():  # without a GPU, torch 2.11 crashes once the first thread to enter this has ended
        pass
    # A new thread has none of the caller's modes, autocast or default device. Anomaly detection holds for all threads.
    with ThreadPoolExecutor(1) as thread, torch.autograd.set_detect_anomaly(False):
        seconds = min(thread.map(_record_a_step, range(_ROUNDS)))
    forget_origins()
    return float(f"{_IN_A_REAL_STEP * seconds:.2g}")


def _record_a_step(_: int) -> float:
    """Return the seconds for each operation of a small network's forward and backward pass."""
    x, one = torch.ones(2, 2, 2, 2, dtype=torch.float32), torch.ones(2, dtype=torch.float32)
    layers = [[each.clone().requires_grad_() for each in (x[..., :1, :1], one, one)] for _ in range(_LAYERS)]
    statistics = [(one.clone(), one.clone()) for _ in layers]
    began = time.perf_counter()
    with recording(session := Session(Backend(CPU))):
        for (kernel, gain, bias), running in zip(layers, statistics, strict=True):
            x = F.batch_norm(F.conv2d(x, kernel), *running, gain, bias, training=True).relu()
        gradients: Any = torch.autograd.grad(x.sum(), [each for layer in layers for each in layer])
    hash(extract([], [each.lazy_storage.value for each in gradients], [], None).graph)
    return (time.perf_counter() - began) / session.recorded
