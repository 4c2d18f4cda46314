import random

import numpy as np
import pytest
import torch
from torch import nn

from onecard.trainer.dropout import KeyedDropout, seeded


def drop(layer, seeds, calls=1):
    with KeyedDropout(layer, torch.tensor(seeds)).active():
        return [layer(torch.ones(len(seeds), 400, 5, 5)) for _ in range(calls)]


def test_masks_have_the_rate_and_the_scale_of_dropout():
    (result,) = drop(nn.Dropout(0.2), [1, 2])
    assert result.unique().tolist() == [0, 1.25]
    assert result.mean() == pytest.approx(1, abs=0.02)


def test_channel_dropout_drops_whole_channels():
    (result,) = drop(nn.Dropout2d(0.5), [1, 2])
    assert torch.equal(result.amin((2, 3)), result.amax((2, 3)))
    assert result.mean() == pytest.approx(1, abs=0.15)


def test_a_mask_depends_on_the_sample_and_the_call_alone():
    first, second = drop(nn.Dropout(), [1, 2], calls=2)
    assert torch.equal(drop(nn.Dropout(), [2])[0][0], first[1])
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, second)


def test_rows_that_are_not_the_samples_get_the_stock_layer():
    layer, x = nn.Dropout(), torch.ones(3, 100)
    with seeded(0, x.device), KeyedDropout(layer, torch.tensor([1, 2])).active():
        ours = layer(x)
    with seeded(0, x.device):
        assert torch.equal(ours, layer(x))


def test_a_loss_s_draws_from_every_global_generator_follow_the_replica_s_seed():
    def draws(seed):
        with seeded(seed, torch.device("cpu")):
            return random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002

    assert draws(1) == draws(1)
    assert all(one != other for one, other in zip(draws(1), draws(2), strict=True))
