"""A wrapped network beside its unwrapped self, in float64."""

import copy

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import onecard
from onecard.bench.networks import perturb_weights
from tests.helpers import gradients_of, relative_error


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class LargestConvolution(TorchDispatchMode):
    samples = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution.default:
            self.samples = max(self.samples, len(args[0]))
        return op(*args, **(kwargs or {}))


def small(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), *middle, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    return perturb_weights(nn.Sequential(*layers))


def four_units():
    units = [(nn.Conv2d(16 if index else 3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU()) for index in range(4)]
    return nn.Sequential(*(layer for unit in units for layer in unit))


def images(samples=5, side=4):
    return torch.randn(samples, 3, side, side, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def pair(model, **settings):
    return onecard.wrap(copy.deepcopy(model), **{"chunk": 2} | settings), model


def any_loss(model, x):
    """Every output counts, and the samples interact."""
    outputs = [each for each in tree_leaves(model(x)) if torch.is_tensor(each)]
    return sum(
        (each.flatten() * torch.linspace(-1, 2, each.numel(), device=x.device)).sin().sum().square() for each in outputs
    )


def step(model, x, loss=any_loss):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    value = loss(model, x)
    value.backward()
    return {"loss": value.detach()}, {"input": x.grad}, gradients_of(model), dict(model.named_buffers())


def assert_same_step(ours, plain, x, loss=any_loss):
    parts = "loss", "input's gradient", "gradients", "buffers"
    for part, actual, expected in zip(parts, step(ours, x, loss), step(plain, x, loss), strict=True):
        assert not expected or (error := relative_error(actual, expected)) < 1e-8, f"{part}: off by {error:.2g}"


def assert_exact_in_chunks(model, x, loss=any_loss, **settings):
    """Twice, without zeroing the gradient, and the second time without planning."""
    ours, plain = pair(model, **settings)
    assert_same_step(ours, plain, x, loss)
    assert_same_step(ours, plain, x + 1, loss)
    with LargestConvolution() as largest:
        step(ours, x, loss)
    assert 0 < largest.samples <= settings.get("chunk", 2)
