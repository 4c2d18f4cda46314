"""Unmodified networks: each case is a kind of layer or of code."""

import copy
import random
import sys
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from omegaconf import OmegaConf
from timm.layers import BatchNormAct2d, DropPath, StdConv2d
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torchvision import models, ops, tv_tensors

import onecard
from onecard.bench.networks import perturb_weights
from tests.helpers import quick_only
from tests.wrap.steps import Apply, any_loss, assert_exact_in_chunks, assert_same_step, images, pair, small, step


def assign_slice(x):
    x = x * 1
    x[:, 0] = 0
    return x


def change_under_a_view(x):
    x = x * 1
    view = x.flatten(2)
    return x.mul_(2) + view.view_as(x)


def as_tokens(function, *parts):
    return Apply(lambda x, *parts: function(x.flatten(2).mT, *parts).mT.reshape(x.shape), *parts)


def in_windows(x, linear):
    windows = x.unflatten(2, (2, 2)).permute(2, 0, 3, 4, 1).flatten(0, 1)  # the samples are the inner factor
    return linear(windows).softmax(1).unflatten(0, (2, -1)).permute(1, 4, 0, 2, 3).flatten(2, 3)


class Counting(nn.Module):
    def __init__(self, by_samples=False):
        super().__init__()
        self.by_samples = by_samples
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += len(x) if self.by_samples else 1
        return x if self.by_samples else x * self.calls.clone()


def with_hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: output.tanh())
    return layer


LAYERS = {
    "BatchNorm subclass": lambda: BatchNormAct2d(4, act_layer=nn.SiLU),
    "F.batch_norm": lambda: Apply(lambda x: F.batch_norm(x, None, None, training=True)),
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(4),
    "BatchNorm3d": lambda: Apply(lambda x, norm: norm(x[:, :, None])[:, :, 0], nn.BatchNorm3d(4)),
    "frozen": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).requires_grad_(False).eval(),
    "pooled 1x1": lambda: Apply(lambda x, norm: x * norm(F.adaptive_avg_pool2d(x, 1)), nn.BatchNorm2d(4)),
    "other norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(4), nn.RMSNorm(4)),
    "groups and gates": lambda: nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), ops.SqueezeExcitation(4, 2)),
    "concatenation": lambda: Apply(lambda x, conv: conv(torch.cat([x, x.sin()], 1)), nn.Conv2d(8, 4, 1)),
    "attention": lambda: Apply(lambda x: F.scaled_dot_product_attention(x, x.sin(), x)),
    "samples second": lambda: as_tokens(
        lambda x, layer: layer(x), nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)
    ),
    "class token": lambda: as_tokens(
        lambda x, token: torch.cat([token.weight.expand(len(x), 1, 4), x], 1).softmax(1)[:, 1:], nn.Embedding(1, 4)
    ),
    "recurrent": lambda: as_tokens(lambda x, gru: gru(x[:, :2])[0].repeat(1, 8, 1), nn.GRU(4, 4, batch_first=True)),
    "windows": lambda: Apply(in_windows, nn.Linear(4, 4)),
    "slice assignment": lambda: Apply(assign_slice),
    "change under a view": lambda: Apply(change_under_a_view),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    "weight standardisation": lambda: StdConv2d(4, 4, 3),
    "shared weights": lambda: nn.Sequential(*[nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))] * 2),
    "buffer that counts": Counting,
    "hook that computes": lambda: with_hook(nn.Conv2d(4, 4, 1)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.3, inplace=True), Apply(F.dropout)),
    "stochastic depth": lambda: nn.Sequential(DropPath(0.3), ops.StochasticDepth(0.3, "row")),
    "noise": lambda: Apply(lambda x: x + torch.randn_like(x) * torch.rand(())),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_is_exact_in_chunks(name):
    """Random layers even draw what the unwrapped ones do."""
    ours, plain = pair(small(LAYERS[name]()), offload="all", recompute="all")
    if name == "SyncBatchNorm":  # which does not run on a CPU
        plain[3] = nn.BatchNorm2d(4).double()
        plain[3].load_state_dict(ours[3].state_dict())
    for x in (images(), images() + 1):
        assert_same_step(ours, plain, x)
    assert "chunks of 2" in str(ours)


def test_random_layers_follow_the_seed_and_not_the_plan():
    model, x = small(LAYERS["dropout"](), LAYERS["noise"]()), images()
    ones, threes = (onecard.wrap(copy.deepcopy(model), chunk=chunk) for chunk in (1, 3))
    assert_same_step(ones, threes, x)
    assert not torch.equal(ones(x), ones(x))


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=8, **options)


STOCK = {
    "efficientnet": from_timm("efficientnet_b0", drop_path_rate=0.2),
    "regnet": from_timm("regnety_002"),
    "convnext": from_timm("convnext_atto"),
    "vit": from_timm("vit_tiny_patch16_224", img_size=32, depth=2),
    "features": lambda: timm.create_model("resnet18", features_only=True),
    "densenet": lambda: models.DenseNet(8, (2, 2), 16, num_classes=8),
    "swin": lambda: models.SwinTransformer([4, 4], 24, [2, 2], [2, 4], [4, 4], num_classes=8),
    "deeplab": lambda: models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True),
}


