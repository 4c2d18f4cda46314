"""The pieces of a tensor: chunks of its samples, or tiles of its spatial axes.

A tensor that is cut has a `Cut` for each axis that is divided, and a piece has a `Span` for each. A chunk has one of
each. A tile has up to three, and its "samples" are rows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

from torch import Tensor

from onecard.capture.specs import TensorSpec, resized, spec


class Cut(NamedTuple):
    """Where a tensor's samples are: `axis` is [any number, the samples, `inner`], flattened."""

    axis: int
    inner: int = 1

    def rows(self, whole: Tensor, samples: int, start: int, count: int) -> Tensor:
        """Return a view of some of the samples, in which the axis is unflattened into those three."""
        return whole.unflatten(self.axis, (-1, samples, self.inner)).narrow(self.axis + 1, start, count)

    def take(self, whole: Tensor, samples: int, start: int, count: int) -> Tensor:
        """Return some of the samples. It is a view unless the axis holds several runs of them."""
        if whole.shape[self.axis] == samples * self.inner:
            return whole.narrow(self.axis, start * self.inner, count * self.inner)
        return self.rows(whole, samples, start, count).flatten(self.axis, self.axis + 2)


class Span(NamedTuple):
    """Some of an axis's `length` samples or rows. A tile with its halo may reach beyond both ends."""

    length: int
    start: int
    count: int  # type: ignore[assignment]

    @property
    def stop(self) -> int:
        """The first row after it."""
        return self.start + self.count

    def within(self, start: int, stop: int) -> "Span":
        """Return its part between two rows, which may be empty."""
        first = max(self.start, start)
        return Span(self.length, first, max(0, min(self.stop, stop) - first))


Cuts = tuple[Cut | None, ...]  # None where a tensor is the same all along that direction
Box = tuple[Span, ...]


def entire(length: int) -> Span:
    """Return the span of a whole axis."""
    return Span(length, 0, length)


def share_of(box: Box) -> float:
    """Return the fraction of a tensor that a box covers."""
    return math.prod(span.count / span.length for span in box)


