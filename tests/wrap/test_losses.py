"""Losses as people write them give the plain step in float64, and never make a tensor of the logits' size."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import onecard
from onecard.planner.plan import Strategy
from tests.helpers import forced, gradients_of, guest_of, quick_only
from tests.wrap.steps import Apply

WORDS, WIDTH = 96, 4


class LargestResult(TorchDispatchMode):
    """The most elements that any kernel's result has had memory for."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if type(each) is torch.Tensor and each.is_cpu and not op.is_view:
                self.elements = max(self.elements, each.numel())
        return result


def language_model(*middle, words=WORDS):
    torch.manual_seed(0)
    layers = nn.Embedding(words, WIDTH), *middle, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, words)
    return nn.Sequential(*layers).double()


def numbers(shape, low, high):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high))


def assert_exact_and_cut(ours, plain, shape, loss):
    x, results = numbers(shape, 0, WORDS), []
    for model in (plain, ours):
        with LargestResult() as largest:
            (value := loss(model(x), x)).backward()
        results.append({"loss": value.detach().clone()} | gradients_of(model))
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-12)
    assert 0 < largest.elements <= x.numel() * WORDS // 2


def entropy(logits, labels):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


SHIFTS = {
    "reshaped": lambda y, x: entropy(y[:, :-1], x[:, 1:]),
    "backwards": lambda y, x: entropy(y[:, 1:].contiguous(), x[:, :-1]),
    "after a prompt": lambda y, x: entropy(y[:, 4:-1], x[:, 5:]),
    "transposed": lambda y, x: F.cross_entropy(y[:, :-1].transpose(1, 2), x[:, 1:]),
    "padded labels": lambda y, x: entropy(y, F.pad(x, (0, 1), value=-100)[:, 1:]),
    "gathered": lambda y, x: -y.log_softmax(2)[:, :-1].gather(2, x[:, 1:, None]).mean(),
    "differences": lambda y, x: (y[:, 1:] - y[:, :-1]).square().mean(),
    "read before backward": lambda y, x: (loss := entropy(y[:, :-1], x[:, 1:])) / loss.item(),
}


@pytest.mark.parametrize("samples", quick_only([1, 3], 3))
@pytest.mark.parametrize("name", SHIFTS)
def test_a_long_sequence_runs_in_tiles_through_a_shift(name, samples):
    plain = language_model()
    assert_exact_and_cut(onecard.wrap(copy.deepcopy(plain), tile=8), plain, (samples, 31), SHIFTS[name])


@pytest.mark.parametrize(
    ("shape", "chunk", "loss"),
    [
        ((1, 32), 8, SHIFTS["reshaped"]),
        ((4, 31), 1, SHIFTS["backwards"]),
        ((41, 5), 8, lambda y, x: entropy(y[:-1], x[1:])),
        ((41, 5), 8, lambda y, x: F.cross_entropy(y[1:].permute(1, 2, 0), x[:-1].T)),
    ],
)
@pytest.mark.parametrize("room", [None, 0])
def test_a_loss_runs_in_tiles_after_a_model_in_chunks(shape, chunk, loss, room):
    def in_tiles(y, x):
        for driver in guest_of(ours).drivers.values():
            driver.backend.options = replace(driver.backend.options, forced=Strategy(chunk, room=room, grid=(4,)))
        return loss(y, x)

    plain = language_model()
    ours = forced(copy.deepcopy(plain), Strategy(chunk, room=room))
    assert_exact_and_cut(ours, plain, shape, in_tiles)


MIXING_TOKENS = {
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0),
    "attention's weights": lambda: Apply(lambda x, attend: attend(x, x, x)[0], nn.MultiheadAttention(WIDTH, 2)),
    "cumsum": lambda: Apply(lambda x: x.cumsum(0)),
}


@pytest.mark.parametrize("shape", quick_only([(9, 6), (6, 6)], (9, 6)))
@pytest.mark.parametrize("name", MIXING_TOKENS)
def test_the_batch_is_found_where_the_tokens_come_first(name, shape):
    plain = language_model(MIXING_TOKENS[name]())
    ours = onecard.wrap(copy.deepcopy(plain), chunk=2)
    assert_exact_and_cut(ours, plain, shape, lambda y, x: entropy(y[:-1], x[1:]))


