"""A `torch.utils.data.Dataset` as the trainer's samples."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from onecard._torch import TreeSpec, keystr, tree_flatten_with_path
from onecard.config.schema import Config
from onecard.data.seeds import Seeds, seeded_generators
from onecard.messages import UserError, some
from onecard.trainer.task.samples import Sample, Samples
from onecard.trainer.task.types import Inputs

_KEPT_IN_A_LIST = (str, bytes, os.PathLike, type(None))


def seeded_setup(config: Config, seed: int) -> AbstractContextManager[None]:
    """Seed the global generators while a task, a data set or a network is built, so that each start builds the same."""
    return seeded_generators(seed) if config.seed_setup else nullcontext()


@dataclass
class Items(Samples):
    """A `Dataset` as samples. What an item draws from a global generator follows from the seed, epoch and index."""

    dataset: Any
    split: str

    def __post_init__(self) -> None:
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__") and len(self.dataset)):
            raise UserError(f"dataset('{self.split}') must give a Dataset that has a length above 0 and an index.")
        first, self._spec = self._read(0, Seeds(0))
        self._keys = list(first)

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, index: int) -> str:
        return f"{self.split}[{index}]"

    def sample(self, index: int, seeds: Seeds) -> Sample:
        leaves, _ = self._read(index, seeds)
        if odd := sorted(leaves.keys() ^ self._keys):
            raise UserError(
                f"{self.name(index)} and {self.name(0)} differ in {some(odd)}. All items must have the same fields, so "
                "pad a list whose length varies."
            )
        return {key: each[0] if isinstance(each := leaves[key], Tensor) else each for key in self._keys}

    def as_batch(self, inputs: Inputs) -> Any:
        """Return collated samples in the structure that a DataLoader would give them."""
        if missing := [key for key in self._keys if key not in inputs]:
            raise UserError(f"The {self.split} split's items have {some(missing)}. Give the other splits' that too.")
        return self._spec.unflatten([inputs[key] for key in self._keys])

    def _read(self, index: int, seeds: Seeds) -> tuple[dict[str, Any], TreeSpec]:
        with seeded_generators(seeds.at(index).value):
            try:
                leaves, spec = tree_flatten_with_path(self.dataset[index])
            except OSError as error:
                raise UserError(f"{self.name(index)} cannot be read: {error}. Replace or remove its file.") from error
        try:
            return {
                _key(path): each if isinstance(each, _KEPT_IN_A_LIST) else default_collate([each])
                for path, each in leaves
            }, spec
        except TypeError as error:
            raise UserError(
                f"{self.name(index)} must hold tensors, arrays, numbers, text and paths only. {error}"
            ) from error


def _key(path: Any) -> str:
    """Return a field's name: `0` for a tuple's first, and `image` or `boxes.0` in a dict."""
    return ".".join(keystr((each,)).strip("[]'.") for each in path) or "0"
