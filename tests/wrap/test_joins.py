"""What PyTorch runs in another way under a mode, or cannot record at all."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import onecard
from tests.helpers import gradients_of, relative_error
from tests.wrap.steps import Apply, assert_same_step, images, pair, small


def loop(x, conv):
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, conv(x).tanh()), (torch.tensor(0), x))[1]


def cumulative(x, conv):
    return scan(lambda total, row: ((total + row).tanh(), total * row), torch.zeros_like(x[0]), conv(x))[1]


def loop_over_an_activation(x, conv):
    kept = {"map": conv(x).sin()}
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, (x * kept["map"]).tanh()), (torch.tensor(0), x))[1]


def branch_not_taken(x, conv):
    """Its weights get a gradient of zeros, so that weight decay moves them."""
    return torch.cond(x.sum() < 0, conv, torch.cos, (x,))


@pytest.mark.full
@pytest.mark.parametrize("function", [loop, cumulative, loop_over_an_activation, branch_not_taken])
def test_control_flow_operators(function):
    ours, plain = pair(small(Apply(function, nn.Conv2d(4, 4, 1).double())))
    assert_same_step(ours, plain, images())
    assert all(each.grad is not None for each in ours.parameters())


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_with_a_mask_and_a_bias_that_come_from_activations():
    def attend(x, holder):
        lengths, holder.bias = 2 + (x.mean((1, 2, 3)) > 0.4), x.mean((0, 1, 2))
        mask = create_block_mask(lambda b, head, query, key: key < lengths[b], len(x), None, 4, 4, device="cpu")
        return flex_attention(x, x, x, lambda score, b, head, query, key: score + holder.bias[key], mask)

    torch.testing.assert_close(*(model(images().float()) for model in pair(small(Apply(attend, nn.Module())).float())))


@pytest.mark.cuda
@pytest.mark.full
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_a_bias_that_learns():
    def attend(x, first, last):
        bias = (h := first(x)).mean((0, 1, 3))
        return last(flex_attention(h, h, h, lambda score, sample, head, query, key: score + bias[key]))

    plain, x = Apply(attend, nn.Linear(16, 16), nn.Linear(16, 16)).cuda(), torch.randn(4, 2, 8, 16, device="cuda")
    for model in (ours := onecard.wrap(copy.deepcopy(plain), chunk=2, self_check=False), plain):
        model(x).sin().sum().backward()
    assert relative_error(gradients_of(ours), gradients_of(plain)) < 1e-5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_the_stock_encoder_gives_its_zeros_at_padded_places():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).double().eval()
    x, padding = torch.randn(3, 5, 4).double(), torch.arange(5) >= torch.tensor([[5], [3], [1]])
    actual, expected = (model(x, src_key_padding_mask=padding) for model in pair(encoder))
    assert not expected[2, 1:].any()
    torch.testing.assert_close(actual, expected)
