"""What one ATen call costs on a card: arithmetic, memory traffic, kernel launches and workspace."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from onecard.capture.specs import HALVES, is_channels_last, tensors_in
from onecard.capture.table import facts_of

aten = torch.ops.aten

_TENSOR_CORE_CHANNELS = 8  # their kernels take channels in multiples of this
_TILE = 64  # and compute this many output channels at once, wanted or not
_COUNTED_AS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}
_TENSORS_A_LAUNCH = 36  # in a multi-tensor kernel


class Work(NamedTuple):
    """What a card has to do. It can be added up, and multiplied by a count."""

    flops: float = 0  # in convolutions and matrix products, 2 for each multiply-add
    half_flops: float = 0  # as tensor cores do them, with the padding of narrow layers
    full_flops: float = 0  # likewise in float32
    traffic: float = 0  # bytes read and written on the card
    launches: float = 0
    copied: float = 0  # bytes to or from the host, for which computing waits

    def __add__(self, other: Any) -> "Work":
        return Work(*map(sum, zip(self, other, strict=True)))

    def __mul__(self, times: Any) -> "Work":
        return Work(*(each * times for each in self))


def total(works: list[Work]) -> Work:
    """Return the sum of some work."""
    return Work(*map(sum, zip(*works, strict=True)))


def cost_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[Work, int]:
    """Return a call's work, and the bytes of workspace that it takes while it runs."""
    name = op.overloadpacket.__name__
    if op.is_view or "empty" in name or op is aten._unsafe_view.default:
        return Work(), 0
    if op is aten.convolution.default:
        return _convolution(args[0], args[1], result, args[6], args[8], passes=1, bias_passes=2 * (args[2] is not None))
    if op is aten.convolution_backward.default:
        return _convolution(args[1], args[2], args[0], args[7], args[9], sum(args[10][:2]), bias_passes=args[10][2])
    read, written = tensors_in((args, kwargs)), tensors_in(result)
    if name.startswith(("_foreach_", "_fused_")):
        launches = math.ceil(len(args[0]) / _TENSORS_A_LAUNCH)
        return Work(traffic=sum(map(_bytes, read + (written or list(args[0])))), launches=launches), 0
    if not written:
        return Work(), 0
    if name == "keep_mask":  # drawn sample by sample
        return Work(traffic=result.nbytes, launches=len(result)), 0
    launches, passes = facts_of(name).launches, facts_of(name).passes
    if name == "native_batch_norm" and not args[5]:  # in eval mode it takes no moments
        passes = ()
    again = sum((times - 1) * _bytes(tensor) for times, tensor in zip(passes, read, strict=False))
    formula = flop_registry.get(_COUNTED_AS.get(op.overloadpacket, op.overloadpacket))
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    is_half = written[0].dtype in HALVES
    return Work(flops, flops * is_half, flops * (not is_half), sum(map(_bytes, read + written)) + again, launches), 0


def _bytes(tensor: Tensor) -> int:
    """Return the bytes that reading a tensor moves. An expanded one is read from the cache."""
    return tensor.itemsize * math.prod(side for side, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _convolution(
    x: Tensor, weight: Tensor, y: Tensor, transposed: bool, groups: int, passes: int, bias_passes: int
) -> tuple[Work, int]:
    """Return a convolution's work and workspace.

    `passes` counts the output and the two gradients, each of which is a kernel on all three tensors.

    cuDNN's tensor-core kernels want channels last, in multiples of 8, and its float32 kernels channels first.
    It copies any other operand into workspace, and a result back out of it.
    """
    is_half, operands = x.dtype in HALVES, (x, weight, y)
    flops = 2 * passes * weight.numel() * _positions(x if transposed else y)
    laid_out_last = any(is_channels_last(each) and not each.is_contiguous() for each in operands)
    if groups == x.shape[1] > 1:  # depthwise kernels exist for either layout
        copied = []
    elif is_half:
        copied = [
            each for each in operands if _padded(each) > each.nbytes or not (laid_out_last or is_channels_last(each))
        ]
    else:
        copied = [each for each in operands if laid_out_last and not each.is_contiguous()]
    workspace = sum(_padded(each) if is_half else each.nbytes for each in copied)
    traffic = sum(each.nbytes for each in (*operands, *copied)) + workspace
    launches = passes * (1 + len(copied)) + bool(bias_passes)
    if laid_out_last:  # PyTorch itself copies an input that is not
        strays = [each for each in operands if not is_channels_last(each)]
        workspace += sum(each.nbytes for each in strays)
        traffic += 2 * sum(each.nbytes for each in strays) // max(1, passes)
        launches += len(strays)
    if x.ndim == 5:  # cuDNN has been seen to take this much for volumes, in any layout
        workspace = max(workspace, sum(each.nbytes for each in operands))
    if x.dtype == torch.float64 and math.prod(weight.shape[2:]) > 1:  # PyTorch's own kernel unfolds the input
        workspace = x.itemsize * _positions(x if transposed else y) * weight[0].numel()
    issued = flops if groups > 1 else flops * _padding(y.shape[1], _TILE) * _padding(x.shape[1], _TENSOR_CORE_CHANNELS)
    traffic = passes * traffic + bias_passes * y.nbytes
    return Work(flops, issued * is_half, issued * (not is_half), traffic, launches), workspace


def _padded(tensor: Tensor) -> int:
    return round(tensor.nbytes * _padding(tensor.shape[1], _TENSOR_CORE_CHANNELS))


def _padding(channels: int, multiple: int) -> float:
    return 1 + -channels % multiple / max(1, channels)


def _positions(tensor: Tensor) -> int:
    return len(tensor) * math.prod(tensor.shape[2:])
