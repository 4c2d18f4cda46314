"""Random programs: layers, views, changes in place, draws, Python state, joins, several calls and backward passes."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule

WIDTH, SIDE = 4, 4


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].tanh().square()) / (1 + gradient.detach().abs().mean())


def assign_a_slice(own, x, y):
    x = x * 1
    x[:, 1] = y[:, 0].sin()
    return x


def assign_a_sample(own, x, y):
    x = x * 1
    x[-1] += y[0]
    return x


def change_under_a_view(own, x, y):
    x = x * 1
    view = x.permute(0, 2, 3, 1)[:, 1:]
    x.mul_(2)
    view.add_(1)
    return x + view.mean()


def fill_zeros(own, x, y):
    volume = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    volume[..., 1:] = x[..., :-1]
    volume[..., :1].add_(y[..., :1])
    return volume


def follow_the_mean(own, x, y):
    own.mean.lerp_(x.detach().mean((0, 2, 3)), 0.3)
    return x - own.mean.clone().view(-1, 1, 1)


def replace_data(own, x, y):
    own.mean.data = 0.5 * own.mean + x.detach().amax((0, 2, 3))
    return x * own.mean.view(-1, 1, 1).cos()


def count_calls(own, x, y):
    own.calls += 1
    return x * (1 + 1 / own.calls) + random.random()


def remember(own, x, y):
    earlier, own.memory = own.memory, x.detach()
    return x if earlier is None else x + earlier.mean(0) + earlier[0].sin()


def hook(own, x, y):
    x = x * 1
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * (1 + gradient.abs().max().item()) ** -0.1)
    return x


def through_numpy(own, x, y):
    scale = (x.detach() * 1).flatten()
    scale.numpy()[0] = 2
    return x * scale[:2].sum().tanh()


def some_view(tensor):
    """Of a [4, 4] tensor. `random` is seeded alike for both models."""
    views = lambda t: t, lambda t: t.T, lambda t: t.view(-1)[3:11].view(2, 4), lambda t: t[::2], lambda t: t.T[1:]
    return random.choice([*views, lambda t: t.diagonal()[None], lambda t: t.data.flatten().view(4, 4)[2:]])(tensor)


def some_read(tensor, is_running=False):
    """Another thread would see the old values of running statistics, as the manual says."""
    reads = (
        lambda t: t.sum(),
        lambda t: t.flatten().tolist()[-1],
        lambda t: t.flatten()[0].item(),
        lambda t: t.cpu().numpy().sum().item(),
        lambda t: copy.deepcopy(t).mean(),
        lambda t: float(f"{t.flatten()[-1]:.4f}"),
        lambda t: t.view(torch.int64).clone().view(t.dtype).sum(),
        lambda t: ThreadPoolExecutor(1).submit(lambda: t.flatten().tolist()[0]).result(),
    )
    return random.choice(reads[: len(reads) - is_running])(tensor)


def write_through_views(own, x, y):
    real = random.choice([own.square, torch.zeros_like(own.square), own.norm.running_mean])
    for _ in range(3):
        view = some_view(real) if real.ndim == 2 else real[random.randrange(3) :]
        new = own.norm(x).detach().mean((0, 3))[0].sin()[: view.shape[-1]]
        random.choice([view.copy_, view.add_, view.mul_, lambda new, view=view: torch.sub(view, new, out=view)])(new)
        x = x + 0.1 * (some_read(some_view(real)) if real.ndim == 2 else some_read(real, is_running=True))
    return x


def go_on_after_an_error(own, x, y):
    mistakes = (
        lambda: x + y[..., :3],
        lambda: x.view(7),
        lambda: own.norm(x).sum().item() / 0,
        lambda: own.conv(x[:, 1:]),
    )
    with suppress(RuntimeError, ZeroDivisionError):
        return random.choice(mistakes)()
    return own.conv(x)


def tokens(x):
    return x.flatten(2).mT


def maps(x):
    return x.mT.reshape(-1, WIDTH, SIDE, SIDE)


def modulated(own, x, y):
    kernels = (own.conv.weight * y.mean((2, 3))[:, None, :, None, None]).flatten(0, 1)
    return F.conv2d(x.reshape(1, -1, SIDE, SIDE), kernels, padding=1, groups=len(x)).view(x.shape)


def labels(x):
    return (x[:, 0] > x[:, 1]).long()


# Each takes its module, the latest map and an earlier one, and returns a map of the same shape.
STATEMENTS = {
    "conv": lambda own, x, y: own.conv(x),
    "unit": lambda own, x, y: F.relu(own.norm(own.conv(x)), inplace=True) + 0.1 * x,
    "norm": lambda own, x, y: own.norm(x),
    "frozen norm": lambda own, x, y: F.batch_norm(x, own.mean.clone(), own.mean.square() + 1, own.norm.weight),
    "instance norm": lambda own, x, y: own.instance(x),
    "group norm": lambda own, x, y: F.group_norm(x, 2, own.norm.weight, own.norm.bias),
    "layer norm": lambda own, x, y: maps(F.layer_norm(own.linear(tokens(x)), [WIDTH], own.norm.weight)),
    "samples second": lambda own, x, y: maps(own.linear(tokens(x).transpose(0, 1).contiguous()).transpose(0, 1)),
    "attention": lambda own, x, y: F.scaled_dot_product_attention(x.contiguous(), y.sin().contiguous(), x.contiguous()),
    "pool": lambda own, x, y: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear") + x,
    "gate": lambda own, x, y: x * own.linear(F.adaptive_avg_pool2d(y, 1).flatten(1)).sigmoid()[..., None, None],
    "channels last": lambda own, x, y: own.conv(x.contiguous(memory_format=torch.channels_last)),
    "residual": lambda own, x, y: (x * 1).add_(y, alpha=0.5),
    "halves": lambda own, x, y: torch.cat([x.chunk(2, 1)[1], y[:, ::2]], 1),
    "two views": lambda own, x, y: torch.sub(*own.norm(own.conv(torch.cat([x, y.flip(3).sin()]))).chunk(2)),
    "stack": lambda own, x, y: torch.stack([x, y]).softmax(0)[0] + torch.stack([x, y], 2).logsumexp(2),
    "a kernel for each sample": modulated,
    "padding": lambda own, x, y: F.pad(x, (1, 0, 0, 1), "reflect")[..., 1:, :-1] + F.pad(y, (1, -1)),
    "indices": lambda own, x, y: x[:, [2, 0, 0, 1]] + y.gather(1, x.argsort(1)) + x.roll(1, 2).cumsum(3),
    "embedding": lambda own, x, y: x + F.embedding(labels(y), own.linear.weight).permute(0, 3, 1, 2),
    "assign a slice": assign_a_slice,
    "assign a sample": assign_a_sample,
    "change under a view": change_under_a_view,
    "fill zeros": fill_zeros,
    "restride": lambda own, x, y: (x * 1).transpose_(2, 3).unsqueeze_(0).squeeze_(0),
    "dropout": lambda own, x, y: F.dropout(x, 0.3) + F.dropout2d(y * 1, 0.3, inplace=True),
    "noise": lambda own, x, y: x + 0.1 * torch.randn_like(x) * torch.rand(()) + torch.bernoulli(y.detach().sigmoid()),
    "follow the mean": follow_the_mean,
    "replace data": replace_data,
    "count calls": count_calls,
    "remember": remember,
    "hook": hook,
    "through numpy": through_numpy,
    "custom function": lambda own, x, y: Scaled.apply(x),
    "checkpoint": lambda own, x, y: checkpoint(lambda x: own.conv(F.dropout(x)).tanh(), x, use_reentrant=False),
    "no grad": lambda own, x, y: x * torch.no_grad()(own.conv)(y).tanh(),
    "item": lambda own, x, y: x / (1 + x.abs().max().item()),
    "mask": lambda own, x, y: x + x[y > y.mean()].mean(),
    "across samples": lambda own, x, y: x.roll(1, 0) - y.mean(0) + x.softmax(0),
    "pairs": lambda own, x, y: ((x.flatten(1) @ y.flatten(1).T / 64).softmax(1) @ x.flatten(1)).view(x.shape),
    "mean losses": lambda own, x, y: x * (F.mse_loss(x, y) + F.cross_entropy(x, labels(y)) + x.sin().sum()).tanh(),
    "complex": lambda own, x, y: x + torch.fft.irfft2(torch.fft.rfft2(y).conj(), y.shape[2:]),
}

# Without these the programs are those that the pinned seeds have found faults with.
UNRULY = {"write through views": write_through_views, "go on after an error": go_on_after_an_error}


class Statement(nn.Module):
    def __init__(self, name, earlier):
        super().__init__()
        self.name, self.earlier, self.calls, self.memory = name, earlier, 0, None
        self.conv, self.linear = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.Linear(WIDTH, WIDTH)
        self.norm, self.instance = (
            nn.BatchNorm2d(WIDTH),
            nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True),
        )
        self.register_buffer("mean", torch.rand(WIDTH))
        self.register_buffer("square", torch.linspace(-1, 1, WIDTH**2).view(WIDTH, WIDTH).clone())

    def forward(self, values):
        return (STATEMENTS | UNRULY)[self.name](self, values[-1], values[self.earlier % len(values)])


class Program(nn.Module):
    def __init__(self, rng, without=(), is_unruly=False):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 1)
        names = [rng.choice([*STATEMENTS, *["unit"] * 8, *[*UNRULY] * 8 * is_unruly]) for _ in range(rng.randint(1, 7))]
        names = ["unit" if name in without else name for name in names]
        self.body = nn.ModuleList(Statement(name, rng.randrange(99)) for name in names)

    def forward(self, x):
        values = [self.stem(x)]
        for statement in self.body:
            values.append(statement(values))
        return values[-1], values[len(values) // 2]


def loss_of(outputs):
    return outputs[0].sin().flatten(1).mean(1).logsumexp(0) + outputs[1].cos().mean()


def once(model, x):
    (loss := loss_of(model(x))).backward()
    return loss


def logged_first(model, x):
    value = (loss := loss_of(model(x))).item()
    loss.backward()
    return torch.tensor(value)


def two_calls(model, x):
    first, second = model(x), model(x.flip(3)[1:])
    (loss := loss_of(first) * loss_of(second)).backward()
    return loss


def backward_twice(model, x):
    outputs = model(x)
    outputs[1].sin().sum().backward(retain_graph=True)
    (loss := loss_of(outputs)).backward()
    return loss


def penalty(model, x):
    (slope,) = torch.autograd.grad(loss := loss_of(model(x)), x, create_graph=True)
    (loss + slope.square().sum()).backward()
    return slope


def with_other_calls(model, x):
    outputs = model(x)
    model(x + 1)
    with torch.no_grad():
        target = model.eval()(x)[0]
    model.train()
    (loss := loss_of(outputs) + F.smooth_l1_loss(outputs[0], target)).backward()
    return loss


def read_after_the_update(model, x):
    outputs = model(x)
    gradients = torch.autograd.grad(loss_of(outputs), [x, model.stem.weight], retain_graph=True)
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    return torch.cat([each.flatten() for each in (*outputs, *gradients)])


LOOPS = once, logged_first, two_calls, backward_twice, penalty, with_other_calls, read_after_the_update


def random_strategy(rng):
    rule = RecomputeRule(
        rng.choice([0, 1.15, 4.5]), rng.choice([0, 1e9]), rng.random() < 0.5, rng.choice([0.5, 1]), rng.random() < 0.5
    )
    room = rng.choice([None, 0, 20_000])
    chunk, longest_first, for_copies = rng.choice([None, 1, 2, 3]), rng.random() < 0.3, rng.choice([0, 0.3])
    fused, grid = rng.random() < 0.5, rng.choice([(), (), (), (1, 2, 1), (3, 1, 1), (2, 3, 1)])
    return Strategy(chunk, rule, room, longest_first, for_copies=for_copies, fused=fused, grid=grid)
