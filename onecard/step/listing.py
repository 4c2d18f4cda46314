"""A recorded graph, and what each stage of planning makes of it, as text that reads like Python.

    # model.py:12 in stem.0: return self.stem(x)
    v2: float32[8, 16, 32, 32] = convolution(x0, w1, stride=[1, 1], ...)

A value goes by its number in the graph. It begins with `w` for a weight, `x` for another tensor that had data, and
`v` for a result. `docs/code.md` follows a small network through the stages.
"""

import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from pathlib import Path

from onecard.capture.graph import Source
from onecard.capture.operators import Dispatched, Slot
from onecard.capture.specs import SMALL
from onecard.planner.program import Action, Instruction, Var
from onecard.planner.report import savings_of
from onecard.step.explanations import Trace


def listing_of(traces: Sequence[Trace]) -> str:
    """Return the text for some graphs, one after the other."""
    lines = []
    for number, trace in enumerate(traces, 1):
        listing, title = _Listing(trace), f"# Graph {number} of {len(traces)}"
        lines += [f"{title}, stage 1: as recorded", *listing.recorded(), ""]
        if not trace.plan:
            lines += [f"{title} is not planned: the step runs eagerly", ""]
            continue
        lines += [f"{title}, stage 2: cut into phases and segments", *listing.segments(is_final=False), ""]
        lines += [
            f"{title}, stage 3: {', '.join(savings_of(trace.plan.strategy))}",
            *listing.segments(is_final=True),
            "",
        ]
        lines += [f"{title}, stage 4: the large values that wait between segments, and where", *listing.waits(), ""]
    return "\n".join(lines)


class _Listing:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.names: list[str] = []  # of the graph's values
        for entry in trace.graph.entries:
            letters = (
                ["x" if entry.weight is None else "w"]
                if isinstance(entry, Source)
                else "v" * len(entry.operator.outputs)
            )
            self.names += [f"{letter}{number}" for number, letter in enumerate(letters, len(self.names))]
        self.temporaries: dict[Var, int] = defaultdict(count().__next__)  # such as a chunk's part of a sum
        self.latest = ""  # comment

    def recorded(self) -> Iterator[str]:
        names = iter(self.names)
        for index, entry in enumerate(self.trace.graph.entries):
            if isinstance(entry, Source):
                yield f"{next(names)}: {entry.spec}"
                continue
            made = [f"{name}: {like}" for like, name in zip(entry.operator.outputs, names, strict=False) if like]
            operands = [*(self.names[each] for each in entry.inputs), *map(repr, self.trace.numbers[index])]
            if isinstance(entry.operator, Dispatched):
                arguments = entry.operator.arguments.items()
                operands += [f"{name}={each}" for name, each in arguments if each and Slot.__name__ not in repr(each)]
            yield from self._comment(index, entry.role.is_backward, "")
            yield f"{', '.join(made)} = {entry.operator.name}({', '.join(operands)})"
        yield f"return {', '.join(self.names[each] for each in self.trace.graph.wanted)}".strip()

    def segments(self, is_final: bool) -> Iterator[str]:
        """List each segment's own instructions or, if `is_final`, all that run: the recomputed and fused ones too."""
        schedule = self.trace.plan.placement.schedule
        program, own = schedule.program, defaultdict(list)
        for instruction in program.instructions:
            own[instruction.segment].append(instruction)
        for (chunks, _), indices in groupby(range(program.end), program.slots.__getitem__):
            indent = "    " * bool(chunks)
            if chunks:
                yield f"for {'tile' if chunks.directions else 'chunk'} in range({len(chunks)}):"
            for index in indices:
                instructions, self.latest = schedule.segments[index].instructions if is_final else own[index], ""
                if instructions:
                    yield (
                        f"{indent}# segment {index}" + f", {_mib(schedule.segments[index].peak)} at its peak" * is_final
                    )
                for instruction in instructions:
                    yield from self._comment(instruction.entry, instruction.role.is_backward, indent)
                    is_again = instruction.role.is_replayed or any(
                        part.segment < index and part.work.launches for part in instruction.parts or [instruction]
                    )
                    yield indent + self._statement(instruction) + "  # recomputed" * is_again

    def waits(self) -> Iterator[str]:
        placement = self.trace.plan.placement
        offloaded = [var for pieces in placement.transfers.offloaded.values() for var, _ in pieces]
        for var, start, end, _ in sorted(placement.schedule.waits, key=lambda wait: wait.start):
            if var.size > SMALL and start < placement.schedule.program.end:
                pieces, away = len(var.chunks) if var.chunks else 1, offloaded.count(var)
                until = f"segment {end}" if end < placement.schedule.program.end else "later"
                where = f"{away} in RAM" if away else "on the card"
                yield f"{self._name(var)}: {pieces} x {_mib(var.size)}, from segment {start} until {until}, {where}"

    def _statement(self, instruction: Instruction) -> str:
        reads, makes = (
            ", ".join(map(self._name, side)) for side in (instruction.reads, instruction.makes or instruction.totals)
        )
        if instruction.merge:
            return f"{makes} = merge_{instruction.merge.name.lower()}({reads})"
        name = (
            f"fused[{', '.join(part.name for part in instruction.parts)}]"
            if instruction.action is Action.FUSED
            else instruction.name
        )
        return f"{makes} = {name}({reads})"

    def _name(self, var: Var) -> str:
        name = f"t{self.temporaries[var]}" if var.number is None else self.names[var.number]
        return f"{name}[{'tile' if var.chunks.directions else 'chunk'}]" if var.chunks else name

    def _comment(self, entry: int, is_backward: bool, indent: str) -> Iterator[str]:
        """Give the user's line, unless it is the one that was given last."""
        if entry >= 0 and (origin := self.trace.entry_origins[entry]):
            file, line = origin.code.co_filename, origin.line
            where = f"{Path(file).name}:{line}" + f" in {origin.module}" * bool(origin.module)
            text = f"{indent}# {'backward of ' * is_backward}{where}: {linecache.getline(file, line).strip()}"
            if text != self.latest:
                yield text
            self.latest = text


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
