"""Keeping inference within a budget, by counting it on fake tensors in more and more bands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from onecard.memory.counter import Counter, allocated
from onecard.memory.fakes import CPU, FakeMode, fake_inputs, fake_model
from onecard.memory.precision import Precision
from onecard.models.bands import banded_parts, set_bands
from onecard.step_types import Inputs, tensors_in

_BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_GAIN = 0.97  # more bands than this helps would only repeat their margins


class BandPlanner:
    """`room` is the bytes for inputs and activations, or None for no limit."""

    def __init__(
        self,
        model: nn.Module,
        infer: Callable[[nn.Module, Inputs], Any],
        precision: Precision,
        room: int | None,
        exact: bool = True,
    ) -> None:
        self.infer, self.precision, self.room = infer, precision, room
        self.mode = FakeMode()
        self.model = fake_model(model, precision, self.mode).eval()
        parts = banded_parts(model)
        self.is_exact = all(part.bands_are_exact for part in parts)
        self.may_band = room is not None and bool(parts) and (self.is_exact or not exact)
        self._plans: dict[tuple[torch.Size, ...], tuple[int, int]] = {}
        self._fits_whole = 0  # inputs of this many bytes are known to

    def bands_for(self, inputs: Inputs) -> int:
        """Quick for a data set of many sizes, since most are far from the limit."""
        size = sum(tensor.nbytes for tensor in tensors_in(inputs))
        if not self.may_band or size <= self._fits_whole:
            return 1
        bands, peak = self.plan(inputs)
        if bands == 1 and self.room:
            self._fits_whole = max(self._fits_whole, int(0.9 * size * self.room / peak))
        return bands

    def plan(self, inputs: Inputs) -> tuple[int, int]:
        """The fewest bands that fit, or else those that come nearest, and the peak with them."""
        key = tuple(tensor.shape for tensor in tensors_in(inputs))
        if key not in self._plans:
            best = 1, self._peak(inputs, 1)
            for bands in _BANDS[1:] if self.may_band else ():
                if best[1] <= (self.room or 0) or (peak := self._peak(inputs, bands)) > _LEAST_GAIN * best[1]:
                    break
                best = bands, peak
            self._plans[key] = best
        return self._plans[key]

    def _peak(self, inputs: Inputs, bands: int) -> int:
        set_bands(self.model, bands)
        with self.mode, Counter() as counter, torch.no_grad(), self.precision.autocast(CPU):
            self.infer(self.model, fake_inputs(inputs, self.precision))
        return counter.peak


def weight_bytes(model: nn.Module) -> int:
    return sum(allocated(tensor.nbytes) for tensor in [*model.parameters(), *model.buffers()])
