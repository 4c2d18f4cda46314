import copy
import importlib
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import onecard
from examples import whole_volumes
from onecard.step.backend import ScheduledBackend
from tests.helpers import TORCHRUN, assert_same_tensors, checkpoint, finish, start


@contextmanager
def in_chunks(networks=1):
    """Fail unless so many wrapped networks run in chunks, and a backward pass does: the plain step is equal too."""
    run, backends, backward = ScheduledBackend.run, set(), []

    def watched(backend, session, *args):
        run(backend, session, *args)
        if session.plans[-1].program.chunks:
            backends.add(backend)
            backward.append(torch._C._current_graph_task_id() != -1)

    with mock.patch.object(ScheduledBackend, "run", watched):
        yield
    assert len(backends) == networks
    assert any(backward)


@pytest.mark.parametrize(
    ("name", "networks", "needs"),
    [
        ("triplet_loop", 1, "torch"),
        ("faster_rcnn", 1, "torch"),
        ("gan_r1", 2, "torch"),
        ("trainer", 1, "accelerate"),
        pytest.param("lightning_module", 1, "lightning", marks=pytest.mark.full),
    ],
)
def test_an_example_equals_its_unwrapped_self(name, networks, needs):
    pytest.importorskip(needs)
    example = importlib.import_module(f"examples.{name}")
    with in_chunks(networks):
        weights = example.train(wrapped=True)
    assert_same_tensors(weights, example.train(wrapped=False))


def test_a_u_net_on_whole_volumes_learns_in_tiles_what_it_learns_plainly():
    torch.manual_seed(0)
    plain = whole_volumes.UNet((4, 4)).double()
    ours = onecard.wrap(copy.deepcopy(plain), tile=8)
    with in_chunks():
        losses = whole_volumes.train(ours, 16, steps=3)
    assert losses == pytest.approx(whole_volumes.train(plain, 16, steps=3), rel=1e-9)
    assert "2 x 2 x 2 tiles" in str(ours)


@pytest.mark.full
def test_that_example_chooses_tiles_by_itself(capsys):
    whole_volumes.main()
    said = capsys.readouterr().out
    first, last = map(float, re.findall(r"from (\S+) to (\S+)\.", said)[0])
    assert "in tiles" in said
    assert last < 0.8 * first


@pytest.mark.full
def test_two_ddp_processes():
    finish(start(*TORCHRUN, "--nproc-per-node=2", "-m", "examples.ddp", "weights.pt"))
    weights = checkpoint(".", "weights.pt")
    assert_same_tensors(weights["wrapped"], weights["plain"])
