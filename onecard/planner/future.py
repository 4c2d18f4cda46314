"""Predicting the backward pass, which a forward pass must leave room for before it has been recorded.

The values that are still held show what autograd has saved. Each differentiable instruction is mirrored by one that
reads those and makes gradients of its inputs' sizes. A wrong prediction costs time and never the result, since the real
backward pass gets a plan of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onecard.capture.axes import Merge
from onecard.capture.operators import Operator
from onecard.capture.pieces import Chunks
from onecard.capture.values import Role
from onecard.planner.allocator import allocated
from onecard.planner.program import Action, Instruction, Var, merging
from onecard.planner.work import Work

_BACKWARD = Role(is_backward=True)


@dataclass
class _Sums(Operator):
    name: str = "predicted_sums"


def predict(
    instructions: Sequence[Instruction], held: Sequence[Var], wanted: Sequence[Var], is_expected: bool
) -> list[Instruction]:
    """Return instructions that read every held value, in about the order and groups in which the real ones will.

    Unless a backward pass `is_expected`, they do nothing else.
    """
    future = _Future({var.base for var in held})
    unread = dict.fromkeys(held)
    for instruction in reversed(instructions):
        if (
            is_expected
            and instruction.role.learns
            and instruction.action is Action.CALL
            and not instruction.is_constant
            and instruction.new_bytes
        ):
            future.mirror(instruction)
        for var in (*instruction.makes, *instruction.totals):
            if var in unread and var not in future.read:
                future.add((var,), (), var.chunks)
    for var in unread:
        if var not in future.read:
            future.add((var,), (), var.chunks)
    future.add((*wanted, *future.of_weights.values()), (), None)
    return future.instructions


class _Future:
    def __init__(self, held: set[Var]) -> None:
        self.held, self.read = held, set[Var]()
        self.instructions: list[Instruction] = []
        self.gradients: dict[Var, Var] = {}
        self.of_weights: dict[Var, Var] = {}

    def add(
        self, reads: Sequence[Var], makes: Sequence[Var], chunks: Chunks | None, work: Work | None = None
    ) -> Instruction:
        self.read.update(reads, (var.base for var in reads))
        self.instructions.append(
            Instruction(Action.PREDICTED, tuple(reads), tuple(makes), chunks, work or Work(), _BACKWARD)
        )
        return self.instructions[-1]

    def mirror(self, instruction: Instruction) -> None:
        if instruction.name in ("chunk_moments", "statistics"):
            return
        chunks, is_norm = instruction.chunks, instruction.name in ("normalise", "frozen_norm")
        given = [self._gradient_of(var) for var in instruction.makes[:1] if var.spec.dtype.is_floating_point]
        own = () if instruction.work.flops or is_norm else instruction.makes
        reads = [
            var.maker.reads[0] if var.maker and var.maker.action is Action.WINDOW else var for var in instruction.reads
        ]
        saved = [] if instruction.facts.saves_nothing else [var for var in (*reads, *own) if var.base in self.held]
        if given and (seams := [var for read in instruction.reads for var in _seams_behind(read)]):
            given[0] = self._with_its_halo(given[0], sum(var.size for var in seams))
        work = instruction.work * (2 if instruction.work.flops else 1.5)
        if instruction.name == "normalise":  # a sync point
            part = Var(instruction.reads[1].spec, allocated(instruction.reads[1].spec.nbytes), chunks)
            self.add([*given, *saved], [part], chunks, instruction.work).operator = _Sums()
            given.append(self._added_up(part, replace(part, chunks=None, maker=None)) if chunks else part)

        inputs = [var.base for var in reads[: 1 if is_norm else None] if var.spec.dtype.is_floating_point]
        made, totals = [], []
        for var in dict.fromkeys(inputs):
            if weight := _weight_behind(var):
                total = Var(weight.spec, allocated(weight.spec.nbytes), is_wanted=True)
                totals.append(
                    (Var(var.spec, allocated(var.spec.nbytes), chunks), self.of_weights.setdefault(weight, total))
                )
            elif _loop(var.chunks) != _loop(chunks) or not (var.size and (var.maker is None or var.maker.role.learns)):
                continue
            elif (
                instruction.facts.passes_gradient_on
                and given
                and var not in self.gradients
                and var.size == given[0].size
            ):
                self.gradients[var] = given[0]
            else:
                given += [self.gradients[var]] if var in self.gradients else []
                self.gradients[var] = Var(var.spec, var.size, var.chunks, var.cuts)
                made.append(self.gradients[var])
        if made or totals:
            mirrored = self.add([*given, *saved], [*made, *(part for part, _ in totals)], chunks, work)
            mirrored.workspace, mirrored.scratch = instruction.workspace, instruction.scratch
        for part, total in totals:
            self._added_up(part, total)

    def _gradient_of(self, var: Var) -> Var:
        """Return a value's gradient. If no mirrored instruction has made one, it comes from the loss."""
        if var not in self.gradients:
            self.gradients[var] = Var(var.spec, var.size, var.chunks, var.cuts)
            self.add([var] if var in self.held else [], [self.gradients[var]], var.chunks)
        return self.gradients.pop(var)

    def _with_its_halo(self, gradient: Var, size: int) -> Var:
        """Return a gradient's tile with its halo. That is a sync point, with seams of about `size` bytes."""
        seams, window = Var(gradient.spec, size), replace(gradient, maker=None)
        self.instructions.append(merging([gradient], [seams], Merge.GATHER, Work(launches=2), _BACKWARD))
        self.add([gradient, seams], [window], gradient.chunks, Work(traffic=2 * window.size, launches=3))
        return window

    def _added_up(self, part: Var, total: Var) -> Var:
        work = Work(traffic=part.size + 2 * total.size, launches=1)
        self.instructions.append(merging([part], [total], Merge.SUM, work, _BACKWARD))
        return total


def _loop(chunks: Chunks | None) -> object:
    return chunks and chunks.loop


def _seams_behind(var: Var) -> tuple[Var, ...]:
    return var.maker.reads[1:] if var.maker and var.maker.action is Action.WINDOW else ()


def _weight_behind(var: Var) -> Var | None:
    """Return the real tensor that a value is, or is a cast of, if that is a trainable parameter."""
    while var.maker and var.maker.is_constant and var.maker.reads:
        var = var.maker.reads[0].base
    return var if var.learns else None