def with_a_margin(y, x):
    y = y.flatten(0, 1).clone()
    y[torch.arange(len(y)), x.flatten()] -= 0.3
    return entropy(y, x)


# For logits of [8, 12, WORDS]. The indices that are no arange repeat, are out of order and are negative.
INDEXING = {
    "arange": lambda y, x: y.view(-1, WORDS).log_softmax(1)[torch.arange(96), x.view(-1)].exp().mean(),
    "of arange's shape": lambda y, x: y.view(-1, WORDS)[numbers((96,), -96, 96), x.view(-1)].sin().mean(),
    "three indices": lambda y, x: y[torch.arange(8)[:, None], numbers((12,), -12, 12).int(), x].sin().mean(),
    "a few tokens": lambda y, x: y[numbers((8, 1), -8, 8), x[:, :2] % 12].logsumexp(2).mean(),
    "apart": lambda y, x: y[numbers((5,), -8, 8), :, numbers((5,), 0, WORDS)].cumsum(0).sin().mean(),
    "after a slice": lambda y, x: y[:, numbers((3,), 0, 12), numbers((3,), 0, WORDS)].cumsum(0).sin().mean(),
    "written": with_a_margin,
}


@pytest.mark.parametrize("setting", quick_only([("chunk", 3), ("chunk", 1), ("tile", 4)], ("chunk", 3)), ids=str)
@pytest.mark.parametrize("name", INDEXING)
def test_indexing_is_cut_whatever_the_indices_hold(name, setting):
    plain = language_model()
    assert_exact_and_cut(onecard.wrap(copy.deepcopy(plain), **dict([setting])), plain, (8, 12), INDEXING[name])


@pytest.mark.parametrize("rows", [torch.arange(8), numbers((8,), -8, 8)], ids=["arange", "any"])
def test_indices_that_pick_much_are_cut_themselves(rows):
    """As when a point cloud's neighbours are grouped. The embedding's result is small, and only it is joined."""
    torch.manual_seed(0)
    grouped = Apply(lambda x: x[rows[:, None, None], numbers((8, 12, 24), 0, 12)])
    plain = nn.Sequential(nn.Embedding(WORDS, WIDTH), grouped, nn.Linear(WIDTH, WIDTH)).double()
    assert_exact_and_cut(onecard.wrap(copy.deepcopy(plain), chunk=2), plain, (8, 12), lambda y, x: y.sin().mean())


def test_what_many_indices_add_to_is_counted_once():
    def scattered(x, widen):
        return x.index_put((numbers((8, 1), -8, 8), numbers((8, 288), 0, 12)), widen(x).view(8, -1, WIDTH), True)

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(WORDS, WIDTH), Apply(scattered, nn.Linear(WIDTH, WORDS))).double()
    assert_exact_and_cut(onecard.wrap(copy.deepcopy(plain), chunk=2), plain, (8, 12), lambda y, x: y.sin().mean())


@pytest.mark.parametrize("row", [8, -9])
def test_an_index_beyond_the_batch_is_still_an_error(row):
    model, x = onecard.wrap(language_model(), chunk=2), numbers((8, 12), 0, WORDS)
    with pytest.raises(IndexError, match=f"index {row} is out of bounds"):
        model(x)[torch.tensor([0, row]), 0, torch.tensor([1, 2])].sum().backward()


@pytest.mark.full
@pytest.mark.parametrize(
    ("shape", "loss"),
    [
        ((1, 2048), SHIFTS["reshaped"]),
        ((2, 1021), SHIFTS["transposed"]),
        ((1, 2048), SHIFTS["read before backward"]),
        ((128, 16), lambda y, x: entropy(y[:-1], x[1:])),
        ((16, 128), lambda y, x: y.flatten(0, 1).log_softmax(1)[torch.arange(2048), x.flatten()].mean()),
        # Its backward pass needs the room in which the forward pass has left some of the logits.
        ((1, 2048), lambda y, x: entropy(y[:, 1024:], x[:, 1024:])),
    ],
)
def test_the_search_fits_logits_that_are_larger_than_the_card(shape, loss):
    plain = language_model(words=8000)
    ours, x = onecard.wrap(copy.deepcopy(plain), card="0.7GB"), numbers(shape, 0, 8000)
    for model in (plain, ours):
        loss(model(x), x).backward()
    torch.testing.assert_close(gradients_of(ours), gradients_of(plain), rtol=1e-9, atol=1e-12)
