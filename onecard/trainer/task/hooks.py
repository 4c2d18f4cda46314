"""The optional methods of `onecard.Task`, in groups by purpose. Each has a default, so read only the group you need."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from onecard._torch import tree_leaves
from onecard.config.files import Settings
from onecard.config.schema import Config
from onecard.data.images import Array, read_rgb
from onecard.data.results import Results, distinct, images_in
from onecard.data.seeds import Seeds
from onecard.messages import UserError
from onecard.models.weights import Weights
from onecard.trainer.task.datasets import Items, seeded_setup
from onecard.trainer.task.deployment import OnnxSignature
from onecard.trainer.task.importing import required_arguments
from onecard.trainer.task.prediction import group_images
from onecard.trainer.task.review import Review
from onecard.trainer.task.rewriting import Rewrite, set_rewrites
from onecard.trainer.task.samples import Sample, Samples
from onecard.trainer.task.types import Infer, Inputs, Pictures, Terms, Totals, tensors_in

IMAGE = "<image>"  # the key of a prediction's input


class WeightHooks:
    """Where a run's starting weights come from."""

    config: Config
    weight_keys: ClassVar[tuple[str, ...]] = ()  # the model.* keys that fine-tuning takes from our checkpoints
    earlier_tasks: ClassVar[tuple[str, ...]] = ()  # beside its parents, whose checkpoints training may start from

    def initialise(self, model: nn.Module) -> None:
        """Set the starting weights when there is no `weights=`, for example by loading a pretrained backbone."""

    def starts_from_trained_weights(self) -> bool:
        """Return whether the loss may have little left to gain, so that a level loss is no sign of a fault."""
        return self.config.weights is not None

    def adapt_weights(self, model: nn.Module, weights: Weights, training: bool) -> Mapping[str, Tensor]:
        """Return the file's tensors as a whole state dict for `model`."""
        return weights.tensors

    @staticmethod
    def weights_in(folder: Path) -> Path | None:
        """Return the file to read when `weights=` is a folder that onecard did not write."""
        return None

    @staticmethod
    def settings_for(weights: Weights, explicit: Settings) -> Settings:
        """Return the model.* settings for a file that onecard did not write. `explicit` is what the user has set."""
        return {}


class DataHooks:
    """For data that is more than a `Dataset`, such as ragged inputs, and for planning without any data."""

    config: Config
    dataset: Callable[[str], Any]

    @classmethod
    def has_a_dataset(cls) -> bool:
        """Return whether the samples come from `dataset`, and not from a `train_set` of the task's own."""
        return cls.train_set is DataHooks.train_set

    def train_set(self) -> Samples:
        """Return the training samples. Give this and `eval_set` in place of `dataset` for ragged inputs."""
        return self.eval_set("train")

    def eval_set(self, split: str) -> Samples:
        """Return the samples to score. Training validates on `val`; `onecard eval` scores `data.split`."""
        known = vars(self).setdefault("_items", {})
        if split not in known:
            if split != "train" and self.config.seed_setup and self.has_a_dataset():
                self.train_set()  # first in every command, since the first call may draw the split for all
            with seeded_setup(self.config, Seeds(0).at("dataset", split).value):
                known[split] = Items(self.dataset(split), split)
        return known[split]

    def splits(self) -> Mapping[str, Samples]:
        """Return every split as it lies on disk, for `onecard data` to read."""
        return {"train": self.train_set(), "val": self.eval_set("val")}

    def preparation(self, device: torch.device) -> Sequence[Callable[[], None]]:
        """Return the jobs that `onecard prepare` has yet to do before this data can be trained on."""
        return []

    def collate(self, samples: Sequence[Sample]) -> Inputs:
        """Join samples into a batch. Tensors are stacked, and any other values are listed."""
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        try:
            return {key: torch.stack(each) if isinstance(each[0], Tensor) else each for key, each in columns.items()}
        except RuntimeError as error:
            raise UserError(f"The samples of a batch must have one size. Crop or pad them: {error}") from error

    def example(self) -> Sample:
        """Return a training sample of the largest shapes, for planning. Its values do not matter."""
        return self.train_set().sample(0, Seeds(0))

    def eval_inputs(self) -> Inputs:
        """Return the largest inputs that `infer` is given in validation, for planning."""
        return self.collate([self.eval_set("val").sample(0, Seeds(0))] * self.eval_batch_size())

    def eval_batch_size(self) -> int:
        """Return how many samples are scored at once.

        If memory is short, `infer` is given fewer, provided that its outputs have a row for each sample.
        """
        if not self.has_a_dataset():
            return 1
        first = (self.eval_set(split).sample(0, Seeds(0)).values() for split in ("train", "val"))
        ours, theirs = ([getattr(each, "shape", None) for each in sample] for sample in first)
        return min(32, self.config.batch.size) if ours == theirs else 1  # whole images vary in size


