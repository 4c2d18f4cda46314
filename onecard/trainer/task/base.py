"""`onecard.Task`: a network, its data and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from onecard.config.schema import Config
from onecard.data.images import Array, read_rgb
from onecard.data.results import Results, distinct
from onecard.data.seeds import Seeds
from onecard.data.weights import Weights
from onecard.messages import UserError
from onecard.models.numerics import at_least_fp32
from onecard.trainer.task.datasets import Items, seeded_setup
from onecard.trainer.task.deployment import Signature
from onecard.trainer.task.importing import required_arguments
from onecard.trainer.task.optimizers import build_optimizer
from onecard.trainer.task.prediction import group_images
from onecard.trainer.task.review import Review
from onecard.trainer.task.rewriting import Rewrite, set_rewrites
from onecard.trainer.task.samples import Sample, Samples
from onecard.trainer.task.types import Inputs, Totals, Update, tensors_in

C = TypeVar("C", bound=Config)
# Runs `Task.infer` on the device, without autograd, and returns its result on the host in at least float32.
Infer = Callable[[Inputs], Any]
Best = tuple[str, Literal["min", "max"]]
_IMAGE = "<image>"  # the input of a prediction


class Task(ABC, Generic[C]):
    """A new problem needs the methods of the first group. Each later group is optional, and defaults to using those."""

    schema: ClassVar[type[Config]] = Config
    # The validation metric that picks best.pt; with "step", the latest is the best. It may be a property.
    best: Best = "loss", "min"
    # The logged term that should fall, or None. A run says so if it does not. With several updates, name another.
    watched_loss: str | None = "loss"

    def __init__(self, config: C) -> None:
        self.config = config
        if type(self).loss is Task.loss and type(self).updates is Task.updates:
            self.loss_adds_over_samples = True

    # A new problem

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    def dataset(self, split: str) -> Any:
        """A `torch.utils.data.Dataset`, for `train`, `val`, or whatever `data.split` names."""
        raise UserError(f"{type(self).__name__} has no data. Give it a method dataset(self, split).")

    def sample_losses(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Tensor]:
        """Each sample's loss, [N]; or a dict of such, with `loss` and other metrics. `batch` is a DataLoader's."""
        if not self.loss_adds_over_samples or type(self).loss is not Task.loss:
            raise UserError(
                f"{type(self).__name__} has nothing to validate with. Give it a method sample_losses(self, model, "
                "batch), or infer and score; or set train.validate=false."
            )
        raise UserError(f"{type(self).__name__} has no loss. Give it a method sample_losses(self, model, batch).")

    def preprocess(self, image: Image.Image) -> Tensor:
        """For `predict`: an RGB image as an input of the network. By default, by the validation set's `transform`.

        It may take several images instead, and then returns the network's input, or a tuple of its inputs.
        """
        dataset = getattr(self.eval_set("val"), "dataset", None)
        if not (transform := getattr(dataset, "transform", None)):
            raise self._lacks("preprocess(self, image) that gives a tensor", "predict has only image files to go by")
        try:
            return transform(image)
        except (TypeError, KeyError) as error:
            raise self._lacks("preprocess(self, image)", f"its data's transform takes no image ({error})") from error

    # Starting weights

    def initialise(self, model: nn.Module) -> None:
        """Called when there is no `weights=`: load a pretrained backbone, or warn that a recipe expects weights."""

    def starts_from_trained_weights(self) -> bool:
        """Whether the loss may have little left to gain, so that a level one is no sign of a fault."""
        return self.config.weights is not None

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> Mapping[str, Tensor]:
        """The file's tensors as a whole state dict for `model`."""
        return weights.tensors

    # Data that is more than a Dataset

    @classmethod
    def has_a_dataset(cls) -> bool:
        return cls.train_set is Task.train_set

    def train_set(self) -> Samples:
        return self.eval_set("train")

    def eval_set(self, split: str) -> Samples:
        """Training validates on `val`; `onecard eval` scores `data.split`."""
        known = vars(self).setdefault("_items", {})
        if split not in known:
            if split != "train" and self.config.seed_setup and self.has_a_dataset():
                self.train_set()  # first in every command, since the first call may draw the split for all
            with seeded_setup(self.config, Seeds(0).at("dataset", split).value):
                known[split] = Items(self.dataset(split), split)
        return known[split]

    def splits(self) -> Mapping[str, Samples]:
        """Every split as it lies on disk. `onecard data` reads these."""
        return {"train": self.train_set(), "val": self.eval_set("val")}

    def preparation(self, device: torch.device) -> Sequence[Callable[[], None]]:
        """The jobs that `onecard prepare` has yet to do before this data can be trained on."""
        return []

    def collate(self, samples: Sequence[Sample]) -> Inputs:
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        try:
            return {key: torch.stack(each) if isinstance(each[0], Tensor) else each for key, each in columns.items()}
        except RuntimeError as error:
            raise UserError(f"The samples of a batch must have one size. Crop or pad them: {error}") from error

    # A step that is more than a mean over samples

    loss_adds_over_samples = False  # so that parts of a replica may be scored apart. It does with `sample_losses`.

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        """One replica's share of the step's `loss`, and of any other terms to log. The shares add up."""
        return {name: each.sum() / totals["samples"] for name, each in self._by_sample(model, inputs).items()}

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

    def smallest_replica(self) -> int | None:
        """The fewest samples that give every BatchNorm layer more than one value a channel. None is found out."""
        return None if self.has_a_dataset() else 1

    # The recipe

    def train_mode(self, model: nn.Module) -> None:
        model.train()

    def updates(self, model: nn.Module) -> list[Update]:
        """Optimisers with a loss each. They are applied in order, each on the whole batch."""
        return [Update(build_optimizer(self.config.optim, model.parameters()), self.loss)]

    def backbone(self, model: nn.Module) -> Sequence[nn.Module]:
        """What `optim.backbone_lr` slows or freezes."""
        return [each for name, each in model.named_children() if name == "backbone"]

    def rate_factor(self, step: int, steps: int) -> float | None:
        """A schedule in place of `optim.schedule`: what the rates are multiplied by in a step, counted from 0."""
        return None

    # Leaner forms of layers

    # After a change to a layer, prove its rewrite again and enter the digest that tests/test_rewrites.py then prints.
    rewrites: ClassVar[Sequence[Rewrite]] = ()

    def apply_rewrites(self, model: nn.Module, on: bool = True, replays: bool = False) -> bool:
        """Give the model this task's rewrites, or take them away. Return whether it has any now."""
        return set_rewrites(model, (each for each in self.rewrites if on and (replays or not each.replays)))

    # Planning without data

    verify_settings: ClassVar[Mapping[str, Any]] = {}  # a small batch and crop, of several replicas that can be halved

    def example(self) -> Sample:
        """A training sample of the largest shapes. Its values do not matter."""
        return self.train_set().sample(0, Seeds(0))

    def eval_inputs(self) -> Inputs:
        """The largest that `infer` is given in validation."""
        return self.collate([self.eval_set("val").sample(0, Seeds(0))] * self.eval_batch_size())

    # Metrics that are more than a mean over samples

    def eval_batch_size(self) -> int:
        """If memory is short, `infer` is given fewer, provided that its outputs have a row for each sample."""
        if not self.has_a_dataset():
            return 1
        first = (self.eval_set(split).sample(0, Seeds(0)).values() for split in ("train", "val"))
        ours, theirs = ([getattr(each, "shape", None) for each in sample] for sample in first)
        return min(32, self.config.batch.size) if ours == theirs else 1  # whole images vary in size

    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        """The part of evaluation that runs on the device."""
        return model(*inputs.values()) if _IMAGE in inputs else self._by_sample(model, inputs)

    def outputs(self, infer: Infer, inputs: Inputs) -> Any:
        """What `score` and `pictures` are given. A recurrent network calls `infer` once for each time step."""
        return infer(inputs)

    def score(self, inputs: Inputs, outputs: Any) -> list[Any]:
        """A small record for each sample, computed on the host."""
        if not isinstance(outputs, Mapping) or any(getattr(value, "ndim", None) != 1 for value in outputs.values()):
            raise self._lacks("score(self, inputs, outputs)", "its outputs are no dict of one number for each sample")
        return [dict(zip(outputs, row, strict=True)) for row in zip(*map(Tensor.tolist, outputs.values()), strict=True)]

    def summarise(self, model: nn.Module, records: list[Any]) -> dict[str, float]:
        """The metrics, from every sample's record in the split's order."""
        if not isinstance(records[0], Mapping):
            raise self._lacks("summarise(self, model, records)", "its records are no dicts of numbers")
        return {name: float(np.mean([record[name] for record in records])) for name in records[0]}

    # Pictures, predictions and export

    def sample_panels(self, sample: Sample) -> dict[str, Array]:
        """RGB pictures of a training sample by caption, for the contact sheet of `onecard data`."""
        return {}

    def pictures(self, inputs: Inputs, outputs: Any) -> dict[str, Array]:
        """RGB pictures of an evaluation batch, by name."""
        return {}

    def split_pictures(self, samples: Samples, records: list[Any]) -> dict[str, Array]:
        """Likewise of what needs a whole split, such as a ranking."""
        return {}

    def start_review(self, model: nn.Module, samples: Samples) -> Review[Any]:
        """Return what finds a split's worst samples, scores a constant guess, and draws the charts of `eval`."""
        return Review(self, model, samples)

    def images_per_prediction(self, model: nn.Module) -> int | None:
        """As many as `preprocess` takes if those are several, or else as the network takes. None for any number."""
        together = len(required_arguments(self.preprocess))
        return together if together > 1 else max(1, len(required_arguments(model.forward)))

    def predict_one(self, model: nn.Module, infer: Infer, *images: Any) -> Array:
        """The result for one input. By default, the network's first output."""
        photos = [Image.fromarray(read_rgb(image)) for image in images]
        is_joint = len(required_arguments(self.preprocess)) > 1
        tensors = tree_leaves(self.preprocess(*photos) if is_joint else [self.preprocess(photo) for photo in photos])
        if not all(isinstance(tensor, Tensor | np.ndarray) for tensor in tensors):
            raise self._lacks("preprocess that gives tensors", f"it gave a {type(tensors[0]).__name__}")
        inputs = {f"{_IMAGE}{index or ''}": torch.as_tensor(tensor)[None] for index, tensor in enumerate(tensors)}
        try:
            return tensors_in(infer(inputs))[0][0].numpy()
        except KeyError as error:
            if type(self).infer is Task.infer:
                raise
            raise self._lacks("predict_one(self, model, infer, *images)", f"its infer wants {error}") from error

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        """Write the results for the command's files and folders, and return what was written."""
        groups = group_images(files, self.images_per_prediction(model) or 1)
        with Results(out) as results:
            for images, name in zip(groups, distinct([images[0].stem for images in groups]), strict=True):
                results.write(f"{name}.npy", self.predict_one(model, infer, *images), of=name)
        return results.written

    def signature(self) -> Signature | None:
        """For export to ONNX. By default the inputs are the first tensors of a validation sample."""
        return None

    def _lacks(self, method: str, reason: str) -> UserError:
        return UserError(f"{type(self).__name__} needs a method {method}, since {reason}.")

    def _by_sample(self, model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
        items = self.train_set() if self.has_a_dataset() else None
        found = self.sample_losses(model, items.as_batch(inputs) if isinstance(items, Items) else inputs)
        terms, samples = found if isinstance(found, dict) else {"loss": found}, len(next(iter(inputs.values())))
        if "loss" not in terms or any(getattr(each, "shape", None) != (samples,) for each in terms.values()):
            raise UserError(
                "sample_losses must give one value for each sample, with shape [N], or a dict of such that has 'loss'. "
                "Use reduction='none', and take a mean over the other axes only."
            )
        return {name: at_least_fp32(each) for name, each in terms.items()}
