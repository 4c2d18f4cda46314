"""`onecard.Task`: a network, its data and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from onecard.config.files import Settings
from onecard.config.schema import Config
from onecard.data.images import Array, ImageFile, read_rgb
from onecard.data.results import Results, distinct, images_in
from onecard.data.splits import HoldOut
from onecard.deployment import Signature
from onecard.messages import UserError
from onecard.models.numerics import at_least_fp32
from onecard.seeds import Seeds
from onecard.step_types import Inputs, Totals, Update, tensors_in
from onecard.tasks.datasets import Items
from onecard.tasks.optimizers import build_optimizer
from onecard.tasks.samples import Sample, Samples
from onecard.weights import Weights

C = TypeVar("C", bound=Config)
# Runs `Task.infer` on the device, without autograd, and returns its result on the host in at least float32.
Infer = Callable[[Inputs], Any]
_IMAGE = "<image>"  # the input of a prediction


class Task(ABC, Generic[C]):
    """A new problem needs the methods of the first group. Each later group is optional, and defaults to using those."""

    schema: ClassVar[type[Config]] = Config
    best: ClassVar[tuple[str, Literal["min", "max"]]] = "loss", "min"  # the validation metric that picks best.pt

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
        """Each sample's loss, [N]; or a dict of such, with `loss` and other metrics. `batch` is a DataLoader's.

        It is also run on fake tensors, so no shape may depend on the data and no value may be read on the host.
        """
        raise UserError(f"{type(self).__name__} has no loss. Give it a method sample_losses(self, model, batch).")

    def preprocess(self, image: Image.Image) -> Tensor:
        """For `predict`: an RGB image as the network's input. By default, by the validation set's `transform`."""
        if transform := getattr(getattr(self.eval_set("val"), "dataset", None), "transform", None):
            return transform(image)
        raise UserError(
            f"To predict, {type(self).__name__} needs a method preprocess(self, image) that gives a tensor."
        )

    # Starting weights

    weight_keys: ClassVar[tuple[str, ...]] = ()  # the model.* keys that fine-tuning takes from our checkpoints
    earlier_tasks: ClassVar[tuple[str, ...]] = ()  # beside its parents, whose checkpoints training may start from

    def initialise(self, model: nn.Module) -> None:
        """Called when there is no `weights=`: load a pretrained backbone, or warn that a recipe expects weights."""

    @classmethod
    def weights_in(cls, folder: Path) -> Path | None:
        """The file to read when `weights=` is a folder of somebody else's."""
        return None

    @classmethod
    def settings_for(cls, weights: Weights, explicit: Settings) -> Settings:
        """The model.* settings that a file of somebody else's needs."""
        return {}

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> Mapping[str, Tensor]:
        """The file's tensors as a whole state dict for `model`."""
        return weights.tensors

    # Data that is more than a Dataset

    sample_settings: ClassVar[Mapping[str, Any]] = {}  # of the scaled-down run on a built-in sample
    sample_note: ClassVar[str] = "Its scores show fitting, not generalisation."

    @classmethod
    def has_a_dataset(cls) -> bool:
        return cls.train_set is Task.train_set

    def train_set(self) -> Samples:
        return self.eval_set("train")

    def eval_set(self, split: str) -> Samples:
        """Training validates on `val`; `onecard eval` scores `data.split`."""
        known = vars(self).setdefault("_items", {})
        return known.get(split) or known.setdefault(split, Items(self.dataset(split), split))

    def splits(self) -> Mapping[str, Samples]:
        """Every split as it lies on disk. `onecard data` reads these."""
        return {"train": self.train_set(), "val": self.eval_set("val")}

    @cached_property
    def hold_out(self) -> HoldOut:
        """A run keeps what this held out."""
        return HoldOut(self.config.data.val_fraction, self.config.data.split_by)

    def data_help(self) -> str:
        """How to get the data set that `data.name` names."""
        return ""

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

    loss_adds_over_samples = False  # so that a replica may run in smaller chunks. It does with `sample_losses`.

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

    def check_training(self) -> None:
        """Raise a UserError for settings that serve evaluation only."""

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

    # Planning without data

    verify_settings: ClassVar[Mapping[str, Any]] = {}  # a small batch and crop, of several replicas that can be halved

    def example(self) -> Sample:
        """A training sample of the largest shapes. Its values do not matter."""
        return self.train_set().sample(0, Seeds(0))

    def eval_inputs(self) -> Inputs:
        """The largest that `infer` is given in validation."""
        return self.collate([self.eval_set("val").sample(0, Seeds(0))] * self.eval_batch_size())

    def published_counts(self) -> tuple[float, float] | None:
        """The samples in an epoch and the images in a validation, for an estimate of the hours."""
        return None

    def validated_images(self) -> float:
        """Those at hand, as so many of `eval_inputs`' size."""
        return len(self.eval_set("val"))

    # Metrics that are more than a mean over samples

    def eval_batch_size(self) -> int:
        """If memory is short, `infer` is given fewer, provided that its outputs have a row for each sample."""
        if not self.has_a_dataset():
            return 1
        first = (self.eval_set(split).sample(0, Seeds(0)).values() for split in ("train", "val"))
        ours, theirs = ([getattr(each, "shape", None) for each in sample] for sample in first)
        return min(32, self.config.batch.size) if ours == theirs else 1  # whole images vary in size

    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        """The part of evaluation that runs on the device. Like `loss`, it is also run on fake tensors."""
        return model(inputs[_IMAGE]) if _IMAGE in inputs else self._by_sample(model, inputs)

    def outputs(self, infer: Infer, inputs: Inputs) -> Any:
        """What `score` and `pictures` are given. A recurrent network calls `infer` once for each time step."""
        return infer(inputs)

    def score(self, inputs: Inputs, outputs: Any) -> list[Any]:
        """A small record for each sample, computed on the host."""
        return [dict(zip(outputs, row, strict=True)) for row in zip(*map(Tensor.tolist, outputs.values()), strict=True)]

    def summarise(self, model: nn.Module, records: list[Any]) -> dict[str, float]:
        """The metrics, from every sample's record in the split's order."""
        return {name: float(np.mean([record[name] for record in records])) for name in records[0]}

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        """`best`, where that depends on the config. `step` may stand for a metric, and then the latest is the best."""
        return self.best

    # Pictures, predictions and export

    images_in_a_prediction: ClassVar[int | None] = 1  # None for any number

    def sample_panels(self, sample: Sample) -> dict[str, Array]:
        """RGB pictures of a training sample by caption, for the contact sheet of `onecard data`."""
        return {}

    def class_pixels(self, sample: Sample) -> dict[str, int]:
        """Of a sample from `splits`, for the classes' shares in `onecard data`."""
        return {}

    def class_colours(self) -> dict[str, Sequence[int]]:
        """In RGB, for the contact sheet's legend."""
        return {}

    def pictures(self, inputs: Inputs, outputs: Any) -> dict[str, Array]:
        """RGB pictures of an evaluation batch, by name."""
        return {}

    def split_pictures(self, samples: Samples, records: list[Any]) -> dict[str, Array]:
        """Likewise of what needs a whole split, such as a ranking."""
        return {}

    def predict_one(self, model: nn.Module, infer: Infer, *images: Any) -> Array:
        """The result for one input. By default, the network's first output for an image."""
        image: ImageFile = images[0]
        return tree_leaves(infer({_IMAGE: self.preprocess(Image.fromarray(read_rgb(image)))[None]}))[0][0].numpy()

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        """Write the results for the command's files and folders, and return what was written."""
        images = images_in(files)
        with Results(out) as results:
            for image, name in zip(images, distinct([each.stem for each in images]), strict=True):
                results.write(f"{name}.npy", self.predict_one(model, infer, image), of=name)
        return results.written

    def signature(self) -> Signature:
        """For export to ONNX. By default, an image of the size of a validation sample's first tensor."""
        first = tensors_in(self.eval_inputs())[0] if self.has_a_dataset() else None
        if first is None or first.ndim != 4:
            raise UserError(f"{type(self).__name__} has no ONNX export. Name a .safetensors file as out=.")
        return Signature({"image": first.shape[1]}, ("output",), (first.shape[2], first.shape[3]), multiple=None)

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
