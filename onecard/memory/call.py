"""One call of somebody else's model: which of its arguments hold the batch, and what the caller has switched on."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from onecard.config.schema import MemoryConfig
from onecard.memory.budgets import Budget
from onecard.memory.nests import Nest
from onecard.memory.precision import Precision
from onecard.memory.savings import Savings
from onecard.memory.scheduled.refusal import Unschedulable
from onecard.step_types import Forward, Inputs, Totals


@dataclass(frozen=True)
class Settings:
    memory: MemoryConfig
    replicas: int = 1
    reserve: int | None = None  # bytes for the optimiser and the loss. None estimates them.
    calls: int = 1  # before one backward
    budget: Budget | None = None  # in place of the one that `memory` names
    cuda_rules: bool = False  # whether the caller's autocast on the CPU follows them
    with_loss: bool = False  # what is called is a loss, which calls the model, on a batch that may be on the host
    must_fit: bool = True  # if not, the plan is the one that comes nearest
    savings: Savings | None = None  # in place of a plan's


class Call:
    """The batch is the first axis of the first tensor that has one, and of every other that is as long there."""

    def __init__(
        self,
        model: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        settings: Settings,
    ) -> None:
        self.model, self.function, self.settings = model, function, settings
        self.tensors: list[Tensor] = []
        self.arguments = Nest((tuple(args), kwargs), self.tensors)
        self.samples = next((len(each) for each in self.tensors if each.ndim), 0)
        named = {str(index): each for index, each in enumerate(self.tensors)}
        self.inputs = {key: each for key, each in named.items() if each.ndim and len(each) == self.samples}
        self.shared = {key: each for key, each in named.items() if key not in self.inputs}

        parameters = list(model.parameters())
        self.device, learning = parameters[0].device, tuple(each.requires_grad for each in (*parameters, *self.tensors))
        self.needs_backward = torch.is_grad_enabled() and any(learning)
        name = "fp64" if parameters[0].dtype == torch.float64 else "fp32"
        if torch.is_autocast_enabled(self.device.type):
            name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(torch.get_autocast_dtype(self.device.type), name)
        self.precision = Precision(name, as_given=True, own_rules=self.device.type == "cpu" and not settings.cuda_rules)
        forms = tuple((each.ndim, each.dtype, each.device) for each in self.tensors)
        modes = model.training, torch.is_inference_mode_enabled(), self.needs_backward and learning
        self.kind: Hashable = self.precision, parameters[0].dtype, self.device, forms, modes
        self.shapes = tuple((each.shape, each.dim_order()) for each in self.tensors)

    def replicas(self) -> list[Inputs]:
        """As DataParallel scatters them."""
        parts = (each.chunk(self.settings.replicas) for each in self.inputs.values())
        return (
            [self.inputs]
            if self.settings.replicas == 1
            else [dict(zip(self.inputs, each, strict=True)) for each in zip(*parts, strict=True)]
        )

    def run(self, inputs: Inputs) -> Any:
        """The model's own code, on a replica."""
        given = inputs | self.shared
        args, kwargs = self.arguments.around(
            [
                given[str(index)].to(self.device) if self.settings.with_loss else given[str(index)]
                for index in range(len(given))
            ]
        )
        return self.function(self.model, *args, **kwargs)

    def as_forward(self, passes: int) -> tuple[Forward, dict[int, Nest]]:
        """For planning; and the nests of its results by batch size, which fill as it is counted and traced."""
        arguments, function, results = self.arguments, self.function, dict[int, Nest]()

        def flat(model: nn.Module, inputs: Inputs, shared: Totals) -> dict[str, Tensor]:
            given, outputs = dict(inputs) | dict(shared), list[Tensor]()
            tensors = [given[str(index)] for index in range(count)]
            args, kwargs = arguments.around(tensors, copy.deepcopy)
            nest = results[len(inputs[first])] = Nest(function(model, *args, **kwargs), outputs)
            if get_proxy_mode() is not None and (opaque := arguments.opaque + nest.opaque):
                what = f"a call that takes or returns a {type(opaque[0]).__name__}, which a trace cannot look into"
                raise Unschedulable(what, "Use tensors, numbers and text, in lists, tuples, dicts and dataclasses.")
            return {str(index): each for index, each in enumerate(outputs)}

        count, first = len(self.tensors), next(iter(self.inputs))
        shared = {
            key: each.detach().to("cpu", copy=True).requires_grad_(each.requires_grad)
            for key, each in self.shared.items()
        }
        wanted = tuple(key for key, each in self.inputs.items() if each.requires_grad and self.needs_backward)
        return Forward(flat, shared, wanted, self.needs_backward, passes, self.settings.with_loss), results
