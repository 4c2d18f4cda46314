"""Turning a graph's calls into instructions on chunks, with the joins and the sums between them spelled out.

What is the same for every chunk, such as a weight's half-precision copy, is made once in a phase.
"""

from collections import defaultdict
from dataclasses import replace

import torch

from onecard.capture.axes import Merge
from onecard.capture.graph import Call, Source
from onecard.capture.operators import Dispatched, View
from onecard.capture.pieces import WHOLE, Chunks, Form, has_plain_rows, in_common, in_turn, piece_spec, seams_between
from onecard.capture.piecewise import ByStencil, Piecewise, by_splits
from onecard.capture.specs import HALVES, SMALL, TensorSpec, dense, resized, same_strides
from onecard.capture.values import Role
from onecard.planner.allocator import allocated
from onecard.planner.costs import cost
from onecard.planner.cuts import Flow
from onecard.planner.fusion import inline
from onecard.planner.future import predict
from onecard.planner.program import Action, Instruction, Program, SegmentPlace, Var, into_segments, merging
from onecard.planner.work import Work

_POOLING_LAUNCHES = {True: 4, False: 10}  # to combine the chunks' moments, by whether the chunks are equal
Term = tuple[int, tuple[int, ...]]  # a total, and the strides with which a value is added to its memory


def lower(flow: Flow, order: list[int], chunk: int | None, tiled: dict[int, Piecewise], fused: bool) -> Program:
    """Make the program in which some calls run in tiles, and the others in chunks of at most so many samples."""
    program = _Lowering(flow, chunk, tiled).program(order)
    return replace(program, instructions=inline(program.instructions), is_fused=True) if fused else program


def _bytes(like: TensorSpec, form: Form = WHOLE) -> int:
    """Return the bytes of a copy of the largest piece."""
    return allocated((piece_spec(dense(like), form.cuts, form.chunks.largest) if form.chunks else dense(like)).nbytes)


