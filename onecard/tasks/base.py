"""All that the engine asks of a family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from onecard.config.files import Settings
from onecard.config.schema import Config
from onecard.data.images import Array
from onecard.messages import UserError
from onecard.seeds import Seeds
from onecard.step_types import Inputs, Totals, Update
from onecard.tasks.optimizers import build_optimizer
from onecard.weights import Weights

C = TypeVar("C", bound=Config)

# Its tensors are stacked and sent to the device; any other value is listed and stays on the host.
Sample = dict[str, Any]
# Runs `Task.infer` on the device, without autograd, and returns its result on the host in at least float32.
Infer = Callable[[Inputs], Any]


class Samples(ABC):
    """A split of a data set. It is sent to worker processes, so it holds paths, not pixels."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """How messages refer to a sample: usually its file."""

    @abstractmethod
    def sample(self, index: int, seeds: Seeds) -> Sample:
        """Read and augment one sample.

        All that is random or data-dependent is drawn or computed here, from `seeds.at(index).rng()`.
        `seeds` changes with the epoch in training, and is fixed in evaluation.
        """

    def order(self, rng: np.random.Generator) -> Sequence[int]:
        """One training epoch's order."""
        return rng.permutation(len(self)).tolist()

    def trial(self) -> Sequence[int]:
        """The few samples that the short validation before training scores."""
        return range(min(2, len(self)))


class Task(ABC, Generic[C]):
    schema: ClassVar[type[Config]]
    # The scaled-down run on the built-in sample, and what to say about it.
    sample_settings: ClassVar[Mapping[str, Any]] = {}
    sample_note: ClassVar[str] = "Its scores show fitting, not generalisation."
    # The model.* keys that belong to a set of weights, so that fine-tuning takes them from our checkpoints.
    weight_keys: ClassVar[tuple[str, ...]] = ()
    # Other tasks whose checkpoints training may start from.
    earlier_tasks: ClassVar[tuple[str, ...]] = ()
    # The training samples in an epoch of each benchmark, for an estimate of the hours without the data.
    published_samples: ClassVar[Mapping[str, int]] = {}
    published_val_images: ClassVar[Mapping[str, int]] = {}  # likewise in a validation
    # The least batch and crop on which `onecard verify` meets several replicas, each of which can be halved.
    verify_settings: ClassVar[Mapping[str, Any]] = {}
    # Whether a replica's loss is a sum over its samples, so that it may be streamed in smaller chunks.
    loss_adds_over_samples: ClassVar[bool] = False

    def __init__(self, config: C) -> None:
        self.config = config

    # The network

    @abstractmethod
    def build_model(self) -> nn.Module:
        """With random weights. Nothing is downloaded."""

    def initialise(self, model: nn.Module) -> None:
        """Called when there is no `weights=`: load a pretrained trunk, or warn that a recipe expects weights."""

    @classmethod
    def weights_in(cls, folder: Path) -> Path | None:
        """The file to read when `weights=` is a folder of the authors'."""
        return None

    @classmethod
    def settings_for(cls, weights: Weights, explicit: Settings) -> Settings:
        """The model.* settings that a file of somebody else's needs."""
        return {}

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> Mapping[str, Tensor]:
        """The file's tensors as a whole state dict for `model`."""
        return weights.tensors

    def train_mode(self, model: nn.Module) -> None:
        model.train()

    # The data

    def data_help(self) -> str:
        """How to get the data set that `data.name` names."""
        raise NotImplementedError

    def splits(self) -> Mapping[str, Samples]:
        """Every split as it lies on disk, without augmentation. `onecard data` reads these."""
        raise NotImplementedError

    def train_set(self) -> Samples:
        raise NotImplementedError

    def eval_set(self, split: str) -> Samples:
        """Training validates on `val`; `onecard eval` scores `data.split`."""
        raise NotImplementedError

    def preparation(self, device: torch.device) -> Sequence[Callable[[], None]]:
        """The jobs that `onecard prepare` has yet to do before this data can be trained on."""
        return []

    def collate(self, samples: Sequence[Sample]) -> Inputs:
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        return {key: torch.stack(each) if isinstance(each[0], Tensor) else each for key, each in columns.items()}

    def sample_panels(self, sample: Sample) -> dict[str, Array]:
        """RGB pictures of a training sample by caption, for the contact sheet of `onecard data`."""
        return {}

    # The step

    def check_training(self) -> None:
        """Raise a UserError for settings that serve evaluation only."""

    def updates(self, model: nn.Module) -> list[Update]:
        return [Update(build_optimizer(self.config.optim, model.parameters()), self.loss)]

    @abstractmethod
    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        """One replica's share of the step's `loss`, and of any other terms to log.

        It is also run on fake tensors, so no shape may depend on the data and no value may be read on the host.
        """

    def joined_loss(self, model: nn.Module, inputs: Inputs, totals: Totals, sizes: Sequence[int]) -> dict[str, Tensor]:
        """The summed shares of consecutive replicas, from one forward pass on them all.

        The plain step needs it under `batch.norm=global`, unless the loss adds over samples.
        """
        raise UserError("This task has no plain step for batch.norm=global to compare with. Use batch.norm=replica.")

    def counts(self, inputs: Inputs) -> dict[str, float]:
        """A replica's part of the loss's denominators. `totals` holds their sums over the whole batch."""
        return {}

    def draws(self, rng: np.random.Generator) -> dict[str, float]:
        """Random numbers that are drawn once a step, for the whole batch. They join `totals`."""
        return {}

    def replica_count(self) -> int:
        """The parts that a batch is cut into. Published GPUs whose losses are coupled make up one part together."""
        return self.config.batch.replicas

    def smallest_replica(self) -> int:
        """The fewest samples that give every BatchNorm layer more than one value a channel."""
        return 1

    @abstractmethod
    def example(self) -> Sample:
        """A training sample of the largest shapes, for planning without data. Its values do not matter."""

    # Evaluation

    def validated_images(self, at_hand: bool) -> float | None:
        """One validation's images, as so many of `eval_inputs`' size. `at_hand` says whether the data are."""
        return len(self.eval_set("val")) if at_hand else self.published_val_images.get(self.config.data.name)

    def eval_batch_size(self) -> int:
        """If memory is short, `infer` is given fewer, provided that its outputs have a row for each sample."""
        return 1

    @abstractmethod
    def eval_inputs(self) -> Inputs:
        """The largest that `infer` is given in validation, for planning."""

    @abstractmethod
    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        """The part of evaluation that runs on the device. Like `loss`, it is also run on fake tensors."""

    def outputs(self, infer: Infer, inputs: Inputs) -> Any:
        """What `score` and `pictures` are given. A recurrent network calls `infer` once for each time step."""
        return infer(inputs)

    def score(self, inputs: Inputs, outputs: Any) -> list[Any]:
        """A small record for each sample, computed on the host."""
        raise NotImplementedError

    def summarise(self, model: nn.Module, records: list[Any]) -> dict[str, float]:
        """The official metrics, from every sample's record in the split's order."""
        raise NotImplementedError

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        """The metric that picks best.pt. `step` may stand for one, and then the latest is the best."""
        raise NotImplementedError

    def pictures(self, inputs: Inputs, outputs: Any) -> dict[str, Array]:
        """RGB pictures of an evaluation batch, by name."""
        return {}

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        """Write results in the benchmark's format and a picture of each, and return what was written."""
        raise NotImplementedError
