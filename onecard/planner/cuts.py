"""Finding the batch's axis in a graph, from its operations alone.

A cut starts at a layer such as a convolution, and spreads to every call that can follow it, forwards and backwards.
In a sequence both of the first two axes are tried, and the one with fewer joins is taken.
Any cut that the operators allow is exact, so a wrong guess here costs memory or time and never the result.
"""

from collections.abc import Callable
from functools import cached_property
from heapq import heappop, heappush

from onecard.capture.graph import Call, Graph, Source
from onecard.capture.operators import Split, View
from onecard.capture.pieces import Cut
from onecard.capture.specs import TensorSpec

_LARGE = 2**20  # bytes of a result that is worth cutting although no layer leads to it
OWN_LENGTHS = 0  # in place of a split's samples, if each of its tensors has as many as its axis is long
_Item = tuple[int, int, Cut, int]  # a call, the position of one of its tensors, that one's cut, and its samples


class Flow:
    """A graph's values by number: who makes and who reads each. `batch` has the calls that can run in chunks."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.specs: list[TensorSpec | None] = []
        self.makers: list[int] = []  # the entry
        self.first_output: list[int] = []  # of each entry
        self.readers: list[list[tuple[int, int]]] = []  # entries, each with the place among its inputs
        self.has_samples: list[bool] = []  # whether it depends on more than weights
        for index, entry in enumerate(graph.entries):
            made = (entry.spec,) if isinstance(entry, Source) else entry.operator.outputs
            if isinstance(entry, Source):
                has_samples = entry.weight is None
            else:
                has_samples = any(self.has_samples[each] for each in entry.inputs)
                for place, value in enumerate(entry.inputs):
                    self.readers[value].append((index, place))
            self.first_output.append(len(self.specs))
            self.specs += made
            self.makers += [index] * len(made)
            self.has_samples += [has_samples] * len(made)
            self.readers += [[] for _ in made]
        self.calls = {index: entry for index, entry in enumerate(graph.entries) if isinstance(entry, Call)}
        self.batch = Axis(self, self._follow)
        self.largest = self.batch.largest
        self._find_cuts()

    @property
    def samples(self) -> int:
        """The batch's size: that of the cut with the largest tensors."""
        return max(self.largest, key=self.largest.__getitem__, default=1)

    @property
    def awaits_backward(self) -> bool:
        """Whether a backward pass may follow. After one in the graph, that takes a newer result with a `grad_fn`.

        `create_graph=True` leaves such results. Non-reentrant checkpointing makes some too, but holds none of them.
        """
        backward = [index for index, call in self.calls.items() if call.role.is_backward]
        held = (
            (index, self.calls[index].role) for each in self.graph.held if (index := self.makers[each]) in self.calls
        )
        return not backward or any(role.learns and (role.is_backward or index > backward[-1]) for index, role in held)

    @cached_property
    def largest_sample(self) -> int:
        """The bytes of the largest map that chunks of one sample would leave."""
        # A matrix of the backward pass may be a weight's gradient, which no tile would make smaller.
        backward = {index for index, call in self.calls.items() if call.role.is_backward}
        sizes = (
            like.nbytes // self.batch.reached.get(number, (None, 1))[1]
            for number, like in enumerate(self.specs)
            if like and like.ndim > 1 + (self.makers[number] in backward) and self.has_samples[number]
        )
        return max(sizes, default=0)

    def outputs(self, index: int) -> range:
        """Return the numbers of the values that an entry makes."""
        return range(self.first_output[index], self.first_output[index] + len(self.calls[index].operator.outputs))

    def made_at(self, value: int) -> tuple[int, int]:
        """Return the call that makes a value, and the value's position among that call's inputs and outputs."""
        maker = self.makers[value]
        return maker, len(self.calls[maker].inputs) + value - self.first_output[maker]

    def _follow(self, index: int, position: int, cut: Cut, samples: int) -> tuple[int, Split] | None:
        split = self.calls[index].operator.split(position, cut, samples)
        return split and (samples, split)

    def _find_cuts(self) -> None:
        splits = self.batch.splits
        for index, entry in enumerate(self.graph.entries):
            cuts, chunks = entry.stored.form if isinstance(entry, Source) and entry.stored.is_owned else ((), None)
            if chunks and not chunks.directions and cuts[0]:
                readers = self.readers[self.first_output[index]]
                self.batch.spread([(*each, cuts[0], chunks.whole[0].length) for each in readers])
        for index, call in self.calls.items():
            if index not in splits and call.operator.facts.samples_in is not None:
                self._start(index, call, may_be_new=True)
        for index, call in self.calls.items():
            first = call.operator.outputs[0]
            is_large = first and first.nbytes > _LARGE and not call.operator.is_view
            if is_large and index not in splits and not call.role.is_backward:
                self._start(index, call, may_be_new=not self.largest)

    def _start(self, index: int, call: Call, may_be_new: bool) -> None:
        place = call.operator.facts.samples_in or 0
        if not call.inputs or not self.has_samples[value := call.inputs[place]]:
            return
        like = call.operator.inputs[place]
        if not like.ndim or (like.ndim == 2 and like.stride[0] < like.stride[1]):  # as for a weight's gradient
            return
        rows, maker = like.shape[0], self.calls.get(self.makers[value])
        sizes = [*self.largest, self.graph.samples]
        if may_be_new:  # a linear layer gets the samples and their tokens as one axis
            is_folded = maker and isinstance(maker.operator, View) and like.ndim == 2 and maker.operator.base.ndim > 2
            sizes += [maker.operator.inputs[0].shape[0] if maker and is_folded else None, rows]
        samples = next((each for each in sizes if each and each > 1 and rows % each == 0), None)
        if samples and rows:
            start = index, place, Cut(0, rows // samples), samples
            self.batch.spread([start if self.largest else self._best_start(start)])

    def _best_start(self, first: _Item) -> _Item:
        """Return this start, unless a sequence has another axis with fewer joins, as when its tokens come first."""
        trials = {first: Axis(self, self._follow).spread([first])}
        for value in (reached := trials[first].reached):
            like, maker = self.specs[value], self.makers[value]
            for axis, side in enumerate(like.shape[:2] if like and like.ndim == 3 and maker in self.calls else ()):
                if side > 1 and all(each.reached.get(value) != (Cut(axis), side) for each in trials.values()):
                    start = *self.made_at(value), Cut(axis), side
                    trials[start] = Axis(self, self._follow).spread([start])

        def joined(start: _Item) -> int:
            splits = trials[start].splits
            return sum(
                self.calls[index].operator.inputs[place].nbytes
                for value in reached
                for index, place in self.readers[value]
                if not (index in splits and splits[index][1].inputs[place])
            )

        return min(trials, key=joined)


class Axis:
    """One axis, followed through a graph.

    Args:
        follow: Returns a call's samples and its split, given a cut of one of its tensors, if it can be cut so.
    """

    def __init__(self, flow: Flow, follow: Callable[[int, int, Cut, int], tuple[int, Split] | None]) -> None:
        self.flow, self.follow = flow, follow
        self.splits: dict[int, tuple[int, Split]] = {}  # by call
        self.largest: dict[int, int] = {}  # for each number of samples, the bytes of the largest tensor that has them
        self.reached: dict[int, tuple[Cut, int]] = {}  # the values that have it, with their cuts and samples

    def spread(self, forwards: list[_Item]) -> "Axis":
        """Follow a cut from these calls to all that can keep it: first forwards, in the calls' order, and then back."""
        flow, backwards = self.flow, list[_Item]()
        forwards.sort()
        while forwards or backwards:
            index, *known = heappop(forwards) if forwards else backwards.pop()
            if index in self.splits or not (found := self.follow(index, *known)):  # type: ignore[arg-type]
                continue
            common, split = self.splits[index] = found
            values = (*flow.calls[index].inputs, *flow.outputs(index))
            for value, cut in zip(values, (*split.inputs, *split.outputs), strict=True):
                if not isinstance(cut, Cut) or value in self.reached or not (like := flow.specs[value]):
                    continue
                if (samples := common or like.shape[cut.axis]) == 1:
                    continue
                self.reached[value] = cut, samples
                self.largest[samples] = max(self.largest.get(samples, 0), like.nbytes)
                if (maker := flow.makers[value]) != index and maker in flow.calls:
                    backwards.append((*flow.made_at(value), cut, samples))
                if maker == index or flow.has_samples[value]:
                    for reader in flow.readers[value]:
                        heappush(forwards, (*reader, cut, samples))
        return self
