"""A mode that refuses what a card would round more coarsely than the published runs did."""

import re

from torch.utils._python_dispatch import TorchDispatchMode

from onecard.capture.specs import HALVES, tensors_in

# The kernels behind CUDA autocast's float32 list, forward and backward.
_IN_FP32 = re.compile(
    r"(native_(group|layer)_norm|_(log_)?softmax|softplus|(smooth_l1|mse|huber)_loss|nll_loss(2d)?(_forward)?"
    r"|binary_cross_entropy_with_logits|upsample_(nearest|linear|trilinear|bicubic)\dd)(_backward(_data)?)?"
    r"|exp|expm1|log|log1p|log2|log10|pow|rsqrt|reciprocal|cumsum|cumprod|prod|linalg_vector_norm|_cdist_forward"
)
_ATOMIC = re.compile(
    r"(upsample_(linear|bilinear|trilinear|bicubic)\dd|grid_sampler_\dd|(reflection|replication)_pad\dd"
    r"|_?adaptive_(avg|max)_pool\dd|max_pool3d_with_indices|avg_pool3d|_roi_align)_backward|(scatter|index)_add_?"
)


class Refused(Exception):
    pass


class Strict(TorchDispatchMode):
    """`calls` lists all that it has seen."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        is_half = any(each.dtype in HALVES for each in tensors_in(args))
        widens = name.endswith("softmax") and args[2]  # the kernel's own half_to_float
        accumulates = name.startswith("index_put") and len(args) > 3 and args[3]
        if is_half and _IN_FP32.fullmatch(name) and not widens:
            raise Refused(f"{name} is given half precision, and CUDA runs it in float32")
        if is_half and (_ATOMIC.fullmatch(name) or accumulates):
            raise Refused(f"{name} sums by atomic adds in half precision")
        result = op(*args, **(kwargs or {}))
        if made := tensors_in(result):
            self.calls.append((name, made[0].dtype, made[0].numel()))
        return result
