import pytest
import torch
from torch import nn

from onecard.engine.dropout import KeyedDropout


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
