"""The chunk sizes that are worth trying for the scheduled step. Each takes a trace, and so some seconds."""

from collections.abc import Iterator

from onecard.config.schema import MemoryConfig
from onecard.memory.rehearsal import Rehearsal
from onecard.memory.scheduled.graph import Unschedulable
from onecard.memory.scheduled.search import least_card
from onecard.memory.scheduled.separable import require_separable


def chunk_sizes(rehearsal: Rehearsal, memory: MemoryConfig, card: int | None, is_tight: bool) -> Iterator[int]:
    """Whole replicas and then, if the loss allows, a quarter and a sixteenth. For the least memory, only the last."""
    replica = rehearsal.workload.largest_replica
    if memory.chunk is not None:
        if memory.chunk < replica:
            _require_allowed(rehearsal, memory, memory.chunk)
        yield min(memory.chunk, replica)
        return
    sizes = sorted({-(-replica // parts) for parts in ((1, 4, 16) if rehearsal.workload.may_split else (1,))})[::-1]
    # One trace, of the size that is likeliest to be chosen, shows which of the others have no chance.
    traced = sizes[-1] if card is None or is_tight else replica
    if traced < replica and not _is_allowed(rehearsal, memory, traced):
        sizes, traced = [replica], replica
    per_sample = least_card(rehearsal.captures(traced, memory.rewrites)) / traced
    room = max(card or 0, rehearsal.update_peak) - rehearsal.resting - rehearsal.gradient_bytes
    for size in [size for size in sizes[:-1] if card is not None and size * per_sample <= room] + sizes[-1:]:
        if size < replica and not _is_allowed(rehearsal, memory, size):
            yield replica
            return
        yield size


def _require_allowed(rehearsal: Rehearsal, memory: MemoryConfig, chunk: int) -> None:
    for captured in rehearsal.captures(max(2, chunk), memory.rewrites):
        require_separable(captured, max(2, chunk))
    if not rehearsal.workload.may_split:
        raise Unschedulable("this task's loss on less than a whole replica", "Leave memory.chunk unset.")


def _is_allowed(rehearsal: Rehearsal, memory: MemoryConfig, chunk: int) -> bool:
    try:
        _require_allowed(rehearsal, memory, chunk)
    except Unschedulable:
        return False
    return True
