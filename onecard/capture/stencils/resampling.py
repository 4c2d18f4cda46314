"""Interpolation, average pooling and padding with a map's own values, each forward or backward.

All are linear, and treat each axis by itself. So along an axis each is a sparse matrix, whose entries are called *taps*
here. Those are read off the op itself, by running it on a few signals of one axis. No formula for a mode, a scale or
`align_corners` is repeated here, where it could differ from PyTorch's.
"""

import copy
import re
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onecard._torch import no_dispatch_modes, no_modes
from onecard.capture.operators import Dispatched
from onecard.capture.pieces import Part, Span, entire
from onecard.capture.specs import CPU
from onecard.capture.stencils.base import Stencil, Tile, per_axis, with_rows

_MOST_PROBED = 2**25  # elements of the signals. An op that reaches so far that it needs more is not tiled.


class _Taps(NamedTuple):
    """Result row `targets[i]` gets `weights[i]` times input row `sources[i]`."""

    targets: Tensor
    sources: Tensor
    weights: Tensor


class _Local(NamedTuple):
    """What a tile does along one axis."""

    window: Span
    rows: Span
    taps: _Taps | None  # counted from the starts of those two. None if the op itself does the same on the window.


def of(operator: Dispatched) -> Stencil | None:
    """Return the stencil of a resizing, pooling or padding op, unless it is not linear along each axis."""
    is_linear = operator.inputs[0].dtype.is_floating_point and not operator.arguments.get("divisor_override")
    return Resampling(operator) if is_linear and not _may_take_a_shortcut(operator) else None


def _may_take_a_shortcut(operator: Dispatched) -> bool:
    """Some kernels ignore a given scale where a length stays or doubles, depending on the device and the other axes."""
    lengths = operator.inputs[0].shape, operator.outputs[0].shape  # type: ignore[union-attr]
    for name, axis in (("scales", -1), ("scales_w", -1), ("scales_h", -2), ("scales_d", -3)):
        if scale := operator.arguments.get(name):
            short, long = sorted(each[axis] for each in lengths)
            if long in (short, 2 * short) and scale not in (long / short, short / long):
                return True
    return False


