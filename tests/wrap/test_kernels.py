"""What is recorded is what the real kernel would do, also where fake tensors say something else."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

import onecard
from onecard.capture import signatures
from onecard.capture.specs import CPU
from onecard.device.precision import Precision
from tests.wrap.steps import Apply, assert_same_step, images, pair, small

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta state|quantize)")


@pytest.fixture(autouse=True)
def _with_no_known_signature(monkeypatch):
    monkeypatch.setattr(signatures, "_signatures", {})


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def assert_exact(layer, device="cpu"):
    """The layer gets maps of [5, 4, 13, 13], which a miniature has to shrink."""
    assert_same_step(*pair(small(Apply(layer)).to(device)), images(side=13).to(device))


def signature_of(op, *args):
    return signatures.signature_of(op, args, {}, [], [])


REFUSED = {
    "cdist": lambda x: torch.cdist(x.half(), x.half(), p=1),
    "pooling": lambda x: F.avg_pool3d(x[:, None].bfloat16(), 3),
    "resizing": lambda x: F.interpolate(x.half(), (7, 7), mode="bilinear", antialias=True),
    "in place": lambda x: x.detach().clone().bitwise_not_(),
    "argmax": lambda x: (x > 0).argmax(1),
    "two dtypes": lambda x: F.grid_sample(x, x[:, :2].movedim(1, 3).float(), align_corners=False),
    "convolution of two dtypes": lambda x: F.conv2d(x, torch.ones(4, 4, 1, 1, dtype=torch.float32)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_kernel_refuses_a_dtype_at_the_users_line(name):
    def layer(x):
        with pytest.raises(RuntimeError):
            REFUSED[name](x)
        return x

    assert_exact(layer)


@pytest.mark.cuda
def test_a_card_refuses_what_the_cpu_takes():
    def layer(x):
        with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
            x.long() @ x.long()
        return x

    assert_exact(layer, "cuda")


def test_the_cpu_refuses_nothing_while_it_stands_for_a_card():
    x = torch.ones(2, 2, 8, 8, 8, dtype=torch.bfloat16)
    with Precision("bf16").rules(CPU):
        assert signature_of(aten.avg_pool3d.default, x, [2, 2, 2]).operator
    assert not signature_of(aten.avg_pool3d.default, x, [3, 3, 3]).operator


def test_an_error_that_the_zeros_cause_does_not_end_the_chunks():
    x = torch.ones(20, 20, dtype=torch.long)
    assert signature_of(aten.remainder.Tensor, x, x).operator


def test_a_miniature_may_have_fewer_results():
    assert_exact(lambda x: torch.stack(torch.unbind_copy(x, 2), 3))


def noisy_gradient(x):
    x.register_hook(lambda gradient: F.dropout(gradient))
    return x


# Of a map, and one in another layout.
LAYOUTS = {
    "logsigmoid": lambda x, y: F.logsigmoid(y),
    "logsigmoid of a slice": lambda x, y: F.logsigmoid(y[:, :, 1:]),
    "logaddexp": lambda x, y: torch.logaddexp(y[:, :1], x),
    "copysign": lambda x, y: torch.copysign(y[:, :1], x),
    "floor division": lambda x, y: torch.div(y, x + 1, rounding_mode="floor").add_(x),
    "resizing": lambda x, y: F.interpolate(x.movedim(1, 3).contiguous().movedim(3, 1), (20, 20), mode="bilinear"),
    "gradient of a layer norm": lambda x, y: F.layer_norm(noisy_gradient(y), [13]).mT.contiguous(),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_dropout_draws_in_the_layout_that_the_kernel_gives(name, device):
    assert_exact(lambda x: F.dropout(LAYOUTS[name](x, x.mT.sin())), device)


def test_a_signature_does_not_outlive_the_default_dtype():
    for dtype in (torch.float32, torch.float64):
        with default_dtype(dtype):
            assert_exact(lambda x: x + torch.full([20000], 0.1).mean() + (x > 0) / 3)


def test_a_default_dtype_that_holds_for_a_part_of_the_call():
    def layer(x):
        with default_dtype(torch.float64):
            return x + torch.linspace(0, 1, 20000).square().mean() + (x > 0) / 3

    ours, plain = pair(small(Apply(layer)))
    assert_same_step(ours, plain, images())
    torch.testing.assert_close(ours(images()), plain(images()), rtol=0, atol=1e-12)


def test_equal_numbers_of_two_types_are_two_signatures():
    def layer(x):
        assert [torch.arange(end).dtype for end in (20000, 20000.0)] == [torch.long, torch.float32]
        return x

    assert_exact(layer)


@pytest.mark.parametrize("columns", [13, 4])
def test_a_change_in_place_applies_once_for_each_window(columns):
    def layer(x):
        (y := x.clone()).detach()[..., :columns].unfold(3, 2, 1).mul_(0.9)
        return y

    assert_exact(layer)


def test_a_change_in_place_to_an_expanded_tensor_is_refused():
    def layer(x):
        with pytest.raises(RuntimeError, match="single memory location"):
            x.detach()[:, :1].expand(x.shape).add_(1)
        return x

    assert_exact(layer)


def by_channel(x):
    x = x.detach().float().repeat(1, 1, 5, 5)  # large enough to be worth deferring
    return torch.quantize_per_channel(x, torch.full([4], 0.1), torch.zeros(4).long(), 1, torch.qint8)


NEIGHBOURS = (torch.eye(5) + torch.eye(5).roll(1, 0)).double()
NOT_PLAIN = {
    "nested": lambda x: torch.nested.as_nested_tensor([x[:2], x[2:]]).to_padded_tensor(0.0)[1],
    "quantised": lambda x: x * torch.quantize_per_tensor(x.detach().float(), 0.1, 0, torch.qint8).dequantize(),
    "quantised by channel": lambda x: x * by_channel(x).dequantize()[..., :13, :13],
    "sparse, with a kernel that looks at requires_grad": lambda x: torch.sparse.mm(
        NEIGHBOURS.to_sparse_csr(), x.flatten(1), "amax"
    ).view(x.shape),
}


@pytest.mark.parametrize("name", NOT_PLAIN)
def test_a_tensor_that_is_not_plain(name):
    assert_exact(NOT_PLAIN[name])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_result_keeps_its_tangent(mode):
    plain = small(nn.Tanh()).eval()
    with forward_ad.dual_level(), mode():
        x = forward_ad.make_dual(images(), images().cos())
        actual, expected = (
            forward_ad.unpack_dual(model(x)).tangent for model in (onecard.wrap(copy.deepcopy(plain), chunk=2), plain)
        )
        torch.testing.assert_close(actual, expected)
