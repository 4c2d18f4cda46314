"""What the recorded calls of one kind show about later ones, also of other sizes: whether they need be recorded."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onecard.capture.operators import Operator
from onecard.capture.recorder import Session
from onecard.planner.eager import Footprint, Offloading
from onecard.planner.plan import Strategy
from onecard.planner.rates import Rates
from onecard.runtime.executor import Executable

_MARGIN = 1 / 0.9  # on an extrapolation
_MOST_SIZES = 64  # that are remembered
_PLANNING = 12  # times the recording, for a graph that is new
_ALWAYS_NEW = 3  # calls in a row on one size that each had a new graph, so that the graph must depend on the values
_NEAR = 1.5  # times larger or smaller, within which a size starts from another's strategies
InputGroup = tuple[int, torch.dtype]  # the inputs with so many axes and this dtype, such as each image's boxes


class InputSize(NamedTuple):
    """The size of one of a call's tensors."""

    shape: tuple[int, ...]
    nbytes: int
    group: InputGroup


Shapes = tuple[InputSize, ...]


def shapes_of(inputs: Sequence[Tensor]) -> Shapes:
    """Return the sizes of a call's inputs. A nested tensor has no shape, and counts as flat."""
    return tuple(
        InputSize((x.numel(),) if x.is_nested else tuple(x.shape), x.numel() * x.itemsize, (x.ndim, x.dtype))
        for x in inputs
    )


@dataclass
class KnownSize(Footprint):
    """A recorded call.

    Attributes:
        held: The bytes that wait for backward when it returns.
        reserved: Those of the allocator, if they have been counted.
        is_plain: Whether its plans have needed no saving.
        is_complete: Whether its backward pass has been seen, or it has none.
        may_offload: Whether its code allows hooks on the saved tensors.
        new_graphs: How many calls in a row on this size, with this one, have had a graph that was new.
        strategies: Of its largest graph, and that graph's length, in the forward and in the backward pass.
        steady: The `operators` that each of the latest calls before it has had, if its largest input was the same.
        varied: The groups of inputs in which those calls differed from it, so that `steady` shows what they drive.
    """

    shapes: Shapes = ()
    held: int = 0
    reserved: int = 0
    is_plain: bool = True
    is_complete: bool = False
    may_offload: bool = True
    new_graphs: int = 0
    earlier_new_graphs: int = 0
    operations: int = 0
    graphs: int = 0
    launches: float = 0
    seconds: float = 0
    strategies: dict[bool, tuple[int, Strategy]] = field(default_factory=dict)
    operators: set[Operator] = field(default_factory=set)
    steady: set[Operator] = field(default_factory=set)
    varied: set[InputGroup] = field(default_factory=set)
    _varying: float = 1  # the share of its working memory that they drive, at most
    _peak_at_return: int = 0

    @property
    def is_fused(self) -> bool:
        """Whether any of its plans had fused kernels."""
        return any(each.fused for _, each in self.strategies.values())

    def note_run(self, executable: Executable, is_backward: bool, is_new: bool) -> None:
        """Count a graph that has run."""
        plan, length = executable.plan, len(executable.graph.entries)
        self.add(executable.eager_needs)
        self.operators |= executable.operators
        self.is_plain &= plan.saves_nothing
        if plan.saves_nothing:  # which also covers a backward pass that has not run yet
            self.peak = max(self.peak, plan.predicted.card - plan.budget.between)
        self.graphs += 1
        self.seconds += plan.now.seconds
        self.launches += plan.now.work.launches
        self.new_graphs = self.earlier_new_graphs + 1 if is_new else self.new_graphs
        if length > self.strategies.get(is_backward, (0,))[0]:
            self.strategies[is_backward] = length, plan.strategy

    def note_return(self, session: Session, learns: bool) -> None:
        """Count the call as it returns. `learns` says whether a backward pass is to follow."""
        self.held = session.live
        self._peak_at_return = session.peak
        self.may_offload = not session.refuses_hooks
        self.note_end(session)
        self.is_complete = not learns

    def note_end(self, session: Session) -> None:
        """Count the call again, after a backward pass."""
        self.peak = max(self.peak, session.peak)
        self.operations = session.recorded
        self.is_complete = True
        self.rise = session.peak - self.held if session.peak > self._peak_at_return else 0
        self.kept = session.live + session.gradient_bytes()
        if self.varied:
            made = (like for each in self.operators - self.steady if not each.is_view for like in each.outputs if like)
            self._varying = min(1, sum(like.nbytes for like in made) / max(1, self.needs.working))

    def growth_to(self, shapes: Shapes) -> tuple[float, float]:
        """Return how many times its memory a call on other inputs is expected to need, and how many at most.

        An axis that is twice as long may take four times the memory, as in attention. A shorter one makes up for none.
        A small input may drive all of the memory, as labels do through the logits, until calls have shown otherwise.
        """
        if not (own := sum(each.nbytes for each in self.shapes)):
            return 1, math.inf
        scale = sum(each.nbytes for each in shapes) / own
        if [each.group for each in shapes] != [each.group for each in self.shapes]:
            return scale, _MARGIN * (scale if self.can_retry else max(1, scale) ** 2)
        # Each group's bytes: as recorded, as given now, and with each axis the longer of the two.
        recorded, given, stretched = Counter[InputGroup](), Counter[InputGroup](), Counter[InputGroup]()
        for old, new in zip(self.shapes, shapes, strict=True):
            longer = math.prod(map(max, old.shape, new.shape)) * old.group[1].itemsize
            recorded[old.group] += old.nbytes
            given[old.group] += new.nbytes
            stretched[old.group] += longer if new.nbytes else old.nbytes
        if (stretch := stretched.total() / own) == 1:
            return scale, 1
        if self.can_retry:
            return scale, _MARGIN * scale
        if any(given[group] and not size for group, size in recorded.items()):  # an empty input has shown nothing
            return scale, math.inf
        expected, bound = scale, stretch**2
        for group, size in (+recorded).items():  # its share of the memory grows with it, and the rest with all inputs
            share = self._varying if group in self.varied else 1
            expected = max(expected, share * given[group] / size + (1 - share) * scale)
            bound = max(bound, share * (stretched[group] / size) ** 2 + (1 - share) * stretch**2)
        return expected, _MARGIN * bound

    def scheduled_seconds(self, rates: Rates, scale: float) -> float:
        """Estimate the scheduled step. Where a forward pass has joins, the card waits while it is recorded."""
        recording = self.operations * rates.recording
        return max(scale * self.seconds + recording / 3 * (self.graphs > 2), recording + self.launches * rates.launch)


