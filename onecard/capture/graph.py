"""The recorded work that a result depends on, as a description without data. Equal graphs have one plan."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import NamedTuple, cast

from onecard.capture.operators import Operator
from onecard.capture.specs import TensorSpec
from onecard.capture.values import Node, Role, Stored, Value


class Source(NamedTuple):
    """A value that has its data already."""

    spec: TensorSpec
    stored: Stored
    weight: bool | None  # for a parameter, whether it is trainable


class Call(NamedTuple):
    """An operation in a graph. It is a `Node` without the live values: its inputs go by their numbers."""

    operator: Operator
    inputs: tuple[int, ...]
    role: Role


class Graph(NamedTuple):
    """Values go by number. Each entry makes the next ones: a source one, and a call one for each output."""

    entries: tuple[Source | Call, ...]
    wanted: tuple[int, ...]  # must end whole on the card
    held: tuple[int, ...]  # may be read later, so they must be kept or be possible to recompute
    in_place: tuple[tuple[int, int], ...]  # a wanted value, and the source whose memory it may take
    samples: int | None  # the batch's size, if the caller knows it. It only guides how operations are cut.


class Recording(NamedTuple):
    """A graph, and the live objects that its numbers stand for."""

    graph: Graph
    nodes: list[Node | None]  # of each entry
    values: list[Value | None]

    def as_stored_now(self) -> "Recording":
        """Return the same recording after its sources have been moved."""
        stored = (each.stored for each in self.values if each and each.pieces)
        entries = (
            each._replace(stored=next(stored)) if isinstance(each, Source) else each for each in self.graph.entries
        )
        return self._replace(graph=self.graph._replace(entries=tuple(entries)))


def extract(
    roots: Iterable[Value], wanted: Sequence[Value], in_place: Sequence[tuple[Value, Value]], samples: int | None
) -> Recording:
    """Describe what makes the roots and the wanted values, as far back as values that have data."""
    entries: list[Source | Call] = []
    nodes: list[Node | None] = []
    values: list[Value | None] = []
    numbers: dict[Value, int] = {}
    read: list[Value] = []

    def source(value: Value) -> int:
        entries.append(Source(value.spec, value.stored, value.weight))
        nodes.append(None)
        numbers[value] = len(values)
        values.append(value)
        return numbers[value]

    for node in _ancestors([*roots, *wanted]):
        inputs = tuple([numbers[each] if each in numbers else source(each) for each in node.inputs])
        read += node.inputs
        entries.append(Call(node.operator, inputs, node.role))
        nodes.append(node)
        for reference in node.outputs:
            value = reference() if reference else None
            if value is not None and value.pieces is None:
                numbers[value] = len(values)
                values.append(value)
            else:
                values.append(None)
    goals = tuple(dict.fromkeys(numbers[each] if each in numbers else source(each) for each in wanted))
    reads = Counter(read)
    held = tuple(number for value, number in numbers.items() if value.holders or value.readers > reads[value])
    pairs = tuple(
        (numbers[new], numbers[old])
        for new, old in in_place
        if old.pieces and old in numbers and numbers[old] not in held
    )
    return Recording(Graph(tuple(entries), goals, held, pairs, samples), nodes, values)


def extract_again(recording: Recording) -> Recording | None:
    """Describe the same work after a failed run, which may have moved its sources. Return None if one is used up."""
    graph, values = recording.graph, cast(list[Value], recording.values)
    if any(each and not (each.pieces or each.node) for each in values):
        return None
    return extract([values[each] for each in graph.held], [values[each] for each in graph.wanted], (), graph.samples)


def borders(recording: Recording, steady: Container[Operator], least: int) -> list[list[Value]]:
    """Return the values that cut a graph into three: before its unsteady calls, among them, and after them.

    If those are computed first, list by list, then the first and the last part are the same graphs as last time. So a
    backbone is not planned again for another number of boxes. A part of fewer than `least` calls is not cut off.
    """
    nodes = [node for node in recording.nodes if node and not node.role.is_replayed]
    after, before = set[Node | None](), set[Node | None]()  # the unsteady calls, with what follows or precedes any
    for node in nodes:
        if node.operator not in steady or any(each.node in after for each in node.inputs):
            after.add(node)
    for node in reversed(nodes):
        if node.operator not in steady or node in before:
            before.update([node], (each.node for each in node.inputs))
    first, middle, last = set(nodes) - after, after & before, after - before
    wanted = cast(list[Value], [recording.values[number] for number in recording.graph.wanted])

    def leaving(part: Container[Node | None]) -> list[Value]:
        read = (each for node in nodes if node in after and node not in part for each in node.inputs)
        return list(dict.fromkeys(each for each in (*read, *wanted) if each.node in part))

    return [leaving(part) for part, spared in ((first, first), (middle, last)) if middle and len(spared) >= least]


class NotRecordedYet(RuntimeError):
    """A value is needed that has neither data nor a node."""


def _ancestors(roots: list[Value]) -> list[Node]:
    """Return the nodes that the roots depend on, in the order of recording, but each after those that it reads."""
    found: set[Node] = set()
    is_in_order = True
    while roots:
        if (value := roots.pop()).pieces is not None or value.node in found:
            continue
        if (node := value.node) is None:
            raise NotRecordedYet("This tensor has no data, because the step that was computing it ended in an error.")
        found.add(node)
        roots += node.inputs
        is_in_order = is_in_order and node.operator.name != "pool_rows"
    return sorted(found, key=attrgetter("serial")) if is_in_order else _topological(found)


def _topological(nodes: set[Node]) -> list[Node]:
    """Sort nodes so that each comes after those that it reads.

    Replicas that share a BatchNorm layer are recorded in turn, so the first reads what the last one makes.
    """
    makers = {node: {each.node for each in node.inputs if each.pieces is None} for node in nodes}
    readers: dict[Node | None, list[Node]] = {node: [] for node in nodes}
    for node, own in makers.items():
        for maker in own:
            readers[maker].append(node)
    heapify(ready := [(node.serial, node) for node in nodes if not makers[node]])
    order = []
    while ready:
        order.append(node := heappop(ready)[1])
        for reader in readers[node]:
            makers[reader].remove(node)
            if not makers[reader]:
                heappush(ready, (reader.serial, reader))
    return order
