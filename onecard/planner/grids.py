"""Which grids of tiles the search tries."""

import math
from collections.abc import Callable, Iterator

from onecard.messages import UserError
from onecard.planner.cuts import Flow
from onecard.planner.rates import Rates
from onecard.planner.segments import SegmentSchedule
from onecard.planner.tiles import DIRECTIONS, Grid, Tiling, stored_tiles

SMALLEST_TILE = 2**18  # bytes of the largest value's
_MOST_TILES, _MOST_TILES_BY_HAND = 256, 8192
_ALIKE = 1.03


def grid_for(side: int, tiling: Tiling) -> Grid:
    """Return the coarsest grid in which no tile of any map is longer than `side`."""
    grid = tuple(-(-rows // side) for rows in tiling.longest)
    if (tiles := math.prod(grid)) > _MOST_TILES_BY_HAND:
        raise UserError(
            f"memory.tile={side} makes {tiles:,} tiles, beyond the limit of {_MOST_TILES_BY_HAND:,}. "
            "Give a larger side, or auto."
        )
    return grid if tiles > 1 else ()


def stored_grid(flow: Flow) -> Grid:
    """Return the grid in which an earlier run has left its values, since they are best read in the same tiles."""
    parts = dict(each for _, (_, chunks) in stored_tiles(flow) if chunks for each in chunks.grid)
    return tuple(parts.get(direction, 1) for direction in DIRECTIONS) if parts else ()


def grids_within(
    floor: float, tiling: Tiling, start: Grid, schedule_on: Callable[[Grid], SegmentSchedule], rates: Rates
) -> Iterator[Grid]:
    """Return ever finer grids whose fullest turn needs at most so many bytes, or else the one that comes nearest.

    Each has twice the tiles of the one before, in the direction that gains most.
    """
    grid, tried = start or (1, 1, 1), dict[Grid, int]()
    while 2 * math.prod(grid) <= min(_MOST_TILES, tiling.largest // SMALLEST_TILE):
        places = [place for place in (2, 1, 0) if tiling.longest[place] >= 2 * grid[place]]  # outer axes are preferred
        doubled = [(*grid[:place], 2 * grid[place], *grid[place + 1 :]) for place in places]
        if not (costs := {each: _floor_and_seconds(schedule_on(each), rates) for each in doubled}):
            break
        best = min(map(math.prod, costs.values()))
        grid = next(each for each, cost in costs.items() if math.prod(cost) <= _ALIKE * best)
        if tiling.largest < math.prod(grid) * tiling.flow.largest_sample:  # or a chunk would be as small
            tried[grid] = costs[grid][0]
            if tried[grid] <= floor:
                yield grid
    if tried and (least := min(tried.values())) > floor:
        yield next(grid for grid, own in tried.items() if own <= _ALIKE * least)


def _floor_and_seconds(schedule: SegmentSchedule, rates: Rates) -> tuple[int, float]:
    shared = {first: sum(var.size for var in each) for first, each in schedule.shared.items()}
    pairs = list(zip(schedule.segments, schedule.program.slots, strict=True))
    seconds = sum(rates.seconds(segment.work) * (len(chunks) if chunks else 1) for segment, (chunks, _) in pairs)
    return max(segment.peak + shared.get(first, 0) for segment, (_, first) in pairs), seconds