class KnownSizes:
    """The latest recorded calls of one kind, one for each size."""

    def __init__(self) -> None:
        self.sizes: dict[Shapes, KnownSize] = {}
        self._latest = deque[KnownSize](maxlen=_ALWAYS_NEW)
        self._lost: dict[Shapes, float] = {}  # the seconds by which offloading has been slower than a plan would be

    def begin(self, shapes: Shapes) -> KnownSize:
        """Return the record of a call that is about to be recorded."""
        earlier = self.sizes.get(shapes)
        alike = [x for x in self._latest if x.is_complete and _largest(x.shapes) == _largest(shapes)]
        return KnownSize(
            shapes=shapes,
            steady=set.intersection(*[x.operators for x in alike] or [set()]),
            varied={own.group for x in alike for own, other in zip(shapes, x.shapes, strict=False) if own != other},
            earlier_new_graphs=earlier.new_graphs if earlier else 0,
        )

    def remember(self, size: KnownSize) -> None:
        """Keep the record of a call that has returned."""
        _put(self.sizes, size.shapes, size)
        self._latest.append(size)

    def by_likeness(self, shapes: Shapes) -> list[tuple[KnownSize, float, float]]:
        """Return each record with its `growth_to` these shapes. The nearest comes first."""
        found = [(size, *size.growth_to(shapes)) for size in reversed(self.sizes.values())]
        return sorted(found, key=lambda each: (each[0].shapes != shapes, abs(math.log(each[1] or 1))))

    def hints(self, shapes: Shapes) -> dict[bool, Strategy]:
        """Return the strategies of a size near to this one, for the forward and the backward pass."""
        near = (size for size, scale, _ in self.by_likeness(shapes) if size.is_complete and 1 / _NEAR < scale < _NEAR)
        size = next(near, None)
        return {key: each for key, (_, each) in size.strategies.items()} if size and not size.is_plain else {}

    def pays_to_plan(
        self, shapes: Shapes, size: KnownSize, offloading: Offloading, scheduled: float, rates: Rates
    ) -> bool:
        """Return whether to schedule a call that could offload instead. `size` is the nearest record.

        A size is planned once offloading it has lost as much time as planning takes. So at most that much is wasted.
        """
        is_planned = size.shapes == shapes and size.new_graphs < _ALWAYS_NEW
        lost = self._lost.pop(shapes, 0) + offloading.seconds - scheduled
        if offloading.excess and lost > (0 if is_planned else _PLANNING * size.operations * rates.recording):
            return True
        _put(self._lost, shapes, max(0, lost))
        return False


def _largest(shapes: Shapes) -> object:
    return max(shapes, key=lambda each: each.nbytes)


def _put(recent: dict[Shapes, Any], shapes: Shapes, value: object) -> None:
    recent.pop(shapes, None)
    recent[shapes] = value
    if len(recent) > _MOST_SIZES:
        del recent[next(iter(recent))]
