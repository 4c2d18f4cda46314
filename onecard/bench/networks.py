"""The network that `--model SPEC --input N,C,H,W` names, and a step of it for `onecard verify`."""

import copy
import dataclasses
import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from onecard._torch import tree_map
from onecard.bench.comparison import Result, gradients_of
from onecard.capture.specs import CPU
from onecard.messages import UserError
from onecard.trainer.buffers import copy_to_host
from onecard.trainer.dropout import seeded
from onecard.trainer.task.importing import imported
from onecard.trainer.task.types import tensors_in

MOST_SAMPLES, _MOST_VALUES = 2**16, 2**32  # in a batch, and in one of its inputs


@dataclass(frozen=True)
class Network:
    """A network's name, such as `timm:resnet50`, and the shapes of its inputs."""

    spec: str
    shapes: tuple[tuple[int, ...], ...]  # of its arguments

    @classmethod
    def parse(cls, spec: str, inputs: Sequence[str]) -> "Network":
        """Return the network that `--model` and each `--input` describe, or raise a UserError."""
        if not inputs:
            raise UserError("--model needs the shape of a batch, such as --input 256,3,224,224.")
        shapes = []
        for text in inputs:
            is_a_list = re.fullmatch(r"[\[(]?\s*[1-9]\d{0,9}(\s*[,x]\s*[1-9]\d{0,9})*\s*[\])]?", text.strip())
            shapes.append(shape := tuple(map(int, re.findall(r"\d+", text))))
            if not is_a_list or shape[0] > MOST_SAMPLES or math.prod(shape) > _MOST_VALUES:
                raise UserError(
                    f"--input {text} is not valid: it must be a shape such as 256,3,224,224, "
                    f"of at most {MOST_SAMPLES:,} samples and 2^32 values."
                )
        if len({shape[0] for shape in shapes}) > 1:
            raise UserError("Every --input must begin with the same number of samples.")
        return cls(spec, tuple(shapes))

    def build(self) -> nn.Module:
        """Build the network in training mode, with the same random weights every time. Nothing is downloaded."""
        with seeded(0, CPU):
            model = self._create()
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise UserError(f"--model {self.spec} gave a {type(model).__name__}. It must give a module with weights.")
        return model.train()

    def inputs(self, samples: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Return random inputs for this many samples, the same every time."""
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(samples, *shape[1:], generator=generator).to(device, dtype) for shape in self.shapes]

    def _create(self) -> Any:
        library, _, name = self.spec.partition(":")
        if library == "timm":
            import timm  # slow to import

            self._require_among(name := name.partition(".")[0], timm.list_models())
            return timm.create_model(name)
        if library == "torchvision":
            from torchvision import models

            self._require_among(name, models.list_models())
            builder = models.get_model_builder(name)
            return builder(weights_backbone=None) if re.search("segm|detec", builder.__module__) else builder()
        found = imported(self.spec, "--model")
        return found if isinstance(found, nn.Module) else found()

    def _require_among(self, name: str, names: list[str]) -> None:
        if name not in names:
            close = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
            raise UserError(f"--model {self.spec} is unknown. The nearest names are {close}.")


def perturb_weights(model: nn.Module) -> nn.Module:
    """Convert a model to float64 in place, add noise to its weights, and return it.

    A layer that starts at zero would otherwise hide the gradients of the layers before it.
    """
    with seeded(0, CPU):
        for parameter in model.double().parameters():
            parameter.detach().add_(0.02 * torch.randn(parameter.shape, dtype=torch.float64).to(parameter.device))
    return model


def outputs_in(result: Any) -> list[Tensor]:
    """Return the tensors in a network's result, including those in a dataclass."""
    return tensors_in(tree_map(lambda each: vars(each) if dataclasses.is_dataclass(each) else each, result))


def step_of(model: nn.Module, inputs: Sequence[Tensor], parts: int = 1, as_replicas: bool = False) -> Result:
    """Run forward and backward, with a loss in which every output counts and the samples interact.

    Args:
        parts: Cut the batch into this many calls of the model, as gradient accumulation does.
        as_replicas: Let only the first call change the buffers, as DataParallel does.
    """
    before = {name: each.clone() for name, each in model.named_buffers()}
    leaves = [each.clone().requires_grad_() for each in inputs]
    outputs = list[Tensor]()
    with seeded(1, leaves[0].device):
        for index, part in enumerate(zip(*(each.chunk(parts) for each in leaves), strict=True)):
            is_a_copy = index and as_replicas
            outputs += outputs_in(functional_call(model, copy.deepcopy(before), part) if is_a_copy else model(*part))
    floats = torch.cat([each.flatten().double() for each in outputs if each.is_floating_point()] or [torch.zeros(0)])
    if not floats.requires_grad:
        raise UserError("This model returns no tensor with a gradient. Return tensors, in lists, tuples or dicts.")
    loss = (floats / floats.detach().abs().mean().clamp(min=1e-30) + 1).asinh().square().mean().sqrt()
    loss.backward()
    named = dict(model.named_parameters()) | {f"input {index}": each for index, each in enumerate(leaves)}
    return Result(loss.item(), gradients_of(named), copy_to_host(dict(model.named_buffers())))
