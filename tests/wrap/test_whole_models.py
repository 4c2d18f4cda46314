"""The kinds of model that most often run out of memory are exact, and do save memory."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import onecard
from onecard.planner.search import Planner
from onecard.step.wrapping import _guests_of
from tests.helpers import CardCounter, assert_same_tensors, gradients_of
from tests.wrap.steps import Apply, any_loss, assert_same_step, images, pair, small


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        units = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU()) for _ in range(5))
        self.body = nn.Sequential(nn.Conv2d(3, 8, 1), *(each for unit in units for each in unit))
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x, labels=None):
        logits = self.head(self.body(x))
        return logits if labels is None else F.cross_entropy(logits, labels)

    def encode(self, x):
        return self.body(x).mean((2, 3))


def with_a_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return slope.square().sum()


def with_hard_examples(model, x):
    errors = model(x).square().mean((1, 2, 3))
    return errors[errors > errors.median().item()].mean()


LOSSES = {
    "the loss inside": lambda model, x: model(x, (x[:, 0] > 0).long()),
    "another method": lambda model, x: model.encode(x).sin().sum(),
    "a gradient penalty": with_a_penalty,
    "a value read before backward": with_hard_examples,
    "several passes that wait": lambda model, x: sum(model(x + shift).sin().mean() for shift in range(3)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_is_exact_in_a_third_of_the_memory(name):
    torch.manual_seed(0)
    plain, x, peaks, results = Segmenter().double(), images(16, 16), [], []
    for model in (onecard.wrap(copy.deepcopy(plain), card="min", host="1GB"), plain):
        with CardCounter() as counter:
            (loss := LOSSES[name](model, x)).backward()
        peaks.append(counter.peak)
        results.append({"loss": loss.detach()} | gradients_of(model) | dict(model.named_buffers()))
    assert_same_tensors(*results)
    assert 0 < peaks[0] < peaks[1] / 3


def test_each_size_is_planned_once_however_many_there_are(monkeypatch):
    ours, plain = pair(small())
    planned, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *arguments: planned.append(1) or plan(*arguments))
    counts = []
    for _ in range(3):
        for side in range(4, 24):
            ours.zero_grad(), plain.zero_grad()
            assert_same_step(ours, plain, images(side=side))
        counts.append(len(planned))
    assert 20 <= counts[0] == counts[1] == counts[2]


class CudnnNorm(nn.BatchNorm2d):
    """Calls the operator that the stock layer calls on a card."""

    def forward(self, x):
        self.num_batches_tracked += self.training
        running = self.running_mean, self.running_var
        return torch.cudnn_batch_norm(x, self.weight, self.bias, *running, self.training, self.momentum, self.eps)[0]


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("loss", [any_loss, with_a_penalty])
def test_cudnn_s_batchnorm_is_split_like_the_cpu_s(loss, is_training):
    ours, plain = small(CudnnNorm(4).train(is_training)), small(nn.BatchNorm2d(4).train(is_training))
    assert_same_step(onecard.wrap(ours, chunk=2), plain, images(), lambda model, x: loss(model, x) + x.sum())


@pytest.mark.parametrize(("loss", "expected"), [(any_loss, [True, False]), (with_a_penalty, [True, True, False])])
def test_a_plan_expects_a_second_backward_pass_under_create_graph_and_not_for_a_checkpoint(loss, expected):
    block = Apply(lambda x, conv: checkpoint(lambda x: conv(x).sin(), x, use_reentrant=False), nn.Conv2d(4, 4, 1))
    ours, plain = pair(small(block))
    assert_same_step(ours, plain, images(), loss)
    plans = [trace.plan for guest in _guests_of(ours) for trace in guest.traces]
    assert [plan.predicted.work.flops > plan.now.work.flops for plan in plans] == expected


def test_a_forward_pass_that_takes_a_gradient_itself_still_expects_its_backward_pass():
    force = Apply(lambda x: x + torch.autograd.grad(x.square().sum(), x, create_graph=True)[0])
    ours, plain = pair(small(force))
    assert_same_step(ours, plain, images())
    *_, forward, _ = [trace.plan for guest in _guests_of(ours) for trace in guest.traces]
    assert forward.predicted.work.flops > forward.now.work.flops
