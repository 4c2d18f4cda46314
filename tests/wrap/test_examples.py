import pytest

from examples import triplet_loop
from tests.helpers import TORCHRUN, assert_same_tensors, checkpoint, finish, start


def test_the_triplet_loop():
    assert_same_tensors(triplet_loop.train(wrapped=True), triplet_loop.train(wrapped=False))


@pytest.mark.full
def test_the_lightning_module():
    pytest.importorskip("lightning")
    from examples import lightning_module

    assert_same_tensors(lightning_module.train(wrapped=True), lightning_module.train(wrapped=False))


@pytest.mark.full
def test_two_ddp_processes():
    finish(start(*TORCHRUN, "--nproc-per-node=2", "-m", "examples.ddp", "weights.pt"))
    weights = checkpoint(".", "weights.pt")
    assert_same_tensors(weights["wrapped"], weights["plain"])
