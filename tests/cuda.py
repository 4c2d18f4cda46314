"""What a CUDA card would do or refuse, for machines that have none. It is written from PyTorch's source."""

import contextlib
import copy
import re
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onecard.step_types import tensors_in

aten = torch.ops.aten
HALVES = {torch.float16, torch.bfloat16}
needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")

# How each library says it, as in its source or its users' reports.
OUT_OF_MEMORY = {
    "allocator": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB."),
    "driver": lambda: torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later."),
    "cuDNN engine": lambda: RuntimeError("GET was unable to find an engine to execute this computation"),
    "cuDNN algorithm": lambda: RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
    "cuDNN handle": lambda: RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    "cuBLAS": lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "cuBLAS start": lambda: RuntimeError(
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
    ),
    "cuDNN start": lambda: RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"),
}

# The kernels behind CUDA autocast's float32 list, forward and backward.
_IN_FP32 = re.compile(
    r"(native_(group|layer)_norm|_(log_)?softmax|softplus|(smooth_l1|mse|huber)_loss|nll_loss(2d)?(_forward)?"
    r"|binary_cross_entropy_with_logits|upsample_(nearest|linear|trilinear|bicubic)\dd)(_backward(_data)?)?"
    r"|exp|expm1|log|log1p|log2|log10|pow|rsqrt|reciprocal|cumsum|cumprod|prod|linalg_vector_norm|_cdist_forward"
)
_ONE_DTYPE = re.compile(
    r"convolution(_backward)?|mm|addmm|bmm|baddbmm|mv|dot|native_(group|layer)_norm|scatter(_add)?_?|index_(add|put)_?"
    r"|lerp_?|max_pool2d_with_indices_backward|grid_sampler_\dd|_softmax_backward_data"
)
_ATOMIC = re.compile(
    r"(upsample_(linear|bilinear|trilinear|bicubic)\dd|grid_sampler_\dd|(reflection|replication)_pad\dd"
    r"|_?adaptive_(avg|max)_pool\dd|max_pool3d_with_indices|avg_pool3d|_roi_align)_backward|(scatter|index)_add_?"
)


class Refused(Exception):
    pass


class Strict(TorchDispatchMode):
    """Raises for a call that a card would refuse, or would round more coarsely than the CPU. `calls` lists them all."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, floats = op.overloadpacket.__name__, [each for each in tensors_in(args) if each.is_floating_point()]
        dtypes = {each.dtype for each in floats}
        widens = name.endswith("softmax") and args[2]  # the kernel's own half_to_float
        accumulates = name.startswith("index_put") and len(args) > 3 and args[3]
        if dtypes & HALVES and _IN_FP32.fullmatch(name) and not widens:
            raise Refused(f"{name} is given half precision, and CUDA runs it in float32")
        if dtypes & HALVES and (_ATOMIC.fullmatch(name) or accumulates):
            raise Refused(f"{name} sums by atomic adds in half precision")
        if len(dtypes) > 1 and _ONE_DTYPE.fullmatch(name):
            raise Refused(f"{name} is given mixed dtypes")
        if "batch_norm" in name and len({each.dtype for each in floats if each.ndim > 1}) > 1:
            raise Refused(f"{name} is given mixed dtypes")
        if "group_norm" in name and floats[0].is_cuda and not floats[name.endswith("backward")].is_contiguous():
            raise Refused(f"{name} is given channels last")
        result = op(*args, **(kwargs or {}))
        if made := tensors_in(result):
            self.calls.append((name, made[0].dtype, made[0].numel()))
        return result


class SyncKernels(TorchDispatchMode):
    """SyncBatchNorm's CUDA kernels, which have no CPU or fake form: their formulas, and what they assume."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kernel = getattr(self, op.overloadpacket.__name__, None) if "batch_norm" in op.name() else None
        if kernel is None:
            return op(*args, **(kwargs or {}))
        self.used.add(kernel.__name__)
        maps = [each for each in tensors_in(args) if each.ndim > 1]
        wide, shape = torch.promote_types(maps[0].dtype, torch.float32), (-1, *[1] * (maps[0].ndim - 2))
        layouts = {
            tuple(step for step, side in zip(each.stride(), each.shape, strict=True) if side > 1) for each in maps
        }
        assert len(layouts) == len({each.dtype for each in maps}) == 1
        vectors = [each for each in tensors_in(args) if each.ndim == 1 and each.is_floating_point()]
        assert all(each.dtype == wide and each.is_contiguous() for each in vectors)
        self.axes, self.dtype = [0, *range(2, maps[0].ndim)], maps[0].dtype

        def widened(each):
            if not torch.is_tensor(each) or not each.is_floating_point():
                return each
            return each.to(wide) if each.ndim > 1 else each.view(shape)

        return kernel(*map(widened, args))

    def batch_norm_update_stats(self, x, running_mean, running_var, momentum):
        return x.mean(self.axes), x.var(self.axes, correction=0)

    def batch_norm_elemt(self, x, weight, bias, mean, invstd, eps):
        return ((x - mean) * invstd * (1 if weight is None else weight) + (0 if bias is None else bias)).to(self.dtype)

    def batch_norm_backward_reduce(self, dy, x, mean, invstd, weight, *wanted):
        assert weight is not None  # or the channels-last kernel returns no gradients for the parameters
        sum_dy, sum_dy_xmu = dy.sum(self.axes), (dy * (x - mean)).sum(self.axes)
        return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd.flatten(), sum_dy.clone()

    def batch_norm_backward_elemt(self, dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
        assert count.dtype == torch.int32
        inner = dy - sum_dy / count.sum() - (x - mean) * invstd * invstd * sum_dy_xmu / count.sum()
        return (inner * invstd * (1 if weight is None else weight)).to(self.dtype)


def fake_like(tensor, device):
    """Call this under a FakeTensorMode."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def fake_copy(model, mode, device):
    with mode:
        stand_ins = {id(each): fake_like(each, device) for each in model.buffers()}
        for each in model.parameters():
            stand_ins[id(each)] = torch.nn.Parameter(fake_like(each, device), each.requires_grad)
    return copy.deepcopy(model, stand_ins)


@contextlib.contextmanager
def cuda_autocast(half):
    """PyTorch's own, which `torch.autocast` would switch off without a GPU."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", half)
    torch.set_autocast_enabled("cuda", True)
    try:
        with torch.autocast("cpu", enabled=False, cache_enabled=False):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", dtype)


@contextlib.contextmanager
def inductor_for_a_card():
    """Let Inductor write Triton code for an RTX 3060 that is not there. It cannot be built or run."""
    card = SimpleNamespace(
        name="RTX 3060",
        major=8,
        minor=6,
        multi_processor_count=28,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=1536,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=12 * 2**30,
    )
    answers = {
        "torch.cuda.get_device_properties": card,
        "torch.cuda.get_device_capability": (8, 6),
        "torch.cuda.current_device": 0,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": card,
        "torch._dynamo.device_interface.CudaInterface.raise_if_triton_unavailable": None,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "",
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(name, lambda *_, answer=answer: answer))
        yield
