"""CUDA's autocast rules for tensors on the CPU, so that any machine traces, counts and rounds as a card does.

The two devices' own rules differ: CUDA's widen softmax, sums, resizing and the other normalisations to float32,
and the CPU's widen padding and unpooling instead. The lists are those of `ATen/autocast_mode.h`.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onecard._torch import (
    DispatchKey,
    DispatchKeySet,
    excluding_keys,
    ops_registered_for,
    scoped_library,
    tree_leaves,
    tree_map_only,
)
from onecard.capture.miniature import cpu_as_card

IN_HALF = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose _cudnn_rnn einsum
    gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
""".split()  # noqa: SIM905
# These are given float32 as their `dtype`, unless the caller named one.
SUMMED_IN_FP32 = "cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum".split()  # noqa: SIM905
IN_THE_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
""".split()  # noqa: SIM905
REFUSED = "binary_cross_entropy"
# Every other operator that CUDA's autocast is registered for has its inputs cast to float32.

_CPU_KEY = DispatchKeySet(DispatchKey.AutocastCPU)
_lock, _installed = threading.Lock(), ExitStack()


def registered_for(device: str) -> list[str]:
    """Return the operators that PyTorch autocasts on `CUDA` or `CPU`, as in `sum.dim_IntList`."""
    names = ops_registered_for(f"Autocast{device}")
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


@contextmanager
def cuda_rules() -> Iterator[None]:
    """While this lasts, `torch.autocast("cpu")` follows CUDA's rules.

    They replace the CPU's in the dispatcher, so they also reach the calls that composite operators make. CUDA's switch
    is on too, and is obeyed, since a model may say `torch.autocast("cuda", enabled=False)`.
    """
    was_on = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    with _lock:
        if not cpu_as_card[0]:
            _install(_installed.enter_context(scoped_library("aten", "IMPL")))
        cpu_as_card[0] += 1
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", was_on)
        with _lock:
            cpu_as_card[0] -= 1
            if not cpu_as_card[0]:
                _installed.close()


def _install(library: torch.library.Library) -> None:
    kernels: dict[str, Callable[..., Any]] = dict.fromkeys(registered_for("CPU"), torch.library.fallthrough_kernel)
    for name in registered_for("CUDA"):
        packet, _, overload = name.partition(".")
        kernels[name] = partial(_call, getattr(getattr(torch.ops.aten, packet), overload or "default"), packet)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutocastCPU")


def _call(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    with excluding_keys(_CPU_KEY):
        if not torch.is_autocast_enabled("cuda"):
            return op(*args, **kwargs)
        if name == REFUSED:
            raise RuntimeError("CUDA's autocast refuses binary_cross_entropy. Use binary_cross_entropy_with_logits.")
        if name in SUMMED_IN_FP32:
            named = kwargs.get("dtype") or any(isinstance(each, torch.dtype) for each in args)
            return op(*args, **kwargs if named or not _is_eligible(args[0]) else kwargs | {"dtype": torch.float32})
        dtype = torch.get_autocast_dtype("cpu")
        given = [each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and _is_eligible(each)]
        if name not in IN_HALF and (name not in IN_THE_WIDEST or torch.float32 in given):
            dtype = torch.float32
        args, kwargs = tree_map_only(
            Tensor, lambda each: each.to(dtype) if _is_eligible(each) else each, (args, kwargs)
        )
        return op(*args, **kwargs)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64
