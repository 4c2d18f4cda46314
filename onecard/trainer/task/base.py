"""`onecard.Task`: a network, its data and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor, nn

from onecard.config.schema import Config
from onecard.messages import UserError
from onecard.models.numerics import at_least_fp32
from onecard.trainer.task.catalogue import CatalogueHooks
from onecard.trainer.task.datasets import Items
from onecard.trainer.task.hooks import IMAGE, ResultHooks, TrainingHooks, WeightHooks
from onecard.trainer.task.optimizers import build_optimizer
from onecard.trainer.task.samples import Sample, Samples  # noqa: F401 (a task imports them with its base class)
from onecard.trainer.task.types import Best, Inputs, Terms, Totals, Update

C = TypeVar("C", bound=Config)


class Task(WeightHooks, TrainingHooks, ResultHooks, CatalogueHooks, ABC, Generic[C]):
    """A network, its data and its loss. A new problem needs `build_model`, `dataset` and `sample_losses`.

    The other methods here default to using those three. All else is optional, and stands in the base classes:

        hooks.DataHooks           ragged inputs, and shapes for planning without data
        hooks.WeightHooks         pretrained backbones, and other people's checkpoints
        hooks.TrainingHooks       schedules, frozen parts, rewrites, and losses that couple replicas
        hooks.ResultHooks         pictures, charts, predictions and ONNX
        tabling.TableHooks        data sets that are known by name, as those of the built-in tasks are, and their tables
        catalogue.CatalogueHooks  the checks of their files, and their published figures
    """

    schema: ClassVar[type[Config]] = Config
    # The validation metric that picks best.pt; with "step", the latest is the best. It may be a property.
    best: Best = "loss", "min"

    def __init__(self, config: C) -> None:
        self.config: C = config
        if type(self).loss is Task.loss and type(self).updates is Task.updates:
            self.loss_adds_over_samples = True

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the network, on the CPU."""

    def dataset(self, split: str) -> Any:
        """Return a `torch.utils.data.Dataset` for `train`, `val`, or whatever `data.split` names."""
        raise UserError(f"{type(self).__name__} has no data. Give it a method dataset(self, split).")

    def sample_losses(self, model: nn.Module, batch: Any) -> Tensor | Terms:
        """Return each sample's loss, [N]; or a dict of such tensors, with `loss` and any metrics.

        `batch` is what a DataLoader would make of the data set's items.
        """
        if not self.loss_adds_over_samples or type(self).loss is not Task.loss:
            raise UserError(
                f"{type(self).__name__} has nothing to validate with. Give it a method sample_losses(self, model, "
                "batch), or infer and score; or set train.validate=false."
            )
        raise UserError(f"{type(self).__name__} has no loss. Give it a method sample_losses(self, model, batch).")

    def preprocess(self, image: Image.Image) -> Tensor:
        """Turn an RGB image into an input of the network, for `predict`. The default is the val set's `transform`.

        It may take several images instead, and then returns the network's input, or a tuple of its inputs.
        """
        dataset = getattr(self.eval_set("val"), "dataset", None)
        if not (transform := getattr(dataset, "transform", None)):
            raise self._lacks("preprocess(self, image) that gives a tensor", "predict has only image files to go by")
        try:
            return transform(image)
        except (TypeError, KeyError) as error:
            raise self._lacks("preprocess(self, image)", f"its data's transform takes no image ({error})") from error

    # For a step that is more than a mean over samples

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> Terms:
        """Return one replica's share of the step's `loss`, and of any other terms to log.

        A replica is one published GPU's part of the batch. The shares must add up to the step's value, so divide by
        an entry of `totals`: `samples`, `replicas`, or a name from `counts`.
        """
        return {name: each.sum() / totals["samples"] for name, each in self._by_sample(model, inputs).items()}

    def counts(self, inputs: Inputs) -> dict[str, float]:
        """Count a replica's part of the loss's denominators. `totals` holds their sums over the whole batch."""
        return {}

    def updates(self, model: nn.Module) -> list[Update]:
        """Return the optimisers, each with its loss. They are applied in order, each on the whole batch."""
        return [Update(build_optimizer(self.config.optim, model.parameters()), self.loss)]

    # For metrics that are more than a mean over samples

    def infer(self, model: nn.Module, inputs: Inputs) -> Any:
        """Run the network for evaluation. This is the only part of evaluation that runs on the device."""
        return model(*inputs.values()) if IMAGE in inputs else self._by_sample(model, inputs)

    def score(self, inputs: Inputs, outputs: Any) -> list[Any]:
        """Return a small record for each sample of a batch. This runs on the host."""
        if not isinstance(outputs, Mapping) or any(getattr(value, "ndim", None) != 1 for value in outputs.values()):
            raise self._lacks("score(self, inputs, outputs)", "its outputs are no dict of one number for each sample")
        return [dict(zip(outputs, row, strict=True)) for row in zip(*map(Tensor.tolist, outputs.values()), strict=True)]

    def summarise(self, model: nn.Module, records: list[Any]) -> dict[str, float]:
        """Return the metrics, from every sample's record in the split's order."""
        if not isinstance(records[0], Mapping):
            raise self._lacks("summarise(self, model, records)", "its records are no dicts of numbers")
        return {name: float(np.mean([record[name] for record in records])) for name in records[0]}

    def _by_sample(self, model: nn.Module, inputs: Inputs) -> Terms:
        items = self.train_set() if self.has_a_dataset() else None
        found = self.sample_losses(model, items.as_batch(inputs) if isinstance(items, Items) else inputs)
        terms = found if isinstance(found, dict) else {"loss": found}
        samples = len(next(iter(inputs.values())))
        if "loss" not in terms or any(getattr(each, "shape", None) != (samples,) for each in terms.values()):
            raise UserError(
                "sample_losses must give one value for each sample, with shape [N], or a dict of such that has 'loss'. "
                "Use reduction='none', and take a mean over the other axes only."
            )
        return {name: at_least_fp32(each) for name, each in terms.items()}

    def __init_subclass__(cls, **options: Any) -> None:
        """Take `joined_loss` from a subclass that changes `loss` or `updates`, since it restates the old `loss`."""
        super().__init_subclass__(**options)
        for base in cls.__bases__:
            if issubclass(base, Task) and base.joined_loss is not Task.joined_loss:
                inherits = base.joined_loss is cls.joined_loss and "joined_loss" not in vars(cls)
                if inherits and (base.loss, base.updates) != (cls.loss, cls.updates):
                    cls.joined_loss = Task.joined_loss  # type: ignore[method-assign]
