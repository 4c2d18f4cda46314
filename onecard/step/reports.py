"""What `onecard.report` shows: for each kind of call how it ran, and its counted memory beside the measured.

>>> print(onecard.report(model))
ResNet in training, with gradients, under autocast
  calls               0 eager, 3 eager with offloading, 1 scheduled
  ...
"""

from dataclasses import dataclass

from onecard.messages import gib, notice
from onecard.planner.report import row

_FAR_BEYOND, _FOR_WORKSPACE = 1.2, 2**28  # times the count, and bytes beyond that


@dataclass
class CallReport:
    """One kind of call, with its backward pass. Sizes are peaks on the card, in bytes.

    Attributes:
        measured: By CUDA's allocator, for the whole process, while a plan ran. None on a CPU.
        is_exact: If not, the process had been higher before, and `measured` is only an upper bound.
        is_far_off: Whether far more was measured than counted.
        shortages: How often memory ran out, and the run went on.
    """

    name: str
    eager: int = 0
    offloading: int = 0
    scheduled: int = 0
    savings: str = ""
    counted: int = 0
    measured: int | None = None
    is_exact: bool = False
    is_far_off: bool = False
    plans: int = 0
    planning_seconds: float = 0
    shortages: int = 0

    def note_run(self, counted: int, before: int | None, after: int, unseen: int) -> None:
        """Take a plan's count, the allocator's peak before and after it ran, and what other tensors held meanwhile."""
        is_largest, self.counted = counted > self.counted, max(counted, self.counted)
        if before is None:
            return
        if after > max(before, _FAR_BEYOND * self.counted + unseen + _FOR_WORKSPACE) and not self.is_far_off:
            self.is_far_off = True
            notice(
                f"{self.name} was counted at {gib(self.counted)}, and the card's allocator measured {gib(after)}. "
                "If memory runs out, the plan is made smaller. onecard.report(model) has the figures."
            )
        if after > before or is_largest:
            self.measured, self.is_exact = after, after > before

    def __str__(self) -> str:
        measured = "not on a CPU" if self.measured is None else "at most " * (not self.is_exact) + gib(self.measured)
        rows = {"calls": f"{self.eager} eager, {self.offloading} eager with offloading, {self.scheduled} scheduled"}
        if self.plans:
            rows |= {"savings": self.savings, "counted peak": gib(self.counted), "measured peak": measured}
            rows["plans"] = f"{self.plans}, made in {self.planning_seconds:.1f} s"
        rows |= {"out of memory": f"{self.shortages} time(s), and went on"} if self.shortages else {}
        return "\n".join([self.name, *map(row, rows, rows.values())])


class Report(list[CallReport]):
    """A `CallReport` for each kind of call."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "The model has not been called yet."