@pytest.mark.parametrize("name", quick_only(STOCK, "vit"))
def test_stock_networks(name):
    torch.manual_seed(0)
    assert_exact_in_chunks(perturb_weights(STOCK[name]()), images(side=32))


@dataclass
class Outputs:
    maps: list
    name: str


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small()

    def forward(self, views, *, gain, shift, name):
        first = self.body(views["left"]) * gain
        return {"all": Outputs([first, None, self.body(views["right"][0]) + shift], name), "best": first.argmax(1)}


def test_arguments_and_results_may_be_any_nest_and_constants_may_change():
    ours, plain = pair(Nested())
    for gain in (2, 3):

        def loss(model, x, gain=gain):
            found = model({"left": x, "right": (x.flip(3),)}, gain=gain, shift=x[0, 0, 0], name="a")
            first, nothing, second = found["all"].maps
            assert (nothing, found["all"].name) == (None, "a")
            return (first * second).sin().sum() * found["best"].sum()

        assert_same_step(ours, plain, images(), loss)


CHANGES = {
    "mode": lambda model: model[1].eval(),
    "requires_grad": lambda model: model[0].requires_grad_(False),
    "hook": lambda model: with_hook(model[0]),
    "module": lambda model: model.__setitem__(2, nn.Tanh()),
    "attribute": lambda model: setattr(model[1], "momentum", 0.5),
    "forward": lambda model: setattr(model[2], "forward", torch.sin),
    "parameter": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight.detach() * 2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_takes_effect(name):
    ours, plain = pair(small())
    assert_same_step(ours, plain, images())
    for model in (ours, plain):
        CHANGES[name](model)
    assert_same_step(ours, plain, images())


TEMPERATURE = 1.0


class Schedule:
    value = 1.0

    def __call__(self):
        return self.value


class Scaled(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.number, self.schedule, self.steps = np.float32(1), Schedule(), 0
        self.config = OmegaConf.create({"head": {"gain": 1.0}})

    def forward(self, x):
        return torch.tanh(x * self.gain * float(self.number) * self.schedule() * self.config.head.gain / TEMPERATURE)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda layer: sys.modules[__name__], "TEMPERATURE"),
        (type, "gain"),
        (lambda layer: layer, "number"),
        (lambda layer: layer.schedule, "value"),
        (lambda layer: layer.config.head, "gain"),
    ],
)
def test_a_python_value_may_change_wherever_it_is(monkeypatch, owner, name):
    ours, plain = pair(small(Scaled()))
    assert_same_step(ours, plain, images())
    for model in (ours, plain):
        monkeypatch.setattr(owner(model[3]), name, np.float32(2) if name == "number" else 2.0)
    assert_same_step(ours, plain, images())
    monkeypatch.setattr("onecard.step.plans.Planner", None)  # a number is no part of the plan
    ours[3].steps = ours[3].schedule.unread = 1
    assert_same_step(ours, plain, images())


def test_weights_that_are_computed_from_others_pass_their_gradient_on():
    def loss(model, x):
        fast = {name: 2 * each for name, each in model.named_parameters()}
        return any_loss(lambda x: torch.func.functional_call(model, fast, x), x) + any_loss(model, x)

    assert_same_step(*pair(small()), images(), loss)


class Doing(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4)
        self.action, self.notes, self.count = action, {"calls": 0}, torch.zeros(())
        self.teachers = [nn.Linear(4, 4, dtype=torch.float64).requires_grad_(False)]

    def forward(self, x):
        result = self.action(self, x)
        return super().forward(x if result is None else result) * (1 + self.count)


def test_a_tensor_attribute_that_is_assigned_anew_moves_on():
    assert_exact_in_chunks(small(Doing(lambda self, x: setattr(self, "count", self.count + 1))), images())


class Attached(nn.Module):
    trainer = None

    def __getstate__(self):
        return super().__getstate__() | {"trainer": None}

    def forward(self, x):
        return x * (self.trainer.epoch if self.trainer else 1)


def test_the_real_model_is_what_runs_and_no_copy():
    ours, plain = pair(small(Attached()))
    ours[3].trainer = plain[3].trainer = SimpleNamespace(epoch=2)
    assert_same_step(ours, plain, images())


def looking_up(**options):
    return Apply(lambda x, table: x + table((x[..., 0] > 0.1).long()), nn.Embedding(2, 4, **options))