class Part(NamedTuple):
    """A tile's place along one direction. It has that share of every map, whatever the map's resolution."""

    index: int  # type: ignore[assignment]
    parts: int

    def of(self, length: int) -> Span:
        """Return its rows on an axis of this length."""
        # Rounding up lets 2,047 tokens have the borders of 2,048, so that the usual shift needs no halo.
        start, stop = (-(-each * length // self.parts) for each in (self.index, self.index + 1))
        return Span(length, start, stop - start)


class Chunks:
    """The pieces into which some axes are divided. Make one with `chunks_of`, so that equal ones are one object.

    Args:
        spans: For each of those axes. The pieces go by number, with the last axis fastest.
        directions: For tiles, which spatial axis each is: 1 for a map's last, and so on.
    """

    def __init__(self, spans: tuple[tuple[Span, ...], ...], directions: tuple[int, ...]) -> None:
        self.spans, self.directions, self.boxes = spans, directions, list(product(*spans))
        self.largest = tuple(max(own, key=lambda span: span.count) for own in spans)
        self.whole, self.share = tuple(entire(span.length) for span in self.largest), share_of(self.largest)
        self.grid = tuple(zip(directions, map(len, spans), strict=False))
        self.loop = self.grid or spans  # steps with one loop may share a phase

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        return f"Chunks({self.spans}, {self.directions})"

    @cached_property
    def shares(self) -> tuple[float, ...]:
        """Each piece's fraction of the whole."""
        return tuple(map(share_of, self.boxes))

    def overlapping(self, box: Box) -> Iterator[int]:
        """Return the numbers of the pieces that have something of a box."""
        found = [0]
        for spans, wanted in zip(self.spans, box, strict=True):
            own = [index for index, span in enumerate(spans) if span.within(wanted.start, wanted.stop).count]
            found = [outer * len(spans) + index for outer in found for index in own]
        return iter(found)


chunks_of = lru_cache(2**14)(Chunks)


def in_turn(counts: Sequence[int]) -> Chunks:
    """Return consecutive chunks that have these numbers of samples."""
    total, starts = sum(counts), accumulate(counts, initial=0)
    return chunks_of((tuple(Span(total, *each) for each in zip(starts, counts, strict=False)),), ())


class Form(NamedTuple):
    """The pieces in which a value is made or read. By default it is whole."""

    cuts: Cuts = ()
    chunks: Chunks | None = None


WHOLE = Form()


@lru_cache(2**16)
def form_of(like: TensorSpec, cuts: Cuts, chunks: Chunks) -> Form:
    """Count tiles in the tensor's own rows where that is possible, so that equal pieces have equal forms."""
    form = Form(cuts, chunks) if any(cuts) else WHOLE
    return _in_rows(like, form) if chunks.directions else form


def _in_rows(like: TensorSpec, form: Form) -> Form:
    cuts, chunks = form
    if not (chunks and has_plain_rows(like, cuts, chunks)):
        return form
    spans = tuple(
        tuple(Span(*(each * (cut.inner if cut else 1) for each in span)) for span in own)
        for cut, own in zip(cuts, chunks.spans, strict=True)
    )
    return Form(tuple(cut and Cut(cut.axis) for cut in cuts), chunks_of(spans, chunks.directions))


def are_independent(cuts: Iterable[tuple[Any, int]]) -> bool:
    """Return whether a tensor can have these cuts at once, each with its samples.

    Two may share a flattened axis, if one lies inside a row of the other.
    """
    pairs = pairwise(sorted((*cut, samples) for cut, samples in cuts if isinstance(cut, Cut)))
    return all(a != b or outer % (inner * samples) == 0 for (a, inner, samples), (b, outer, _) in pairs)


@lru_cache(2**16)
def in_common(like: TensorSpec, one: Form, other: Form) -> tuple[Cuts, Chunks, Chunks] | None:
    """Describe two forms by the same cuts, if possible, so that one can be pasted into the other."""
    (cuts, own), (other_cuts, others) = _in_rows(like, one), _in_rows(like, other)
    if own and others and (cuts, own.whole) == (other_cuts, others.whole):
        return cuts, own, others
    a, b = (each.chunks or chunks_of((), ()) for each in (one, other))
    if not are_independent(
        zip(cuts := one.cuts + other.cuts, (span.length for span in a.whole + b.whole), strict=True)
    ):
        return None
    return cuts, chunks_of((*a.spans, *zip(b.whole)), ()), chunks_of((*zip(a.whole), *b.spans), ())


def has_plain_rows(like: TensorSpec, cuts: Cuts, chunks: Chunks) -> bool:
    """Whether each piece is one slice of each axis."""
    pairs = zip(cuts, chunks.whole, strict=True)
    return all(like.shape[cut.axis] == span.length * cut.inner for cut, span in pairs if cut)


# The specs of pieces


def piece_spec(whole: TensorSpec, cuts: Cuts, box: Box) -> TensorSpec:
    """Return a piece's spec, in memory that is laid out as the whole's but has no room for the others."""
    pairs = [(cut, span) for cut, span in zip(cuts, box, strict=True) if cut]
    for cut, span in sorted(pairs, key=lambda pair: -pair[0].inner):  # rows before columns, if one axis has both
        whole = _closed_up(whole, cut, span.length, span.count)
    return whole


@lru_cache(2**16)
def _closed_up(whole: TensorSpec, cut: Cut, samples: int, count: int) -> TensorSpec:
    shape = tuple(side // samples * count if axis == cut.axis else side for axis, side in enumerate(whole.shape))
    if whole.is_dense and (samples == 1 or not 0 < count <= samples):  # as only a tile with its halo can be
        return resized(whole, shape)
    block = whole.stride[cut.axis] * cut.inner * samples

    def closed_up(distance: int) -> int:
        return distance // block * (block // samples * count) + distance % block if block else distance

    return spec(shape, tuple(map(closed_up, whole.stride)), closed_up(whole.offset), whole.dtype, whole.device)


def cut_in_memory(view: TensorSpec, step: int, samples: int) -> Cut | None:
    """Find the axis of a view that runs over the samples, when those lie `step` elements apart in its memory.

    This one rule serves every view: no other axis, and not the offset, may lead from one sample into another.
    """
    block, found = step * samples, None
    reach = view.offset % block
    for axis, (side, stride) in enumerate(zip(view.shape, view.stride, strict=True)):
        if side == 1 or stride % block == 0:
            continue
        if found is None and step % stride == 0 and side * stride % block == 0:
            found = Cut(axis, step // stride)
            reach += step - stride
        else:
            reach += (side - 1) * stride
    return found if reach < step and view.numel else None


# Copying between pieces


def overlap(target: Tensor, box: Box, source: Tensor, source_box: Box, cuts: Cuts) -> tuple[Tensor, Tensor] | None:
    """Return views of what two pieces of one value have in common."""
    taken: dict[int, int] = {}  # of each axis, the inner elements that an earlier cut has unflattened
    triples = [each for each in zip(cuts, box, source_box, strict=True) if each[0]]
    for (axis, inner), own, other in sorted(triples, key=lambda each: (-each[0][0], each[0][1])):  # type: ignore[index,misc]
        if not (common := own.within(other.start, other.stop)).count:
            return None
        cut, taken[axis] = Cut(axis, inner // taken.get(axis, 1)), inner * own.length
        target = cut.rows(target, own.count, common.start - own.start, common.count)
        source = cut.rows(source, other.count, common.start - other.start, common.count)
    return target, source


def paste(target: Tensor, box: Box, source: Tensor, source_box: Box, cuts: Cuts) -> None:
    """Copy what two pieces of one value have in common from `source` to `target`."""
    if views := overlap(target, box, source, source_box, cuts):
        views[0].copy_(views[1])


def blank(like: TensorSpec, cuts: Cuts, box: Box) -> Tensor:
    """Return memory for a piece of a dense tensor, with zeros where the piece reaches beyond it."""
    target = piece_spec(like, cuts, box).empty()
    for cut, span in zip(cuts, box, strict=True):
        for beyond in (span.within(span.start, 0), span.within(span.length, span.stop)) if cut else ():
            if cut and beyond.count:
                target.narrow(cut.axis, beyond.start - span.start, beyond.count).zero_()
    return target


class Seams(NamedTuple):
    """The rows along one direction that tiles need from their neighbours. One small tensor holds them all."""

    place: int  # of the direction, among the cuts
    axis: int
    bands: tuple[Span, ...]

    def near(self, tensor: Tensor, box: Box) -> Iterator[tuple[Tensor, Box]]:
        """Return the bands that have something of a box, each as a piece."""
        start, whole = 0, [entire(span.length) for span in box]
        for band in self.bands:
            if band.start < box[self.place].stop and box[self.place].start < band.stop:
                whole[self.place] = band
                yield tensor.narrow(self.axis, start, band.count), tuple(whole)
            start += band.count


def seams_between(cuts: Cuts, own: Chunks, wanted: Chunks) -> Iterator[Seams]:
    """For each direction, find the rows that the windows `wanted` need beyond their `own` tiles."""
    for place, (cut, owned, windows) in enumerate(zip(cuts, own.spans, wanted.spans, strict=True)):
        halos = [
            halo
            for tile, window in zip(owned, windows, strict=True)
            for halo in (window.within(0, tile.start), window.within(tile.stop, tile.length))
            if halo.count
        ]
        bands: list[Span] = []
        for halo in sorted(halos):
            if bands and halo.start <= bands[-1].stop:
                bands[-1] = bands[-1]._replace(count=max(bands[-1].stop, halo.stop) - bands[-1].start)
            else:
                bands.append(halo)
        if cut and bands:
            yield Seams(place, cut.axis, tuple(bands))
