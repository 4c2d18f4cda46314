"""A recorded graph, and what each stage of planning makes of it, as text that reads like Python.

    # model.py:12 in stem.0: return self.stem(x)
    v2: float32[8, 16, 32, 32] = convolution(x0, w1, stride=[1, 1], ...)

`docs/code.md` follows a small network through the stages.
"""

import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from pathlib import Path

from onecard.capture.graph import Call
from onecard.capture.operators import Dispatched, Slot
from onecard.capture.origins import Origin
from onecard.capture.specs import SMALL
from onecard.planner.program import Action, Instruction, Var
from onecard.planner.report import savings_of
from onecard.step.explanations import Trace

_LEGEND = """\
# w is a weight, x another tensor that had data, v a result, and t a chunk's own part of something. Each graph has
# numbers of its own. Each loop is a phase. A segment runs without a break, and empty ones are not shown.
"""


def listing_of(traces: Sequence[Trace]) -> str:
    """Return the text for some graphs, one after the other."""
    lines = [_LEGEND]
    for number, trace in enumerate(traces, 1):
        is_backward = any(isinstance(entry, Call) and entry.role.is_backward for entry in trace.graph.entries)
        listing, title = _Listing(trace), f"# Graph {number} ({'with backward' if is_backward else 'forward'})"
        stages = {"as recorded": listing.recorded()}
        if trace.plan:
            stages["cut into phases and segments"] = listing.segments(is_final=False)
            stages[", ".join(savings_of(trace.plan.strategy))] = listing.segments(is_final=True)
            stages["the large values that wait between segments"] = listing.waits()
        for stage, (words, body) in enumerate(stages.items(), 1):
            lines += [f"{title}, stage {stage}: {words}", *body, ""]
        lines += [] if trace.plan else [f"{title} is not planned: the step runs eagerly", ""]
    return "\n".join(lines)


class _Listing:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.names: list[str] = []  # of the graph's values
        for entry in trace.graph.entries:
            letters = "v" * len(entry.operator.outputs) if isinstance(entry, Call) else "xw"[entry.weight is not None]
            self.names += [f"{letter}{number}" for number, letter in enumerate(letters, len(self.names))]
        self.temporaries: dict[Var, int] = defaultdict(count().__next__)
        self.latest = ""  # comment

    def recorded(self) -> Iterator[str]:
        graph, numbers = self.trace.graph, count()
        for index, entry in enumerate(graph.entries):
            if not isinstance(entry, Call):
                origin = self.trace.origins[number := next(numbers)]
                yield f"{self.names[number]}: {entry.spec}" + (f"  # kept from {_place(origin)}" if origin else "")
                continue
            made = [
                f"{self.names[n]}: {like}" for like, n in zip(entry.operator.outputs, numbers, strict=False) if like
            ]
            operands = [*(self.names[each] for each in entry.inputs), *map(repr, self.trace.numbers[index])]
            if isinstance(entry.operator, Dispatched):
                arguments = entry.operator.arguments.items()
                shown = ((name, each) for name, each in arguments if each is not None and each is not False)
                operands += [f"{name}={each}" for name, each in shown if Slot.__name__ not in repr(each)]
            yield from self._comment(index, entry.role.is_backward, "")
            note = "  # an earlier graph made this, and did not keep it" if entry.role.is_replayed else ""
            yield f"{', '.join(made)} = {entry.operator.name}({', '.join(operands)}){note}"
        for words, own in (
            ("wanted now, such as gradients and buffers", graph.wanted),
            ("may be read later", graph.held),
        ):
            if own:
                yield f"# {words}: {', '.join(self.names[each] for each in own)}"

    def segments(self, is_final: bool) -> Iterator[str]:
        """List each segment's own instructions or, if `is_final`, all that run: the recomputed and fused ones too."""
        schedule = self.trace.plan.schedule
        program, own = schedule.program, defaultdict(list)
        for instruction in program.instructions:
            own[instruction.segment].append(instruction)
        for (chunks, _), indices in groupby(range(program.end), program.slots.__getitem__):
            indent = "    " if chunks else ""
            if chunks:
                yield f"for {'tile' if chunks.directions else 'chunk'} in range({len(chunks)}):"
            for index in indices:
                segment, self.latest = schedule.segments[index], ""
                if instructions := segment.instructions if is_final else own[index]:
                    peak = f", {_mib(segment.peak)} at its peak" if is_final and segment.peak > SMALL else ""
                    yield f"{indent}# segment {index}{peak}"
                for each in instructions:
                    parts = [part for part in each.parts or [each] if is_final and part.work.launches]
                    again = [part.name for part in parts if part.role.is_replayed or part.segment < index]
                    yield from self._comment(each.entry, each.role.is_backward, indent)
                    yield indent + self._statement(each) + (f"  # recomputed: {', '.join(again)}" if again else "")

    def waits(self) -> Iterator[str]:
        plan = self.trace.plan
        turns, end = plan.turns, plan.program.end
        for var, start, stop, _ in sorted(plan.schedule.waits, key=lambda wait: wait.start):
            if var.size > SMALL and start < end:
                due = turns.when[stop] if var.chunks else [turns.first[stop]]
                away = sum((var, chunk) in plan.transfers.needed.get(turn, ()) for chunk, turn in enumerate(due))
                since = f"segment {start}" if start else "an earlier graph"
                until = f"segment {stop}" if stop < end else "a later graph"
                where = f"{away} in RAM and {len(due) - away} on the card"
                yield f"{self._name(var)}: {len(due)} x {_mib(var.size)} from {since} to {until}, {where}"

    def _statement(self, instruction: Instruction) -> str:
        reads, makes, totals = (
            ", ".join(map(self._name, side)) for side in (instruction.reads, instruction.makes, instruction.totals)
        )
        if instruction.merge:
            return f"merge_{instruction.merge.name.lower()}({reads}, into=[{totals}])"
        fused = ", ".join(part.name for part in instruction.parts)
        numbers = self.trace.numbers[instruction.entry] if instruction.action is Action.CALL else ()
        operands = ", ".join(filter(None, [reads, *map(repr, numbers)]))
        return f"{makes} = {f'fused[{fused}]' if fused else instruction.name}({operands})"

    def _name(self, var: Var) -> str:
        name = f"t{self.temporaries[var]}" if var.number is None else self.names[var.number]
        return f"{name}[{'tile' if var.chunks.directions else 'chunk'}]" if var.chunks else name

    def _comment(self, entry: int, is_backward: bool, indent: str) -> Iterator[str]:
        """Give the user's line, unless it is the one that was given last."""
        if entry >= 0 and (origin := self.trace.entry_origins[entry]):
            code = linecache.getline(origin.code.co_filename, origin.line).strip()
            text = f"{indent}# {'backward of ' if is_backward else ''}{_place(origin)}: {code}"
            if text != self.latest:
                yield text
            self.latest = text


def _place(origin: Origin) -> str:
    return f"{Path(origin.code.co_filename).name}:{origin.line}" + (f" in {origin.module}" if origin.module else "")


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