class TrainingHooks(DataHooks):
    """For a recipe of one's own, and for a loss that couples samples or replicas."""

    # Whether the loss is a sum over samples, so that parts of a replica may be run apart. It is with `sample_losses`.
    loss_adds_over_samples = False
    # The logged term that should fall, or None. A run says so if it does not. With several updates, name another.
    watched_loss: str | None = "loss"
    # After a change to a layer, prove its rewrite again and enter the digest that tests/test_rewrites.py then prints.
    rewrites: ClassVar[Sequence[Rewrite]] = ()
    backbone_names = "backbone"  # a regular expression for the names of the modules that `backbone` returns
    verify_settings: ClassVar[Settings] = {}  # a small batch and crop, of several replicas that can be halved

    def check_training(self) -> None:
        """Raise a UserError for settings that serve evaluation only."""

    def train_mode(self, model: nn.Module) -> None:
        """Put the network into training mode. Override this to keep some layers in eval mode."""
        model.train()

    def backbone(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return the modules that `optim.backbone_lr` slows or freezes."""
        modules = model.named_modules(remove_duplicate=False)
        return [each for name, each in modules if re.fullmatch(self.backbone_names, name)]

    def rate_factor(self, step: int, steps: int) -> float | None:
        """Return what the rates are multiplied by in a step, counted from 0; or None to follow `optim.schedule`."""
        return None

    def draws(self, rng: np.random.Generator) -> dict[str, float]:
        """Draw the random numbers that hold for the whole batch, once a step. They are added to `totals`."""
        return {}

    def replica_count(self) -> int:
        """Return how many parts a batch is cut into. Published GPUs whose losses are coupled make up one part."""
        return self.config.batch.replicas

    def smallest_replica(self) -> int | None:
        """Return the fewest samples that give every BatchNorm layer more than one value a channel.

        None means that it is detected, by running the loss on one sample.
        """
        return None if self.has_a_dataset() else 1

    def joined_loss(self, model: nn.Module, inputs: Inputs, totals: Totals, sizes: Sequence[int]) -> Terms:
        """Return the summed `loss` of consecutive replicas of `sizes`, from one forward pass on them all.

        The plain step needs it under `batch.norm=global`, unless the loss adds over samples. A subclass that changes
        `loss` or `updates` does not inherit it.
        """
        raise UserError("This task has no plain step for batch.norm=global to compare with. Use batch.norm=replica.")

    def apply_rewrites(self, model: nn.Module, on: bool = True) -> bool:
        """Give the model this task's rewrites, or take them away. Return whether it has any now."""
        return set_rewrites(model, self.rewrites if on else ())


class ResultHooks:
    """Pictures, the charts of `onecard eval`, predictions and export."""

    config: Config
    preprocess: Callable[..., Any]
    images_in_a_prediction: ClassVar[int | Literal["auto"] | None] = "auto"  # None for any number
    review_type: ClassVar[type[Review[Any]]] = Review
    # A subclass that replaces one of these gives `review_type` other values than it knows, so it gets a plain Review.
    reviewed_methods: ClassVar[tuple[str, ...]] = ("eval_set", "collate", "eval_batch_size", "infer", "outputs")

    def outputs(self, infer: Infer, inputs: Inputs) -> Any:
        """Return what `score` and `pictures` are given. A recurrent network calls `infer` once for each time step."""
        return infer(inputs)

    def sample_panels(self, sample: Sample) -> Pictures:
        """Draw a training sample, for the contact sheet of `onecard data`. Return RGB pictures by caption."""
        return {}

    def pictures(self, inputs: Inputs, outputs: Any) -> Pictures:
        """Draw an evaluation batch. Return RGB pictures by name."""
        return {}

    def split_pictures(self, samples: Samples, records: list[Any]) -> Pictures:
        """Draw what needs a whole split, such as a ranking. Return RGB pictures by name."""
        return {}

    def start_review(self, model: nn.Module, samples: Samples) -> Review[Any]:
        """Return what finds a split's worst samples, scores a constant guess, and draws the charts of `eval`."""
        is_foreign = self.overridden(*self.reviewed_methods) and not self.overridden("review_type")
        return (Review if is_foreign else self.review_type)(self, model, samples)

    def images_per_prediction(self, model: nn.Module) -> int | None:
        """Return how many images make one prediction, or None for any number.

        By default, as many as `preprocess` takes if those are several, or else as many as the network takes.
        """
        if self.images_in_a_prediction != "auto":
            return self.images_in_a_prediction
        together = len(required_arguments(self.preprocess))
        return together if together > 1 else max(1, len(required_arguments(model.forward)))

    def predict_one(self, model: nn.Module, infer: Infer, *images: Any) -> Array:
        """Return the result for one input. By default, that is the network's first output."""
        photos = [Image.fromarray(read_rgb(image, self.config.data.bits)) for image in images]
        is_joint = len(required_arguments(self.preprocess)) > 1
        tensors = tree_leaves(self.preprocess(*photos) if is_joint else [self.preprocess(photo) for photo in photos])
        if not all(isinstance(tensor, Tensor | np.ndarray) for tensor in tensors):
            raise self._lacks("preprocess that gives tensors", f"it gave a {type(tensors[0]).__name__}")
        inputs = {f"{IMAGE}{index or ''}": torch.as_tensor(tensor)[None] for index, tensor in enumerate(tensors)}
        try:
            return tensors_in(infer(inputs))[0][0].numpy()
        except KeyError as error:
            if not self.overridden("infer"):
                raise
            raise self._lacks("predict_one(self, model, infer, *images)", f"its infer wants {error}") from error

    def predict(self, model: nn.Module, infer: Infer, files: Sequence[Path], out: Path) -> list[Path]:
        """Write the results for the command's files and folders, and return what was written."""
        count = self.images_per_prediction(model) or 1
        usage = f"This network takes {count} images. Give {count} files at a time, or a folder for each of its inputs."
        groups = group_images(files if count > 1 else images_in(files), count, usage, is_nested=True)
        with Results(out) as results:
            for images, name in zip(groups, distinct([images[0].stem for images in groups]), strict=True):
                results.write(f"{name}.npy", self.predict_one(model, infer, *images), of=name)
        return results.written

    def signature(self) -> OnnxSignature | None:
        """Describe the network for export to ONNX. With None, its inputs are the first tensors of a val sample."""
        return None

    def overridden(self, *names: str) -> list[str]:
        """Return those of the methods `names` that the user's own class has replaced."""
        owners = {name: next(each for each in type(self).__mro__ if name in vars(each)) for name in names}
        return [name for name in names if not owners[name].__module__.startswith("onecard.")]

    def _lacks(self, method: str, reason: str) -> UserError:
        return UserError(f"{type(self).__name__} needs a method {method}, since {reason}.")
