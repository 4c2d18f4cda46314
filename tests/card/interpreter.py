"""Has Triton's own interpreter run Inductor's kernels and PyTorch's own, straight on the stand-in's memory."""

import math

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tests.card.values import report_access

SAME_IN_NUMPY = "exp exp2 expm1 log log2 log1p sqrt tanh sin cos floor ceil trunc isnan isinf signbit fmod"
FUNCTIONS = {name: getattr(np, name) for name in SAME_IN_NUMPY.split()}
FUNCTIONS |= {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "erf": np.vectorize(math.erf),
    "nearbyint": np.rint,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
}
convert_float = interpreter._convert_float


def in_numpy(function):
    def call(*args):
        first = next(x for x in args if isinstance(x, tl.tensor))
        result = function(*(x.handle.data if isinstance(x, tl.tensor) else getattr(x, "value", x) for x in args))
        dtype = tl.int1 if result.dtype == bool else first.dtype
        result = result if result.dtype == bool else result.astype(first.handle.data.dtype)
        is_block = any(isinstance(x, tl.tensor) and x.type.is_block() for x in args)
        return tl.tensor(
            interpreter.TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype
        )

    return call


def rounding_to_nearest(data, source, target, mode):
    """The interpreter cuts bf16 off, where a card rounds it."""
    if {source, target} != {tl.float32, tl.bfloat16}:
        return convert_float(data, source, target, mode)
    if source == tl.bfloat16:
        return data.astype(np.uint32) << 16
    bits = np.ascontiguousarray(data, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def in_place(executor, args, kwargs):
    written = [x for name, x in zip(executor.arg_names, args, strict=False) if "out" in name]
    report_access(executor.fn.__name__, [getattr(x, "_tensor", x) for x in args], written)  # ConstTensorWrapper
    return args, kwargs


def install():
    for name, function in FUNCTIONS.items():
        setattr(libdevice, name, in_numpy(function))
    interpreter._convert_float = rounding_to_nearest
    interpreter.GridExecutor._init_args_hst = in_place
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