def _chunks_by_samples(flow: Flow, chunk: int | None) -> dict[int, Chunks]:
    """Return the chunks for each number of samples that a cut has.

    Another cut than the batch's gets as many chunks, unless its tensors are small anyway.
    """
    batch = flow.samples
    if chunk is None or chunk >= batch:
        return {}
    others = (each for each, size in flow.largest.items() if size * batch > flow.largest[batch] * chunk)
    sizes = {each: -(-each * chunk // batch) for each in others if each * chunk <= (each - 1) * batch}
    return {each: in_turn([min(size, each - start) for start in range(0, each, size)]) for each, size in sizes.items()}


class _Lowering:
    def __init__(self, flow: Flow, chunk: int | None, tiled: dict[int, Piecewise]) -> None:
        self.flow, self.graph, self.chunks = flow, flow.graph, _chunks_by_samples(flow, chunk)
        self.piecewise: dict[int, Piecewise] = {
            index: by_splits(flow.calls[index].operator, (split,), self.chunks[samples])
            for index, (samples, split) in flow.batch.splits.items()
            if samples in self.chunks
        } | tiled
        self.tiles = max((how.chunks for how in tiled.values()), key=len, default=None)
        self.loops = {how.chunks.loop for how in tiled.values()} | {each.loop for each in self.chunks.values()}
        self.instructions: list[Instruction] = []
        self.vars: dict[int, Var] = {}  # each value, as it is made
        self.forms: dict[tuple[int, Form], Var] = {}  # and as it is read
        self.seams: dict[tuple[Var, object], Var] = {}
        self.loaded: set[int] = set()  # the sources that are fetched wherever they are read
        self.sources: list[Var] = []
        self.unmoved = 0
        self.outlive = {*self.graph.held, *self.graph.wanted}
        self.terms: dict[int, list[Term]] = defaultdict(list)
        self.folded: set[int] = set()  # the calls that only add terms up
        self.in_place: dict[Var, int] = {}

    def program(self, order: list[int]) -> Program:
        for index, entry in enumerate(self.graph.entries):
            if isinstance(entry, Source):
                self._add_source(self.flow.first_output[index], entry)
        for number in self.graph.wanted:
            self._fold_sum(number)
        for index in order:
            if index not in self.folded:
                self._add_call(index, self.flow.calls[index])
        for number in list(self.terms):
            self._add_terms(number, Role())
        wanted = [self._read(number, WHOLE, Role()) for number in self.graph.wanted]
        for var in wanted:
            var.is_wanted = True
            if var.viewed:
                var.viewed.has_wanted_view = True

        slots = [SegmentPlace(None, 0)]  # in which the sources are all there is
        made = (var for instruction in self.instructions for var in instruction.makes)
        largest = max((var.size for var in made if var.chunks or not self.loops), default=0)
        instructions = into_segments(self.instructions, slots, largest)
        end = len(slots)
        slots.append(SegmentPlace(None, end))
        instructions.append(Instruction(Action.PREDICTED, tuple(wanted), (), None, Work(), Role(), segment=end))
        held = [self.vars[number] for number in self.graph.held if number not in self.graph.wanted]
        held = [var for var in held if var.number not in self.loaded]
        future = predict(self.instructions, held, wanted, bool(held) and self.flow.awaits_backward)
        instructions += into_segments(future, slots, largest)
        chunks = self.tiles or self.chunks.get(self.flow.samples)
        return Program(
            instructions, slots, end, self.sources, self.unmoved, self.in_place, wanted, chunks, self.flow.samples
        )

    def _add_source(self, number: int, source: Source) -> None:
        """Add a value that has data. If it is stored as it will be read, it is fetched and freed like any other."""
        like, stored = source.spec, source.stored
        cuts, chunks = stored.form
        loops = [self.piecewise[index].chunks for index, _ in self.flow.readers[number] if index in self.piecewise]
        if chunks:  # it would have to join on its way from chunks to tiles
            is_as_read = chunks.loop in self.loops and all(bool(each.grid) == bool(chunks.grid) for each in loops)
        else:
            is_as_read = not (stored.on_host[0] and loops)
        var = self.vars[number] = Var(like, 0, number=number, stored=stored, learns=bool(source.weight))
        if stored.is_owned and is_as_read:
            var.size, var.chunks, var.cuts = _bytes(like, stored.form), chunks, cuts
            self.sources.append(var)
        elif not stored.is_whole_on_card:
            self.loaded.add(number)
            self.unmoved += stored.is_owned * like.nbytes * stored.on_host.count(False) // len(stored.on_host)

    def _read(self, number: int, form: Form, role: Role) -> Var:
        """Return a value in this form."""
        var, (cuts, chunks) = self.vars[number], form
        if var.form == form and number not in self.loaded:
            return var
        if (number, form) in self.forms:
            return self.forms[number, form]
        made = Var(dense(var.spec), _bytes(var.spec, form), chunks, cuts, None if cuts else number)
        stored = var.stored if number in self.loaded else None
        work = Work(traffic=2 * made.size, launches=1)
        if stored and in_common(var.spec, stored.form, form):
            copied = made.size * sum(stored.on_host) / len(stored.on_host)
            instruction = Instruction(Action.LOAD, (var,), (made,), chunks, Work(launches=1, copied=copied), role)
        elif chunks and chunks.directions:
            reads = self._tile_and_seams(var, form, role) or (self._read(number, WHOLE, role),)
            instruction = Instruction(
                Action.WINDOW, reads, (made,), chunks, work._replace(launches=2 * len(reads) - 1), role
            )
        elif chunks:
            whole = self._read(number, WHOLE, role)
            if has_plain_rows(var.spec, cuts, chunks):
                made.size, made.viewed, work = 0, whole.base, Work()
            instruction = Instruction(Action.SLICE, (whole,), (made,), chunks, work, role)
        else:
            work = Work(traffic=2 * _bytes(var.spec, var.form), launches=1)
            instruction = merging([var], [made], Merge.GATHER, work, role)
        self.instructions.append(instruction)
        return self.forms.setdefault((number, form), made)

    def _tile_and_seams(self, var: Var, form: Form, role: Role) -> tuple[Var, ...]:
        """Return what a value's windows are put together from, unless its tiles must join for that."""
        own, wanted = var.chunks, form.chunks
        if not (own and wanted and (own.loop, own.whole, var.cuts) == (wanted.loop, wanted.whole, form.cuts)):
            return ()
        if not has_plain_rows(var.spec, *var.form):  # type: ignore[arg-type]
            return ()
        totals = []
        for seams in seams_between(var.cuts, own, wanted):
            if (var, seams) not in self.seams:
                shape = list(var.spec.shape)
                shape[seams.axis] = sum(band.count for band in seams.bands)
                like = resized(dense(var.spec), tuple(shape))
                total = self.seams[var, seams] = Var(like, allocated(like.nbytes), seams=seams)
                work = Work(traffic=2 * total.size / len(own), launches=2)
                self.instructions.append(merging([var], [total], Merge.GATHER, work, role))
            totals.append(self.seams[var, seams])
        return var, *totals

    def _add_call(self, index: int, call: Call) -> None:
        operator, role, how = call.operator, call.role, self.piecewise.get(index)
        chunks = how.chunks if how else None
        numbers = self.flow.outputs(index)
        makes = []
        parts = []
        forms = how.reads if how else [(place, WHOLE) for place in range(len(call.inputs))]
        reads = tuple(self._read(call.inputs[place], form, role) for place, form in forms)
        for place, (number, like) in enumerate(zip(numbers, operator.outputs, strict=True)):
            if like is None:
                continue
            form = how.makes[place] if how else WHOLE
            like = dense(like) if isinstance(how, ByStencil) else like
            var = Var(like, allocated(like.nbytes), chunks, number=number)
            if isinstance(form, Merge):
                var.number = None
                parts.append((number, var, form))
            elif form and form.chunks:
                var.cuts, var.chunks = form
                var.size = allocated(piece_spec(like, form.cuts, form.chunks.largest).nbytes)
            if operator.is_view and not isinstance(how, ByStencil):
                var.size, var.viewed = 0, reads[0].base
            makes.append(self.vars.setdefault(number, var) if var.number is not None else var)
        work, workspace, scratch = cost(operator, how)
        instruction = Instruction(
            Action.CALL, reads, tuple(makes), chunks, work, role, index, operator, how, workspace, scratch
        )
        is_shared = operator.name == "gather_rows"  # other processes take part in it, so it must run exactly once
        instruction.is_constant = not (work.flops or parts or is_shared) and all(map(self._is_constant, reads))
        self.instructions.append(instruction)
        self._merge(parts, instruction)
        for number in numbers:
            self._add_terms(number, role)

    def _is_constant(self, var: Var) -> bool:
        if var.maker is not None:
            return var.maker.is_constant
        if var.stored is None or var.stored.is_owned or var.number is None:
            return False
        return var.spec.nbytes <= SMALL or not self.flow.has_samples[var.number]

    def _merge(self, parts: list[tuple[int, Var, Merge]], instruction: Instruction) -> None:
        """Make totals of the chunks' parts of a call's results."""
        if parts and parts[0][2] is Merge.MOMENTS and (chunks := instruction.chunks):
            totals = [
                self.vars.setdefault(n, Var(var.spec, 4 * len(chunks) * var.size, number=n)) for n, var, _ in parts
            ]
            work = Work(launches=_POOLING_LAUNCHES[len(set(chunks.shares)) == 1] / len(chunks))
            self.instructions.append(
                merging([var for _, var, _ in parts], totals, Merge.MOMENTS, work, instruction.role)
            )
            return
        for number, var, merge in parts:
            readers = len(self.flow.readers[number]) + (number in self.outlive)
            if merge is Merge.SUM and readers == len(self.terms.get(number, ())) == 1:
                self._add_to(var, *self.terms.pop(number)[0], instruction.role)
            elif readers:
                widening = 2 if var.spec.dtype in HALVES else 1  # a total is summed in float32
                self.vars[number] = Var(var.spec, widening * var.size, number=number)
                self._add_to(var, number, None, instruction.role, merge)

    def _add_terms(self, number: int, role: Role) -> None:
        for term in self.terms.pop(number, ()):
            self._add_to(self._read(number, WHOLE, role), *term, role)

    def _add_to(
        self, var: Var, number: int, stride: tuple[int, ...] | None, role: Role, merge: Merge = Merge.SUM
    ) -> None:
        total = self.vars[number]
        work = Work(traffic=var.spec.nbytes + 2 * total.spec.nbytes, launches=1)
        instruction = merging([var], [total], merge, work, role, stride)
        is_alike = var.spec is total.spec and var.spec.ndim == 1 and var.spec.dtype not in HALVES
        instruction.is_batched = is_alike and merge is Merge.SUM and stride in (None, var.spec.stride)
        if instruction.is_batched and var.chunks:  # the first chunk's term is copied, and BatchNorm has three of them
            instruction.work = work._replace(launches=(len(var.chunks) + 2) / len(var.chunks) / 3)
        self.instructions.append(instruction)

    def _fold_sum(self, number: int) -> None:
        """Add a gradient's terms straight into its memory where each arises, so that none waits or is copied.

        The terms are found behind the additions, casts, copies and transpositions that autograd has recorded.
        """
        flow, like = self.flow, self.flow.specs[number]
        if (
            like is None
            or flow.readers[number]
            or not like.is_dense
            or like.dtype not in (torch.float32, torch.float64)
        ):
            return
        terms, folded, stack = [], set(), [(number, like.stride)]
        while stack:
            value, stride = stack.pop()
            is_private = value == number or (len(flow.readers[value]) == 1 and value not in self.outlive)
            if is_private and (inner := self._terms_of(value, stride)):
                folded.add(flow.makers[value])
                stack += inner
            else:
                terms.append((value, stride))
        pairs = [(new, (old, like.stride)) for new, old in self.graph.in_place]
        place = next((i for i, (new, old) in enumerate(pairs) if new == number and old in terms), None)
        if place is not None and len(flow.readers[pairs[place][1][0]]) > 1:
            place = None
        if not folded or (place is None and len(terms) == 1 and flow.makers[terms[0][0]] not in self.piecewise):
            return
        self.folded |= folded
        total = self.vars[number] = Var(like, allocated(like.nbytes), number=number)
        if place is not None:
            terms.remove(pairs[place][1])
            total.size, self.in_place[total] = 0, place
        for value, stride in terms:
            self.terms[value].append((number, stride))

    def _terms_of(self, number: int, stride: tuple[int, ...]) -> list[Term]:
        """Return the values that add up to this one, if its call does nothing else."""
        call = self.flow.calls.get(index := self.flow.makers[number])
        if call is None or index in self.piecewise:
            return []
        operator, like = call.operator, call.operator.outputs[0]
        if isinstance(operator, View):
            is_all = operator.view.is_dense and operator.base.is_dense and operator.view.numel == operator.base.numel
            is_all = is_all and same_strides(operator.view.shape, operator.view.stride, stride)
            return [(call.inputs[0], operator.base.stride)] if is_all else []
        if (
            not isinstance(operator, Dispatched)
            or like is None
            or like.dtype in HALVES
            or "alpha" in operator.arguments
        ):
            return []
        first, count = {"add": (0, 2), "add_": (0, 2), "_to_copy": (0, 1), "clone": (0, 1), "copy_": (1, 2)}.get(
            operator.name, (0, 0)
        )
        given = operator.inputs[first:]
        is_plain = all(
            (each.shape, each.device) == (like.shape, like.device) and each.dtype in (like.dtype, *HALVES)
            for each in given
        )
        return [(each, stride) for each in call.inputs[first:]] if count == len(call.inputs) and is_plain else []
