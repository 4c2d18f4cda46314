"""An operator is an operation on tensors of known specs: what it makes, how it is cut, and a function that runs it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from torch import Tag, Tensor

from onecard._torch import schema_of
from onecard.capture.axes import GROUPS, IN_BLOCKS, Axes, Merge, pointwise
from onecard.capture.pieces import Box, Cut, cut_in_memory, piece_spec, share_of
from onecard.capture.specs import TensorSpec, restrided, spec
from onecard.capture.table import Facts, facts_of

Function = Callable[..., Any]  # takes the tensors and then the numbers, and returns a tensor or a sequence of them
Kernels = Mapping[Any, Function]  # what runs in place of an op
_SHAPE_ARGUMENTS = ("input_size", "input_sizes")  # which give the first result's shape


class Split(NamedTuple):
    """How an operator runs on a chunk. An input without a cut is read whole."""

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Merge | None, ...]  # None where the operator makes no tensor
    by_groups: bool = False


class Chunk(NamedTuple):
    """One piece of an operator's work: a split and a span for each axis that is cut."""

    splits: tuple[Split, ...]
    box: Box

    @property
    def cuts(self) -> tuple[list[Any], list[Any]]:
        """The cuts of each input, and those of each output."""
        inputs, outputs, _ = zip(*self.splits, strict=True)
        return list(zip(*inputs, strict=True)), list(zip(*outputs, strict=True))

    def specs(self, specs: Sequence[Any], cuts: Sequence[Any]) -> list[Any]:
        """Return the specs of this piece of some tensors, given their cuts."""
        pairs = zip(specs, cuts, strict=True)
        return [like if isinstance(own[0], Merge) else piece_spec(like, own, self.box) for like, own in pairs]