@cache
def mask_for(channels):
    return torch.linspace(0, 1, channels, dtype=torch.float64).view(-1, 1, 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return -dy * ctx.saved_tensors[0].cos() * random.random()


def with_a_gradient_hook(x):
    x.register_hook(lambda dy: dy / dy.norm())
    return x


def largest_boxes(x):
    corners = x.flatten(2).mean(2)[:, :2].detach()
    kept = ops.nms(torch.cat([corners, corners + 1], 1), x.flatten(1).mean(1), 0.7)
    return x + x[kept].mean(0)


CODE = {
    "mixing samples": lambda: Apply(lambda x: x - x.mean(0) + x[torch.randperm(len(x))]),
    "the batch size": lambda: Apply(lambda x: x / len(x)),
    "a value read": lambda: Apply(lambda x: x / x.max().item()),
    "a branch on a value": lambda: Apply(lambda x: x.sin() if x.mean() > 0.3 else x.cos()),
    "a boolean mask": lambda: Apply(lambda x: x * x[x > 0.5].mean()),
    "non-maximum suppression": lambda: Apply(largest_boxes),
    "NumPy": lambda: Apply(lambda x: x * torch.from_numpy(np.sort(x.detach().numpy(), 0))),
    "Python's generator": lambda: Apply(lambda x: x * random.uniform(0.5, 1.5)),
    "a cached tensor": lambda: Apply(lambda x: x * mask_for(4)),
    "a buffer that counts samples": lambda: Counting(by_samples=True),
    "an activation kept": lambda: Doing(lambda self, x: setattr(self, "latest", x)),
    "a penalty kept": lambda: Doing(lambda self, x: setattr(self, "penalty", self.weight.square().sum())),
    "a count in Python": lambda: Doing(lambda self, x: self.notes.update(calls=self.notes["calls"] + 1)),
    "weights set by .data": lambda: Doing(lambda self, x: setattr(self.weight, "data", F.normalize(self.weight.data))),
    "a module outside the model": lambda: Doing(lambda self, x: self.teachers[0](x)),
    "frequencies of the batch": lambda: looking_up(scale_grad_by_freq=True),
    "a function with its own backward": lambda: Apply(Reversed.apply),
    "a hook on a gradient": lambda: Apply(with_a_gradient_hook),
    "a tensor subclass": lambda: Apply(lambda x: tv_tensors.Image(x) * 2),
    "torch.cond": lambda: Apply(lambda x, conv: torch.cond(x.sum() > 0, conv, torch.cos, (x,)), nn.Conv2d(4, 4, 1)),
    "complex numbers": lambda: Apply(lambda x: torch.fft.irfft2(torch.fft.rfft2(x).conj() * (1 + 2j))),
    "torch.func": lambda: Apply(lambda x: x + torch.func.vmap(torch.func.grad(lambda y: y.sin().norm()))(x)),
    "checkpoint": lambda: Apply(lambda x, norm: checkpoint(norm, x, use_reentrant=False), nn.BatchNorm2d(4)),
    "reentrant checkpoint": lambda: Apply(lambda x, norm: checkpoint(norm, x, use_reentrant=True), nn.BatchNorm2d(4)),
}


@pytest.mark.parametrize("name", CODE)
def test_nothing_is_refused_for_what_it_computes(name):
    if name == "torch.cond" and torch.__version__ < "2.12":
        pytest.skip("there, a call under any dispatch mode breaks the plain calls of torch.cond that follow")

    def loss(model, x):
        random.seed(0)
        return any_loss(model, x) + getattr(model[3], "penalty", 0) + getattr(model[3], "latest", x).sum()

    ours, plain = pair(small(CODE[name]()), offload="all", recompute="all")
    for x in (images(), images() + 1):
        assert_same_step(ours, plain, x, loss)
    assert getattr(ours[3], "notes", None) == getattr(plain[3], "notes", None)
    assert "chunks of 2" in str(ours)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_recorded_too():
    def build():  # a copy of a scripted module has no parameters of its own
        torch.manual_seed(0)
        return small(torch.jit.script(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))))

    assert_same_step(onecard.wrap(build(), chunk=2, recompute="all"), build(), images())


def test_a_sparse_gradient_stays_sparse():
    gradients = []
    for model in pair(small(looking_up(sparse=True))):
        any_loss(model, images()).backward()
        gradients.append(model[3].parts[0].weight.grad)
    assert gradients[0].is_sparse
    torch.testing.assert_close(*(each.to_dense() for each in gradients))


def test_a_hook_runs_once_and_sees_the_whole_batch():
    seen = []
    for model in pair(small(), recompute="all"):
        model[1].register_forward_hook(lambda module, inputs, output: seen.append(output.detach().clone()))
        step(model, images())
    ours, plain = seen
    torch.testing.assert_close(ours, plain)


def test_what_does_not_fit_is_named_with_its_line_and_size():
    layers = nn.Conv2d(3, 256, 1), Apply(lambda x: x.flatten().softmax(0).view_as(x)), nn.Conv2d(256, 1, 1)
    with pytest.raises(onecard.UserError, match=r"does not fit.*softmax.*test_networks\.py.*GiB for the whole batch"):
        onecard.wrap(nn.Sequential(*layers), card="4GB")(torch.zeros(()).expand(64, 3, 256, 256))
