"""The parts of a recipe that apply to any task: a slower or frozen backbone, no decay on norms, a weight average."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from onecard._torch import NormBase
from onecard.messages import UserError
from onecard.trainer.buffers import copy_to_host
from onecard.trainer.task import Task, Update

_NORMS = NormBase | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm


def backbone_parameters(task: Task[Any], model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that `optim.backbone_lr` applies to. There are none if it is 1."""
    if task.config.optim.backbone_lr == 1:
        return set()
    if found := {each for part in task.backbone(model) for each in part.parameters()}:
        return found
    raise UserError(
        "optim.backbone_lr needs to know the backbone. Give the network an attribute `backbone`, or the task a "
        "method backbone(self, model) that lists its modules."
    )


def freeze_backbone(task: Task[Any], model: nn.Module) -> None:
    """Stop the backbone's gradients if `optim.backbone_lr` is 0."""
    for parameter in backbone_parameters(task, model) if task.config.optim.backbone_lr == 0 else ():
        parameter.requires_grad_(False)


def updates_of(task: Task[Any], model: nn.Module) -> list[Update]:
    """Return the task's updates, with the parameter groups split for `optim.backbone_lr` and for weight decay."""
    optim = task.config.optim
    updates = task.updates(model)
    slower = backbone_parameters(task, model)
    spared = set() if optim.decay_norms_and_biases else _norms_and_biases(model)
    for update in updates if slower or spared else ():
        groups = []
        for group in update.optimizer.param_groups:
            for is_slower, is_spared in product((False, True), repeat=2):
                part = dict(group)
                part["params"] = [x for x in group["params"] if (x in slower, x in spared) == (is_slower, is_spared)]
                if is_slower:
                    part["lr"] = group["lr"] * optim.backbone_lr
                if is_spared:
                    part["weight_decay"] = 0.0
                if part["params"]:
                    groups.append(part)
        update.optimizer.param_groups = groups
    return updates


def _norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(module, _NORMS) or parameter.ndim < 2 or name == "bias"
    }


class Average:
    """An exponential moving average of a model's state. It is kept on the host, to leave room on the card.

    Args:
        warm_up: Limit the decay of update t to (1 + t) / (10 + t), so that the starting weights are soon forgotten.
    """

    def __init__(self, model: nn.Module, decay: float, warm_up: bool) -> None:
        self.model, self.decay, self.warm_up = model, decay, warm_up
        self.state, self.updates = dict(copy_to_host(model.state_dict())), 0

    def update(self) -> None:
        """Move the average towards the model's present state. Values that are not floats are copied."""
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates)) if self.warm_up else self.decay
        self.updates += 1
        for name, value in self.model.state_dict().items():
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                mean = self.state[name].lerp_(value.cpu(), 1 - decay)
                if not mean.sum().isfinite():  # an attention mask's -inf has no average
                    mean.copy_(torch.where(mean.isfinite(), mean, value.cpu()))
            else:
                self.state[name] = copy_to_host(value)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Load the average into the model for this context, and the model's own state afterwards."""
        own = dict(copy_to_host(self.model.state_dict()))
        self.model.load_state_dict(self.state)
        try:
            yield
        finally:
            self.model.load_state_dict(own)
