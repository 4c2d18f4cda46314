"""Starting the last step's plan while this step is still being recorded, so that the card need not wait for Python.

Nothing is taken on trust. A turn runs once its operations have been recorded again, and it only makes new tensors.
They are used if the whole recording turns out to be that plan's graph, and are thrown away if it does not.
"""

import weakref

from onecard.capture.graph import Call, Recording, Source
from onecard.capture.values import Node, Value
from onecard.runtime.executor import Executable, Execution
from onecard.runtime.offloading import Offloader


class RunAhead:
    """Follows `pending` as it grows, and finds the graph's calls in it."""

    def __init__(self, executable: Executable, offloader: Offloader, pending: list[weakref.ref[Node]]) -> None:
        self.executable, self.pending, self._seen = executable, pending, len(pending)
        self.so_far = Recording(executable.graph, [], [])
        self.run: Execution | None = None
        program = executable.plan.program
        if not (program.sources or program.in_place):  # which it would free or write to, and could not take back
            self.run = Execution(executable, self.so_far, offloader, [])
            self._needs = executable.plan.entries_needed(executable.graph)

    def advance(self) -> None:
        """Match what has been recorded since the last call, and run the turns that are now borne out."""
        run, self.run = self.run, None  # one that has raised cannot go on
        if run is not None:
            for reference in self.pending[self._seen :]:
                if node := reference():
                    self._match(node)
            self._seen = len(self.pending)
            run.advance(int(self._needs.searchsorted(len(self.so_far.nodes), "right")))
        self.run = run

    def _match(self, node: Node) -> None:
        """Take a node if it is the graph's next call. Any other may be one whose result is never used."""
        entries, nodes, values = self.so_far.graph.entries, self.so_far.nodes, self.so_far.values
        new: list[Value | None] = []
        for entry in (entries[place] for place in range(len(nodes), len(entries))):
            if isinstance(entry, Call):
                break
            new.append(None)
        else:
            return
        if node.operator != entry.operator:
            return
        for number, value in zip(entry.inputs, node.inputs, strict=True):
            if (place := number - len(values)) >= 0 and new[place] is None and value.pieces:
                new[place] = (
                    value if Source(value.spec, value.stored, value.weight) == entries[len(nodes) + place] else None
                )
            if value is not (values[number] if place < 0 else new[place]):
                return
        nodes += [*(None for _ in new), node]
        values += [*new, *(each() if each else None for each in node.outputs)]

    def confirmed(self, executable: Executable, recording: Recording) -> Execution | None:
        """Return the run, if it has done the start of this very work."""
        nodes = self.so_far.nodes
        if self.run and executable is self.executable and recording.nodes[: len(nodes)] == nodes:
            self.run.recording = recording
            return self.run
        return None
