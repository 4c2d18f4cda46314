"""Turning a graph's calls into steps on chunks, with the joins and the sums between them spelled out."""

from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import torch

from onecard.capture.axes import Merge
from onecard.capture.graph import Call, Source
from onecard.capture.operators import Chunk, Dispatched, Operator, Split, View, WriteView
from onecard.capture.specs import HALVES, SMALL, Cut, TensorSpec, chunk_spec, same_strides, spec
from onecard.capture.values import Role
from onecard.planner.allocator import allocated
from onecard.planner.cuts import Flow
from onecard.planner.fusion import inline
from onecard.planner.future import predict
from onecard.planner.program import Action, Chunks, Program, Slot, Step, Var, into_segments
from onecard.planner.work import Work, cost_of

_POOLING_LAUNCHES = {True: 4, False: 10}  # to combine the chunks' moments, by whether the chunks are equal
Term = tuple[int, tuple[int, ...]]  # a total, and the strides with which a value is added to its memory


def lower(flow: Flow, order: list[int], chunk: int | None, fused: bool = False) -> Program:
    """Make the program for chunks of at most so many samples, or for the whole batch at once."""
    program = _Lowering(flow, chunk).program(order)
    return replace(program, steps=inline(program.steps), is_fused=True) if fused else program


@lru_cache(2**16)
def _cost(operator: Operator, chunk: Chunk | None) -> tuple[Work, int]:
    inputs, outputs = operator.specs(chunk)
    if isinstance(operator, Dispatched):
        named = operator.named([each.meta for each in inputs]) | operator.arguments_for(chunk)
        args = [named[name] for name in operator.arguments][: operator.positional]
        results = [each and each.meta for each in outputs]
        return cost_of(operator.op, args, {}, results[0] if len(results) == 1 else results)
    if isinstance(operator, WriteView):
        return Work(traffic=2 * inputs[1].numel * inputs[1].dtype.itemsize, launches=1), 0
    return Work() if operator.is_view else Work(traffic=outputs[0].nbytes, launches=1), 0


def _dense(like: TensorSpec) -> TensorSpec:
    return like if like.is_dense else spec(like.shape, torch.empty_like(like.meta).stride(), 0, like.dtype, like.device)


