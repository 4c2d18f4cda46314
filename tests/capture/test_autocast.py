"""CUDA's autocast rules on the CPU."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from onecard.capture.specs import CPU
from onecard.device import autocast
from onecard.device.precision import Precision
from onecard.models.numerics import bilinear

BF16 = Precision("bf16")
# Of a half-precision map [2, 4, 4, 4] and a float32 vector [4].
CALLS = {
    "convolution": lambda x, w: F.conv2d(x.float(), w.view(1, 4, 1, 1), padding="same"),
    "linear": lambda x, w: F.linear(x, w[None]),
    "group norm": lambda x, w: F.group_norm(x, 2, w, w),
    "layer norm": lambda x, w: F.layer_norm(x, [4], w),
    "softmax": lambda x, w: x.softmax(1),
    "softmax as asked": lambda x, w: x.softmax(1, dtype=x.dtype),
    "sum": lambda x, w: x.sum(1),
    "count": lambda x, w: (x > 0).sum(),
    "mean": lambda x, w: x.mean(),
    "square": lambda x, w: x**2,
    "resize": lambda x, w: F.interpolate(x, scale_factor=2),
    "reflect": lambda x, w: F.pad(x, (1, 1, 1, 1), "reflect"),
    "cross entropy": lambda x, w: F.cross_entropy(x, x.argmax(1)),
    "widest": lambda x, w: x.addcmul(w, x),
    "all half": lambda x, w: x.addcmul(x, x),
    "float64": lambda x, w: x.double().exp(),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", CALLS)
def test_a_result_has_the_dtype_that_cuda_gives_it(name):
    def arguments(device):
        return torch.ones(2, 4, 4, 4, dtype=torch.bfloat16, device=device), torch.ones(4, device=device)

    with torch.autocast("cuda", torch.bfloat16):
        expected = CALLS[name](*arguments("cuda")).dtype
    with BF16.autocast(CPU):
        assert CALLS[name](*arguments("cpu")).dtype == expected


@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("LOWER_PRECISION_FP", autocast.IN_HALF),
        ("FP32_SET_OPT_DTYPE", autocast.SUMMED_IN_FP32),
        ("PROMOTE", autocast.IN_THE_WIDEST),
    ],
)
def test_the_lists_are_those_of_the_installed_header(macro, ours):
    header = Path(torch.__file__).parent.joinpath("include/ATen/autocast_mode.h").read_text(encoding="utf-8")
    listed = re.findall(r"\b_\((\w+)", header.partition(f"define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0])
    assert set(listed) == {name for name in ours if "cudnn" not in name}


def test_what_cuda_refuses_is_refused_and_afterwards_the_cpu_has_its_own_rules_again():
    x = torch.full((2, 2), 0.5, dtype=torch.bfloat16)
    with BF16.autocast(CPU), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(x, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert (x.softmax(1).dtype, F.binary_cross_entropy(x, x).dtype) == (torch.bfloat16, torch.float32)


def test_a_resize_sums_its_gradient_in_float32():
    x = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    enlarged = bilinear(x, (32, 32), align_corners=True)
    enlarged.sum().backward()
    assert (enlarged.dtype, x.grad.item()) == (torch.bfloat16, 1024)  # ones, added in bfloat16, stop at 256
