"""An operator with a rule runs in chunks, forward and backward, and gives what it gives on the whole batch."""

import copy
import re

import pytest
import torch
from torch.nn import functional as F

import onecard
from tests.wrap.steps import Apply, assert_same_step, images, small

# Each takes and returns maps of [N, 4, H, W], whose H and W may change. Add a smaller result to x, as `amax` does.
LAYERS = {
    "cumsum": lambda x: x.cumsum(2),
    "flip": lambda x: x.flip(3),
    "tril": torch.tril,
    "glu": lambda x: F.glu(x.repeat(1, 2, 1, 1), 1),
    "pixel_shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2),
    "softmax": lambda x: x.softmax(1),
    "reflection_pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "amax": lambda x: x + x.amax(1, keepdim=True),
    "in place": lambda x: x.clone().abs_(),
}
RUNS_NOW = "an operator that is not recorded, and so ends a graph: see `runs_now` in capture/table.py"


def run_whole(layer):
    """Take an exact step in chunks of 2, and return the operators that ran outside the loops over the chunks."""
    plain = small(Apply(layer))
    ours = onecard.wrap(copy.deepcopy(plain), chunk=2)
    assert_same_step(ours, plain, images(side=6), lambda model, x: model(x).sin().sum())
    listing = onecard.explain(ours, quiet=True)
    outside = set(re.findall(r"^v[v\d, ]+ = (\w+)\(", listing, re.MULTILINE)) - {"statistics", "fill", "view"}
    return outside | ({RUNS_NOW} if "# Graph 3" in listing else set())


@pytest.mark.parametrize("name", LAYERS)
def test_the_chunks_do_not_join(name):
    assert run_whole(LAYERS[name]) == set()


@pytest.mark.parametrize(
    ("operator", "layer"),
    [
        ("flip", lambda x: x.flip(0)),
        ("unfold_backward", lambda x: x.view(-1, 2, 6, 6).unfold(0, 2, 2).sin().reshape(x.shape)),
    ],
)
def test_they_do_where_samples_mix(operator, layer):
    assert operator in run_whole(layer)


def test_and_at_an_operator_that_is_not_recorded():
    assert RUNS_NOW in run_whole(lambda x: x + torch.linalg.cross(x[:, :3], x[:, 1:], dim=1).sum(1, keepdim=True))
