"""A `torch.utils.data.Dataset` as the engine's samples."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten
from torch.utils.data import default_collate

from onecard.messages import UserError
from onecard.seeds import Seeds, kept_generators
from onecard.step_types import Inputs
from onecard.tasks.samples import Sample, Samples


@dataclass
class Items(Samples):
    """Whatever an item draws from torch's, NumPy's or Python's generator follows from the seed, epoch and index."""

    dataset: Any
    split: str

    def __post_init__(self) -> None:
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__") and len(self.dataset)):
            raise UserError(f"dataset('{self.split}') must give a Dataset that has a length above 0 and an index.")
        self._spec = self._read(0, Seeds(0))[1]

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, index: int) -> str:
        return f"{self.split}[{index}]"

    def sample(self, index: int, seeds: Seeds) -> Sample:
        leaves, _ = self._read(index, seeds)
        return {str(place): each[0] if isinstance(each, Tensor) else each for place, each in enumerate(leaves)}

    def as_batch(self, inputs: Inputs) -> Any:
        """Collated samples, as a DataLoader would give them."""
        return self._spec.unflatten([inputs[str(place)] for place in range(self._spec.num_leaves)])

    def _read(self, index: int, seeds: Seeds) -> tuple[list[Any], TreeSpec]:
        with kept_generators(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed := seeds.at(index).value)
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002 (it is the one that data sets use)
            try:
                leaves, spec = tree_flatten(self.dataset[index])
            except OSError as error:
                raise UserError(f"{self.name(index)} cannot be read: {error}. Replace or remove its file.") from error
        try:
            return [each if isinstance(each, str) else default_collate([each]) for each in leaves], spec
        except TypeError as error:
            raise UserError(f"{self.name(index)} must hold tensors, arrays, numbers and text only. {error}") from error
