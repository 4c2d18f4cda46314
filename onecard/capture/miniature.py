"""Running a call in miniature, to learn what fake tensors get wrong: the dtypes that a kernel takes, and its layouts.

    log_sigmoid_forward(float32[64, 100] with strides (1, 64))
    runs on float32[4, 6] with strides (1, 4), and on the CPU its result is contiguous.

This happens once for each signature, on the call's own device, with zeros for values.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from onecard._torch import kernels_only, tree_leaves, tree_map
from onecard.capture.operators import Dispatched
from onecard.capture.specs import TensorSpec, dense, resized, spec_of

cpu_as_card = [0]  # how many callers have the CPU stand for a card, which has kernels that the CPU lacks


def real_results(call: Dispatched, numbers: Sequence[Any]) -> Sequence[Any] | None:
    """Return the specs that a call's kernel gives its results, or None if it refuses the dtypes.

    `call.outputs` has what fake tensors say, which stands wherever the miniature shows nothing.
    """
    dtypes = {each.dtype for each in call.inputs}
    if call.name == "convolution" and len(dtypes) > 1:  # which fake tensors let pass in torch 2.11
        return None
    is_tuned = call.op.overloadpacket in flop_registry and all(each.is_floating_point for each in dtypes)  # by size
    given = {each for each in tree_leaves(call.arguments) if type(each) is int and each > 3}
    # A fault on a card ends the process, and a kernel that has no rule might trust its indices or its sizes.
    is_safe = call.axes or not (given or len(dtypes) > 1 or "backward" in call.name or call.op.namespace != "aten")
    if is_tuned or not is_safe or not all(each.numel for each in call.inputs):
        return call.outputs
    sizes = sorted(given | {side for each in call.inputs for side in each.shape if side > 3})

    def shrunk(each: Any) -> Any:
        """Make a size small and even, in the same order. A resizing takes a scale of 0 from the sizes."""
        if type(each) is int and each in sizes:
            return min(each, 4 + 2 * sizes.index(each), 10)
        return 0.0 if type(each) is float else each

    def zeros(like: TensorSpec) -> Tensor:
        small = resized(dense(like), tuple(map(shrunk, like.shape)))
        stride = [step and own for step, own in zip(like.stride, small.stride, strict=True)]
        return small.empty().zero_().as_strided(small.shape, stride)

    arguments = {
        name: each if name.startswith("dim") else tree_map(shrunk, each) for name, each in call.arguments.items()
    }
    function = Dispatched(call.op, arguments, call.positional, (), ()).function(None, {})
    try:
        with kernels_only():
            made = function(*map(zeros, call.inputs), *(type(each)(1) for each in numbers))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # most often the small sizes do not agree with one another
        return None if re.search("NotImplemented|type|support", repr(error)) and not cpu_as_card[0] else call.outputs
    made = made if isinstance(made, tuple | list) else [made]
    return list(map(_enlarged, made, call.outputs)) if len(made) == len(call.outputs) else call.outputs


def _enlarged(small: Any, like: TensorSpec | None) -> TensorSpec | None:
    """Give a result its full size, unless an axis has shrunk to one position and hides its place in memory."""
    if like and like.numel and small is not None and [n > 1 for n in small.shape] == [n > 1 for n in like.shape]:
        return resized(spec_of(small), like.shape)
    return like
