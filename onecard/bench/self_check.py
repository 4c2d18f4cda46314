"""The check on the card for a task: a small step of its network with the plan's savings, against the plain step."""

from dataclasses import replace

import torch

from onecard.bench.comparison import Comparison, Error, Planned
from onecard.bench.trial import samples_at_once, scaled_down
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.step.self_check import Changes, checked_kernels
from onecard.trainer.replicas import joined_losses
from onecard.trainer.savings import Savings
from onecard.trainer.setup import Setup


def checked(savings: Savings, setup: Setup, precision: Precision, device: torch.device) -> Savings:
    """Return `savings`, less what does not work on this card for the task's own network.

    Fused steps run as their parts here. Each kernel is checked when it is compiled, at the size for which it is.
    """
    config = setup.config
    if not (device.type == "cuda" and config.memory.self_check and (savings.schedules or any(savings.offloading))):
        return savings

    def find_fault(changes: Changes) -> str | None:
        check = CardCheck(setup, precision, device)
        fault = check.fault(replace(savings, compile_seconds=None).with_schedules(**changes))
        if not (fault or check.has_compared_gradients):
            raise UserError(
                "The scheduled step cannot be checked on this card, since even the plain step's gradient is not finite "
                "on the small trial inputs. memory.self_check=false skips this check."
            )
        return fault

    general = savings.scaled_down(2**30, 0, 1).with_schedules(for_copies=0)  # whatever is free on the card
    key = precision, general, config.task, config.model, config.batch.norm
    return savings.with_schedules(**checked_kernels(device, find_fault, key))


class CardCheck:
    """Compares a task's small step with the plain one: in the run's precision, and in float32, which is finer."""

    def __init__(self, setup: Setup, precision: Precision, device: torch.device) -> None:
        small = scaled_down(setup)
        if not joined_losses(small.task):  # then the plain step has no BatchNorm over several replicas
            small = small.changed({"batch.norm": "replica"} if small.config.batch.norm == "global" else {})
        self.comparison = Comparison(small, device)
        self.precisions = [Precision("fp32")] * precision.is_half + [precision]
        self.has_compared_gradients = False

    def errors(self, savings: Savings, precision: Precision) -> dict[str, Error]:
        """Return each error of a step with these savings, with its tolerance."""
        samples = samples_at_once(self.comparison.setup.task)
        small = savings.scaled_down(samples, 0, precision.width / self.precisions[-1].width)
        errors = self.comparison.errors(Planned(small), precision)
        self.has_compared_gradients |= "gradient_error" in errors
        return errors

    def fault(self, savings: Savings) -> str | None:
        """Say what is wrong with a step with these savings, if anything."""
        for precision in self.precisions:
            for name, (size, tolerance) in self.errors(savings, precision).items():
                if not size <= tolerance:
                    what = f"the {name.replace('_', ' ')} in {precision.name}"
                    return f"{what} is {size:.2g}, where rounding explains {tolerance:.2g}"
        return None
