"""Randomness as a pure function of its place in the run, whatever the workers, the plan or the process count."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Seeds:
    """A node in a tree of seeds: `Seeds(7).at("epoch", 3).at(index).rng()`."""

    value: int

    def at(self, *place: int | str) -> "Seeds":
        """Return an independent seed below this one. It fits a signed 64-bit integer."""
        text = "/".join(map(str, (self.value, *place)))
        return Seeds(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1)

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.value)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Restore Python's and NumPy's global generators after the block."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002 (the global one is what is meant)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators on the host, and put them back afterwards."""
    with kept_generators(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        yield
