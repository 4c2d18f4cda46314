"""What there is room for, on the card and in the host's RAM. `device/budgets.py` finds the numbers."""

from typing import NamedTuple

# The share of RAM that a wrapped model's plans can fill. The pool grows with each graph, and each buffer ends in a gap.
WITHOUT_GAPS = 31 / 32


class Idle(NamedTuple):
    """The bytes of the optimisers' state that could wait in RAM, and the time that this would add to a call."""

    size: int = 0
    seconds: float = 0


class Budget(NamedTuple):
    """The bytes that a plan may use, and those of them that are taken already."""

    card: int | None  # for tensors. None asks for the least.
    host: int = 0  # for what is offloaded
    reserved: int | None = None  # for tensors with workspace and the allocator's waste. None is no limit.
    fixed: int = 0  # taken by what is not in the graph, such as the weights
    between: int = 0  # taken by other calls, between this one's forward and backward pass
    floor: int = 0  # a peak that the run reaches anyway, so that asking for less would gain nothing
    idle: Idle = Idle()  # the part of `fixed` that a plan may offload

    @property
    def limit(self) -> int:
        """The peak of tensors that a plan aims for."""
        return max(self.card or 0, self.floor)

    @property
    def room(self) -> int:
        """The most of that limit that the graph's own values can have."""
        return self.limit - self.fixed + self.idle.size

    def less(self, on_card: int, on_host: int) -> "Budget":
        """Return the budget that is left when so many more bytes are taken."""
        return self._replace(fixed=self.fixed + on_card, host=self.host - on_host)

    def without_gaps(self) -> "Budget":
        """Return the budget of a wrapped model's plans, which leave some RAM for the gaps between offloaded values."""
        return self._replace(host=int(WITHOUT_GAPS * self.host))

    def holds(self, tensors: int, reserved: int) -> bool:
        """Return whether these peaks of tensors and of reserved memory are both within the budget."""
        return self.card is None or (tensors <= self.card and (self.reserved is None or reserved <= self.reserved))


UNLIMITED = Budget(2**62, 2**62)
