"""What a run measures of itself, step by step, and how that compares with its plan."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onecard.device.measuring import wait_for
from onecard.messages import gib, log, notice
from onecard.trainer.device import device_name, peak_memory
from onecard.trainer.plan import RunPlan

NAMES = ("step_seconds", "data_seconds", "peak_memory_bytes")
_COMPARED_AFTER = 5  # steps
_LONG_WAIT = 0.2  # of a step's time


class Gauges:
    """Measures each step's time and memory, and prints them beside the plan's after the first few steps."""

    def __init__(self, plan: RunPlan, device: torch.device, processes: int) -> None:
        self.plan, self.device, self.processes = plan, device, processes
        self._seconds: dict[str, float] = {}
        self._first: list[dict[str, float]] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Time the code in this context, until the device has finished it, as the metric `name`."""
        began = time.perf_counter()
        yield
        wait_for(self.device)
        self._seconds[name] = time.perf_counter() - began

    def read(self, is_last: bool) -> dict[str, float]:
        """Return the latest step's times and the peak memory. `is_last` says that the run ends with this step."""
        reading = self._seconds | {"peak_memory_bytes": peak_memory(self.device)}
        if len(self._first) < _COMPARED_AFTER:
            self._first.append(reading)
            if is_last or len(self._first) == _COMPARED_AFTER:
                self._compare(self._first[1:] or self._first)  # the very first traces, and loads kernels
        return reading

    def _compare(self, readings: list[dict[str, float]]) -> None:
        plan, peak = self.plan, gib(peak_memory(self.device))
        step, wait = (statistics.median(each[name] for each in readings) for name in NAMES[:2])
        counted = max(plan.train_peak, plan.validation.peak)
        memory = f"{peak} for the whole process (tensors planned: {gib(counted + plan.host)})"
        if self.device.type == "cuda":
            reserved = gib(torch.cuda.max_memory_reserved(self.device))
            memory = f"{peak} allocated (planned: {gib(counted)}), {reserved} reserved (planned: {gib(plan.reserved)})"
        planned = f"{plan.seconds / self.processes:.2g} s on {plan.card_in_words()}"
        log.info(f"Measured on {device_name(self.device)}: {step:.3g} s a step (planned: {planned}), {memory}.")
        if len(readings) > 1 and wait > max(_LONG_WAIT * step, 0.1):
            notice(f"Each step also waits {wait:.2g} s for its data. Raise data.workers.")
