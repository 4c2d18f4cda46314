"""Whether a trick computes the plain step, from a small run in float64."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from onecard.bench.trick import KeyedPlain, Trick, TrickStep
from onecard.compare.trial import random_batch, random_model, scaled_down
from onecard.engine.setup import Setup
from onecard.engine.dropout import KeyedDropout
from onecard.capture.precision import Precision
from onecard.compare.self_check import relative_error

FP64 = Precision("fp64")
# Adam divides by the gradient's size, and so magnifies the rounding of one that should be 0.
TOLERANCES = {"gradient_error": 1e-9, "buffer_error": 1e-9, "update_error": 1e-6}


@dataclass
class _Outcome:
    gradients: dict[str, Tensor] = field(default_factory=dict)  # of the first step, as the optimisers are given them
    buffers: dict[str, Tensor] = field(default_factory=dict)  # after it
    updates: dict[str, Tensor] = field(default_factory=dict)  # over two steps, so that an optimiser's state shows


class Checker:
    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device = scaled_down(setup).changed({"memory.precision": "fp64"}), device
        self.batch = random_batch(self.setup.task)
        self.has_dropout = bool(KeyedDropout(random_model(self.setup).train(), torch.empty(0)).layers)
        self._plain: dict[tuple[bool, bool], _Outcome] = {}

    def errors(self, trick: Trick, with_updates: bool) -> dict[str, float | None]:
        """Relative L2 errors. A trick that updates the weights during backward leaves no gradient to compare."""
        key = trick.keyed_dropout and self.has_dropout, with_updates
        if key not in self._plain:
            self._plain = {key: self._run(KeyedPlain() if key[0] else Trick(), with_updates)}
        plain = self._plain[key]
        own = plain if type(trick) is Trick else self._run(trick, with_updates)
        has_gradients = own.gradients or not with_updates
        return {
            "gradient_error": relative_error(own.gradients, plain.gradients) if has_gradients else None,
            "buffer_error": relative_error(own.buffers, plain.buffers),
            "update_error": relative_error(own.updates, plain.updates) if with_updates else None,
        }

    def _run(self, trick: Trick, with_updates: bool) -> _Outcome:
        model, outcome = random_model(self.setup).to(self.device), _Outcome()
        start = {name: _kept(each) for name, each in model.named_parameters() if with_updates}

        def record() -> None:
            learning = ((name, each.grad) for name, each in model.named_parameters() if each.grad is not None)
            outcome.gradients |= {name: _kept(gradient) for name, gradient in learning}

        step = TrickStep(self.setup.task, model, FP64, trick)
        step(self.batch, record)
        outcome.buffers = {name: _kept(each) for name, each in model.named_buffers() if each.is_floating_point()}
        if with_updates:
            step(self.batch)
            outcome.updates = {name: _kept(each) - start.get(name, 0) for name, each in model.named_parameters()}
        return outcome


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