class Operator:
    """What a node computes, on tensors of known specs. Equal calls share one object."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec | None, ...]
    is_view = False
    is_in_place = False  # its function changes and returns its first input

    @property
    def facts(self) -> Facts:
        """Its row in the table."""
        return facts_of(self.name)

    @property
    def key(self) -> tuple[Any, ...]:
        """All that it computes, in values that read the same in another process."""
        own = [vars(self).get(name) for name in ("op", "arguments", "is_seed")]
        views = [self.reading.key] if isinstance(self, WriteView) else []
        return self.name, *map(str, own), *views, *(each and each.key for each in (*self.inputs, *self.outputs))

    def split(self, position: int, cut: Cut, samples: int) -> Split | None:
        """Return how it runs when one tensor has this cut, or None. `position` counts inputs, and then outputs."""
        raise NotImplementedError

    def function(self, chunk: Chunk | None, kernels: Kernels) -> Function:
        """Return what computes it for a chunk, or for the whole."""
        raise NotImplementedError

    def specs(self, chunk: Chunk | None) -> tuple[Sequence[TensorSpec], Sequence[Any]]:
        """Return the specs of the inputs and of the outputs, for a chunk or for the whole."""
        if chunk is None:
            return self.inputs, self.outputs
        inputs, outputs = chunk.cuts
        return chunk.specs(self.inputs, inputs), chunk.specs(self.outputs, outputs)


class Fill(Operator):
    """A new tensor that holds one number. With `is_seed`, it is probably the gradient that backward starts from."""

    def __init__(self, like: TensorSpec, is_seed: bool) -> None:
        self.name = "fill"
        self.inputs = ()
        self.outputs = (like,)
        self.like = like
        self.is_seed = is_seed

    def split(self, position: int, cut: Cut, samples: int) -> Split | None:
        return Split((), (cut,)) if self.like.is_dense else None

    def function(self, chunk: Chunk | None, kernels: Kernels) -> Function:
        (like,) = self.specs(chunk)[1]
        return lambda number: like.empty().fill_(number)


class View(Operator):
    """Any view of a tensor, as strides over its memory."""

    name, is_view = "view", True

    def __init__(self, base: TensorSpec, view: TensorSpec) -> None:
        self.inputs, self.outputs, self.base, self.view = (base,), (view,), base, view

    def split(self, position: int, cut: Cut, samples: int) -> Split | None:
        step = (self.view if position else self.base).stride[cut.axis] * cut.inner
        if step == 0:  # the view repeats the same for every sample
            return Split((None,), (cut,))
        cuts = cut_in_memory(self.base, step, samples), cut_in_memory(self.view, step, samples)
        return Split(cuts[:1], cuts[1:]) if all(cuts) and cuts[bool(position)] == cut else None

    def function(self, chunk: Chunk | None, kernels: Kernels) -> Function:
        (base, *_), (view,) = self.specs(chunk)
        return lambda tensor: _viewed(restrided(tensor, base.stride), view)


class WriteView(Operator):
    """A tensor in which a view has been given new values."""

    name, is_in_place = "write_view", True

    def __init__(self, base: TensorSpec, view: TensorSpec, source: TensorSpec) -> None:
        self.inputs, self.outputs, self.reading = (base, source), (base,), View(base, view)

    def split(self, position: int, cut: Cut, samples: int) -> Split | None:
        found = self.reading.split(position == 1, cut, samples)
        if found is None or found.inputs[0] is None:
            return None
        return Split((*found.inputs, *found.outputs), found.inputs)  # type: ignore[arg-type]

    def function(self, chunk: Chunk | None, kernels: Kernels) -> Function:
        base, view = self.reading.base, self.reading.view
        if chunk:
            base, view = chunk.specs((base, view), chunk.cuts[0])

        def write(tensor: Tensor, source: Tensor) -> Tensor:
            tensor = restrided(tensor, base.stride)
            _viewed(tensor, view).copy_(source)
            return tensor

        return write


def _viewed(base: Tensor, view: TensorSpec) -> Tensor:
    return base.as_strided(view.shape, view.stride, base.storage_offset() + view.offset)


fill, view, write_view = (lru_cache(2**16)(each) for each in (Fill, View, WriteView))


@lru_cache(2**16)
def views(base: TensorSpec, like: TensorSpec) -> tuple[Operator, ...]:
    """Return the views that lead from a tensor's memory to `like`.

    Tiles can follow a view that only reshapes and one that only slices. So `y[:, :-1]` takes two if the memory is
    [samples x tokens, words]. A view that is one of several equal parts, such as `y[:, 0]`, is no such shift.
    """
    shape, size = list(like.shape), base.numel
    if like.numel and size % like.numel and 0 not in like.stride:
        for stride, axis in sorted(
            ((like.stride[axis], axis) for axis, side in enumerate(shape) if side > 1), reverse=True
        ):
            shape[axis], size = size // stride, stride
        whole = spec(tuple(shape), like.stride, 0, like.dtype, like.device)
        if whole.is_dense and whole.numel == base.span and whole.shape != base.shape:
            return view(base, whole), view(whole, like)
    return (view(base, like),)


class Slot(int):
    """The place of an argument among a call's tensors and numbers."""

    def __repr__(self) -> str:
        return f"Slot({int(self)})"