def _bytes(like: TensorSpec, chunks: Chunks | None) -> int:
    whole = like.numel * like.dtype.itemsize if like.span < like.numel else like.nbytes
    return allocated(whole * chunks.size // chunks.samples if chunks else whole)


class _Lowering:
    def __init__(self, flow: Flow, chunk: int | None) -> None:
        self.flow, self.graph = flow, flow.graph
        self.chunks = self._chunks_by_samples(chunk)
        self.steps: list[Step] = []
        self.vars: dict[int, Var] = {}  # each value, as it is made
        self.forms: dict[tuple[int, Cut | None, Chunks | None], Var] = {}  # and as it is read
        self.loaded: set[int] = set()  # the sources that are fetched wherever they are read
        self.sources: list[Var] = []
        self.unmoved = 0
        self.outlive = {*self.graph.held, *self.graph.wanted}
        self.terms: dict[int, list[Term]] = defaultdict(list)
        self.folded: set[int] = set()  # the calls that only add terms up
        self.in_place: dict[Var, int] = {}

    def _chunks_by_samples(self, chunk: int | None) -> dict[int, Chunks]:
        """Another cut than the batch's gets as many chunks, unless its tensors are small anyway."""
        flow, samples = self.flow, self.flow.samples
        if chunk is None or chunk >= samples:
            return {}
        others = (each for each, size in flow.largest.items() if size * samples > flow.largest[samples] * chunk)
        return {
            each: Chunks(each, -(-each * chunk // samples)) for each in others if each * chunk <= (each - 1) * samples
        }

    def _split_of(self, index: int) -> tuple[Chunks | None, Split | None]:
        samples, split = self.flow.splits.get(index, (0, None))
        return (self.chunks[samples], split) if samples in self.chunks else (None, None)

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
        wanted = [self._read(number, None, None, Role()) for number in self.graph.wanted]
        for var in wanted:
            var.is_wanted = True

        slots = [Slot(None, 0)]  # in which the sources are all there is
        largest = max(
            (var.size for step in self.steps for var in step.makes if var.chunks or not self.chunks), default=0
        )
        steps = into_segments(self.steps, slots, largest)
        end = len(slots)
        slots.append(Slot(None, end))
        steps.append(Step(Action.PREDICTED, tuple(wanted), (), None, Work(), Role(), segment=end))
        held = [self.vars[number] for number in self.graph.held if number not in self.graph.wanted]
        future = predict(self.steps, [var for var in held if var.number not in self.loaded], wanted)
        steps += into_segments(future, slots, largest)
        batch = self.chunks.get(self.flow.samples)
        return Program(steps, slots, end, self.sources, self.unmoved, self.in_place, wanted, batch)

    def _add_source(self, number: int, source: Source) -> None:
        """One that is stored as it will be read is fetched ahead and freed like any other value."""
        like, stored = source.spec, source.stored
        chunks = self.chunks.get(sum(stored.counts)) if stored.cut else None
        is_sliced = any(self._split_of(index)[0] for index, _ in self.flow.readers[number])
        is_as_read = (
            (chunks and chunks.counts) == stored.counts if stored.cut else not (stored.on_host[0] and is_sliced)
        )
        is_movable = stored.is_owned and is_as_read
        var = Var(
            like,
            _bytes(like, chunks) if is_movable else 0,
            None,
            None,
            number,
            stored=stored,
            learns=bool(source.weight),
        )
        self.vars[number] = var
        if is_movable:
            var.chunks, var.cut = chunks, stored.cut
            self.sources.append(var)
        elif stored.cut or stored.on_host[0]:
            self.loaded.add(number)
            self.unmoved += stored.is_owned * like.nbytes * stored.on_host.count(False) // len(stored.on_host)

    def _read(self, number: int, cut: Cut | None, chunks: Chunks | None, role: Role) -> Var:
        """Return a value whole, or cut in these chunks."""
        var, chunks = self.vars[number], chunks if cut else None
        if (var.cut, var.chunks) == (cut, chunks) and number not in self.loaded:
            return var
        if (key := (number, cut, chunks)) in self.forms:
            return self.forms[key]
        form = Var(_dense(var.spec), _bytes(var.spec, chunks), chunks, cut, None if cut else number)
        is_cut_otherwise = (
            chunks
            and var.stored
            and var.stored.cut
            and (var.stored.cut, sum(var.stored.counts)) != (cut, chunks.samples)
        )
        if number in self.loaded and var.stored and not is_cut_otherwise:
            copied = form.size * sum(var.stored.on_host) / len(var.stored.on_host)
            step = Step(Action.LOAD, (var,), (form,), chunks, Work(launches=1, copied=copied), role)
        elif cut and chunks:
            whole, work = self._read(number, None, None, role), Work(traffic=2 * form.size, launches=1)
            if var.spec.shape[cut.axis] == chunks.samples * cut.inner:
                form.size, form.viewed, work = 0, whole.base, Work()
            step = Step(Action.SLICE, (whole,), (form,), chunks, work, role)
        else:
            work = Work(traffic=2 * _bytes(var.spec, var.chunks), launches=1)
            step = Step(Action.MERGE, (var,), (), var.chunks, work, role, totals=(form,), merge=Merge.GATHER)
        self.steps.append(step)
        return self.forms.setdefault(key, form)

    def _add_call(self, index: int, call: Call) -> None:
        operator, role = call.operator, call.role
        chunks, split = self._split_of(index)
        chunk = Chunk(split, *chunks) if split and chunks else None
        cuts = split.inputs if split else [None] * len(call.inputs)
        reads = tuple(self._read(number, cut, chunks, role) for number, cut in zip(call.inputs, cuts, strict=True))
        numbers, makes, parts = self.flow.outputs(index), [], []
        for place, (number, like) in enumerate(zip(numbers, operator.outputs, strict=True)):
            if like is None:
                continue
            how = split.outputs[place] if split else None
            var = Var(like, allocated(like.nbytes), chunks, None, number)
            if isinstance(how, Merge):
                var.number = None
                parts.append((number, var, how))
            elif how and chunks:
                var.cut, var.size = how, allocated(chunk_spec(like, how, *chunks).nbytes)
            if operator.is_view:
                var.size, var.viewed = 0, reads[0].base
            makes.append(self.vars.setdefault(number, var) if var.number is not None else var)
        work, workspace = _cost(operator, chunk)
        step = Step(Action.CALL, reads, tuple(makes), chunks, work, role, index, operator, split, workspace)
        step.is_constant = not (work.flops or parts) and all(map(self._is_constant, reads)) and not _is_shared(step)
        self.steps.append(step)
        self._merge(parts, step)
        for number in numbers:
            self._add_terms(number, role)

    def _is_constant(self, var: Var) -> bool:
        if var.maker is not None:
            return var.maker.is_constant
        if var.stored is None or var.stored.is_owned or var.number is None:
            return False
        return var.spec.nbytes <= SMALL or not self.flow.has_samples[var.number]

    def _merge(self, parts: list[tuple[int, Var, Merge]], step: Step) -> None:
        """Make totals of the chunks' parts of a call's results."""
        assert step.chunks or not parts
        if parts and parts[0][2] is Merge.MOMENTS and step.chunks:
            count, own = len(step.chunks.counts), tuple(var for _, var, _ in parts)
            totals = tuple(
                self.vars.setdefault(n, Var(var.spec, 4 * count * var.size, number=n)) for n, var, _ in parts
            )
            work = Work(launches=_POOLING_LAUNCHES[step.chunks.samples % step.chunks.size == 0] / count)
            self.steps.append(
                Step(Action.MERGE, own, (), step.chunks, work, step.role, totals=totals, merge=Merge.MOMENTS)
            )
            return
        for number, var, merge in parts:
            readers = len(self.flow.readers[number]) + (number in self.outlive)
            if merge is Merge.SUM and readers == len(self.terms.get(number, ())) == 1:
                self._add_to(var, *self.terms.pop(number)[0], step.role)
            elif readers:
                widening = 2 if var.spec.dtype in HALVES else 1  # a total is summed in float32
                self.vars[number] = Var(var.spec, widening * var.size, number=number)
                self._add_to(var, number, None, step.role, merge)

    def _add_terms(self, number: int, role: Role) -> None:
        for term in self.terms.pop(number, ()):
            self._add_to(self._read(number, None, None, role), *term, role)

    def _add_to(
        self, var: Var, number: int, stride: tuple[int, ...] | None, role: Role, merge: Merge = Merge.SUM
    ) -> None:
        total = self.vars[number]
        work = Work(traffic=var.spec.nbytes + 2 * total.spec.nbytes, launches=1)
        step = Step(Action.MERGE, (var,), (), var.chunks, work, role, totals=(total,), merge=merge, stride=stride)
        is_alike = var.spec is total.spec and var.spec.ndim == 1 and var.spec.dtype not in HALVES
        step.is_batched = is_alike and merge is Merge.SUM and stride in (None, var.spec.stride)
        if step.is_batched and var.chunks:  # the first chunk's term is copied, and BatchNorm has three of them
            step.work = work._replace(launches=(len(var.chunks.counts) + 2) / len(var.chunks.counts) / 3)
        self.steps.append(step)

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
        if not folded or (place is None and len(terms) == 1 and not self._split_of(flow.makers[terms[0][0]])[0]):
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
        if call is None or self._split_of(index)[0]:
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


def _is_shared(step: Step) -> bool:
    """Whether other processes take part in it, so that it must run exactly once."""
    return step.name == "gather_rows"