class Resampling(Stencil):
    """Applies an op's taps to a window, or the op itself where that does the same."""

    reads = maps = (0,)

    def __init__(self, operator: Dispatched) -> None:
        self.operator, self.op, self.source = operator, operator.op, operator.inputs[0]
        self.arguments, self.result = operator.named(operator.inputs), operator.outputs[0]  # type: ignore[assignment]
        self.rank, self.is_summed = int(re.findall(r"(\d)d", operator.name)[0]), False
        self.wide = torch.promote_types(self.source.dtype, torch.float32)
        self._taps, self._local, self._on = cache(self._probed), cache(self._for_a_tile), cache(self._moved)

    def covers(self, axis: int) -> bool:
        # PyTorch's antialiasing is wrong on the CPU for a result of one column, which a tile might be.
        is_safe = "_aa" not in self.operator.name or (axis == self.result.ndim - 2 and self.result.shape[-1] > 1)
        return is_safe and super().covers(axis) and self._whole_taps(axis) is not None

    @cached_property
    def summed(self) -> Stencil:
        twin = copy.copy(self)
        twin.is_summed, twin.summed_results = True, (0,)
        twin._local, twin._on = cache(twin._for_a_tile), cache(twin._moved)
        return twin

    def _call(self, x: Tensor, shape: Sequence[int], left_alone: Collection[int]) -> Tensor:
        """Run the op for a result of this shape, with arguments that make it do nothing along some axes."""
        named, is_backward = dict(self.arguments), "grad_output" in self.arguments
        named |= {"grad_output": x, "self": None} if is_backward else {"self": x}
        if is_backward and "self" in self.arguments:  # which only gives the shape and the layout
            like = with_rows(self.result, dict(enumerate(map(entire, shape)))) if x.ndim == self.result.ndim else None
            named["self"] = like.with_dtype(x.dtype).empty(x.device) if like else x.new_empty(shape)
        named |= {"input_size": list(shape), "output_size": list((x.shape if is_backward else shape)[-self.rank :])}
        if "kernel_size" in named:
            named["stride"] = named["stride"] or named["kernel_size"]
            named |= {name: per_axis(named[name], self.rank) for name in ("kernel_size", "stride", "padding")}
        else:
            named["padding"] = list(named.get("padding", ()))
        for at in (x.ndim - axis for axis in left_alone):  # 1 for the last axis
            named["scales"] = named[f"scales_{'whd'[at - 1]}"] = None
            if "kernel_size" in named:
                named["kernel_size"][-at], named["stride"][-at], named["padding"][-at] = 1, 1, 0
            else:
                named["padding"][2 * at - 2 : 2 * at] = 0, 0
        return self.op(**{name: named[name] for name in self.arguments})

    def _whole_taps(self, axis: int) -> _Taps | None:
        return self._taps(axis - self.result.ndim, self.source.shape[axis], self.result.shape[axis])

    def _probed(self, axis: int, length: int, result_length: int) -> _Taps | None:
        """Find the taps along one axis by running the op on test signals.

        Signal k is 1 in every `period`-th row from k on. Once no result reads two of those, it shows their weights.

        The same signals times their rows' numbers then show which rows those are. `axis` counts from the end.
        """

        def along(signals: Tensor) -> Tensor:
            x = signals.view(1, -1, length, *[1] * (self.rank - 1)).expand(-1, -1, -1, *[2] * (self.rank - 1))
            shape = list((x := x.movedim(2, axis).contiguous()).shape)
            shape[axis] = result_length
            result = self._call(x, shape, [each for each in range(2, x.ndim) if each != x.ndim + axis])
            return result.movedim(axis, 2).reshape(len(signals), result_length, -1)[..., 0]

        with no_modes(), torch.autocast("cpu", enabled=False):
            rows, period = torch.arange(length, device=CPU), 4
            noise = (1000 * rows.double().sin()).sin().to(self.wide)
            expected = along(noise[None])[0]
            while period * max(length, result_length) <= _MOST_PROBED:
                combs = (rows % period == torch.arange(min(period, length), device=CPU)[:, None]).to(self.wide)
                weights, numbered = along(combs).T, along(combs.mul_(rows // period)).T
                targets, first = places = weights.nonzero(as_tuple=True)
                sources = (numbered[places] / weights[places]).round().long() * period + first
                taps = _Taps(targets, sources.clamp(0, length - 1), weights[places])
                found = torch.zeros_like(expected).index_add_(0, targets, noise[taps.sources] * taps.weights)
                if (found - expected).abs().max() <= 1000 * torch.finfo(self.wide).eps * weights.abs().sum(1).max():
                    return taps
                period *= 4
        return None

    def _for_a_tile(self, axis: int, part: Part) -> _Local:
        length = self.source.shape[axis]
        result_length = self.result.shape[axis]
        taps = self._whole_taps(axis)
        assert taps is not None
        with no_modes():
            window = part.of(length)
            rows = entire(result_length) if self.is_summed else part.of(result_length)
            places, own = (taps.sources, window) if self.is_summed else (taps.targets, rows)
            taps = _Taps(*(each[(places >= own.start) & (places < own.stop)] for each in taps))
            if not self.is_summed:
                sources = taps.sources.tolist() or [window.start]
                window = Span(length, min(sources), max(sources) + 1 - min(sources))
            taps = _Taps(taps.targets - rows.start, taps.sources - window.start, taps.weights)
            is_in_proportion = window.count * result_length == rows.count * length and "pad" not in self.operator.name
            if is_in_proportion and "kernel_size" not in self.arguments:  # as for `nearest` with a whole factor
                same = self._taps(axis - self.result.ndim, window.count, rows.count)
                if same is not None and all(map(torch.equal, _in_order(same), _in_order(taps))):
                    return _Local(window, rows, None)
            return _Local(window, rows, taps)

    def _moved(self, axis: int, part: Part, device: torch.device) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """Return a tile's taps on the card, without the targets or the weights if those change nothing."""
        _, rows, taps = self._local(axis, part)
        assert taps is not None
        with no_dispatch_modes():
            targets = None if taps.targets.tolist() == list(range(rows.count)) else taps.targets.to(device)
            weights = None if bool((taps.weights == 1).all()) else taps.weights.to(device)
            return targets, taps.sources.to(device), weights

    def window(self, read: int, axis: int, part: Part) -> Span:
        return self._local(axis, part).window

    def run(self, tile: Tile, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        """Compute a tile. The op itself does the axes without taps, and taps are applied where the map is smaller."""
        (x,), rows = tensors, {axis: self._local(axis, part).rows for axis, part in tile.items()}
        by_taps = [axis for axis in tile if self._local(axis, tile[axis]).taps]
        shape = with_rows(self.result, rows).shape
        is_left, is_shrinking = len(by_taps) < self.rank, self.result.numel < self.source.numel
        if is_left and is_shrinking:
            x = self._call(x, [x.shape[axis] if axis in by_taps else side for axis, side in enumerate(shape)], by_taps)
        for axis in by_taps:
            targets, sources, weights = self._on(axis, tile[axis], x.device)
            x = x.index_select(axis, sources)
            x = x if weights is None else x * weights.view(-1, *[1] * (x.ndim - 1 - axis))
            if targets is not None:
                total = x.new_zeros(*x.shape[:axis], shape[axis], *x.shape[axis + 1 :], dtype=self.wide)
                x = total.index_add_(axis, targets, x.to(self.wide))
        x = x.to(self.result.dtype)
        return self._call(x, shape, by_taps) if is_left and not is_shrinking else x


def _in_order(taps: _Taps) -> list[Tensor]:
    order = (taps.targets * 2**32 + taps.sources).argsort()
    return [each[order] for each in taps]