class Dispatched(Operator):
    """An op of PyTorch's dispatcher.

    Args:
        arguments: By name, with a `Slot` for each tensor and for each number that may change from call to call.
        positional: How many of them are passed by position.
    """

    def __init__(
        self, op: Any, arguments: dict[str, Any], positional: int, inputs: Sequence[TensorSpec], outputs: Sequence[Any]
    ) -> None:
        self.op = op
        self.name = op.overloadpacket.__name__
        self.arguments = arguments
        self.positional = positional
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.is_in_place = schema_of(op).is_mutable
        self._splits: dict[tuple[int, Cut, int], Split | None] = {}

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Return all arguments by name, with `inputs` for the tensors and 1 for each number that may change."""
        defaults = {each.name: each.default_value for each in schema_of(self.op).arguments}
        return defaults | {name: _filled(each, [*inputs, *[1] * 9]) for name, each in self.arguments.items()}

    @cached_property
    def axes(self) -> Axes | None:
        """The labels of its tensors' axes, or None if it cannot be cut."""
        absent = TensorSpec((), (), 0, *next((each.dtype, each.device) for each in self.outputs if each))
        rule = self.facts.axes or (pointwise if Tag.pointwise in self.op.tags else None)
        arguments = self.named(self.inputs) | {"<name>": self.name.removesuffix("_")}
        return rule(arguments, self.inputs, [each or absent for each in self.outputs]) if rule else None

    def split(self, position: int, cut: Cut, samples: int) -> Split | None:
        if (key := (position, cut, samples)) not in self._splits:
            self._splits[key] = self.axes and self._split(self.axes, *key)
        return self._splits[key]

    def _split(self, axes: Axes, position: int, cut: Cut, samples: int) -> Split | None:
        """Carry one tensor's cut over to all axes with the same label. Return None if some tensor does not allow it."""
        tensors, count = (*self.inputs, *self.outputs), len(self.inputs)
        labels = [list(each) for each in (*axes.inputs[:count], *axes.outputs)]
        label = labels[position][cut.axis] if cut.axis < len(labels[position]) else None
        if label is None or (label == GROUPS and self.arguments["groups"] % samples):
            return None
        cuts: list[Any] = []  # a Cut or a Merge; None for a tensor that is passed whole; False where it is impossible
        for index, (tensor, own) in enumerate(zip(tensors, labels, strict=False)):
            if tensor is None or label not in own:
                cuts.append(None if tensor is None or index < count else axes.merge or False)
                continue
            side = tensor.shape[axis := own.index(label)]
            inner = max(1, side // samples) if label in IN_BLOCKS else cut.inner
            is_even = tensor.numel and side % (samples * inner) == 0
            # A result's chunks have memory of their own, which must be a smaller copy of the whole's.
            is_regular = index < count or cut_in_memory(tensor, max(1, tensor.stride[axis] * inner), samples)
            cuts.append(Cut(axis, inner) if is_even and is_regular else False)
        if False in cuts or cuts[position] != cut:
            return None
        return Split(tuple(cuts[:count]), tuple(cuts[count:]), label == GROUPS)

    def arguments_for(self, chunk: Chunk | None) -> dict[str, Any]:
        """Return the arguments that differ for a chunk, because they give a size."""
        if chunk is None:
            return {}
        inputs, outputs = self.specs(chunk)
        changed: dict[str, Any] = {name: outputs[0].shape for name in _SHAPE_ARGUMENTS if name in self.arguments}
        if "N" in self.arguments:
            changed["N"] = inputs[0].shape[0]
        for span in (span for split, span in zip(*chunk, strict=True) if split.by_groups):
            changed["groups"] = self.arguments["groups"] // span.length * span.count
            if self.arguments.get("bias_sizes"):
                changed["bias_sizes"] = [inputs[0].shape[1]]
        return changed

    def function(self, chunk: Chunk | None, kernels: Kernels) -> Function:
        arguments = self.arguments | self.arguments_for(chunk)
        op = kernels.get(self.op, self.op)
        count = self.positional
        template, names = list(arguments.values()), list(arguments)[count:]
        single = [(place, each) for place, each in enumerate(template) if isinstance(each, Slot)]
        lists = [(place, each) for place, each in enumerate(template) if _has_slots(each)]

        def call(*operands: Any) -> Any:
            values = template.copy()
            for place, slot in single:
                values[place] = operands[slot]
            for place, slots in lists:
                values[place] = _filled(slots, operands)
            return op(*values[:count], **dict(zip(names, values[count:], strict=True))) if names else op(*values)

        if self.facts.trusts_strides:
            strides = [None if each.span < each.numel else each.stride for each in self.specs(chunk)[0]]
            return lambda *operands: call(
                *(restrided(each, stride) if stride else each for each, stride in zip(operands, strides, strict=False)),
                *operands[len(strides) :],
            )
        if chunk and self.axes and self.axes.is_averaged:
            return lambda *operands: call(*operands).mul_(share_of(chunk.box))
        return call


def _has_slots(argument: Any) -> bool:
    return isinstance(argument, list) and any(isinstance(each, Slot) for each in argument)


def _filled(argument: Any, operands: Sequence[Any]) -> Any:
    if isinstance(argument, list):
        return [operands[each] if isinstance(each, Slot) else each for each in argument]
    return operands[argument] if isinstance(argument, Slot) else argument
