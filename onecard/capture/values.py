"""What has been recorded: values that never change, the nodes that make them, and the storages that hold them."""

import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onecard._torch import lazy_clone
from onecard.capture.operators import Operator
from onecard.capture.origins import Origin
from onecard.capture.pieces import WHOLE, Form
from onecard.capture.specs import TensorSpec

LOCK = threading.RLock()  # DataParallel's threads, and autograd's, may share values
_serials = itertools.count()


class Stored(NamedTuple):
    """How a value's data is kept: as one piece, or as a piece for each chunk or tile."""

    on_host: tuple[bool, ...] = (False,)  # for each piece
    form: Form = WHOLE
    is_owned: bool = True  # if not, the memory is the user's, and dropping the value frees nothing

    @property
    def is_whole_on_card(self) -> bool:
        """Whether it is one tensor on the card, and so can be read as it is."""
        return not (self.form.cuts or self.on_host[0])


ON_CARD, BORROWED = Stored(), Stored(is_owned=False)


class Value:
    """A tensor that never changes. It has its data in `pieces`, or else the `node` that can make it."""

    __slots__ = ("__weakref__", "holders", "node", "origin", "pieces", "readers", "spec", "stored", "weight")

    def __init__(
        self,
        spec: TensorSpec,
        pieces: list[Tensor] | None = None,
        stored: Stored = ON_CARD,
        node: "Node | None" = None,
        origin: Origin | None = None,
    ) -> None:
        self.spec = spec
        self.pieces = pieces
        self.stored = stored
        self.node = node
        self.origin = origin
        self.holders = self.readers = 0  # the storages that have it, and the nodes that read it
        self.weight: bool | None = None  # for a parameter, whether it is trainable


class Node:
    """One recorded call. Its outputs keep it alive, so a result that nobody can read is never computed."""

    __slots__ = ("__weakref__", "inputs", "numbers", "operator", "origin", "outputs", "role", "serial")
    outputs: list[weakref.ref[Value] | None]

    def __init__(
        self, operator: Operator, inputs: Sequence[Value], numbers: Sequence[Any], role: "Role", origin: Origin | None
    ) -> None:
        self.operator, self.inputs, self.numbers, self.role = operator, inputs, numbers, role
        self.serial, self.origin = next(_serials), origin
        for value in inputs:
            value.readers += 1

    def __del__(self) -> None:
        for value in self.inputs:
            value.readers -= 1


class Role(NamedTuple):
    """What a node is to the planner, beside its operator."""

    learns: bool = False  # autograd has recorded it too
    is_backward: bool = False
    block: int = 0  # a number for the call of a block that is to be recomputed, or 0
    is_replayed: bool = False  # an earlier run dropped its results, to be made again where they are needed
    varies: bool = False  # its Python numbers have changed from run to run, so no kernel can have them built in


class Storage:
    """The memory that a tensor shares with its views. A change in place gives it another value.

    `real` is set once the memory exists, because it was the user's or somebody asked for its address. It is up to date
    when `value` is None.
    """

    __slots__ = ("__weakref__", "nbytes", "real", "session", "value")

    def __init__(self, session: Any, value: Value | None, real: Tensor | None = None) -> None:
        self.session, self.value, self.real, self.nbytes = session, value, real, 0
        if value is not None:
            value.holders += 1
            if real is None:
                self.nbytes = value.spec.nbytes
                session.live += self.nbytes

    def assign(self, value: Value | None) -> None:
        """Give it another value. None means that `real` is up to date."""
        if self.value is not None:
            self.value.holders -= 1
        if value is not None:
            value.holders += 1
        self.value = value

    def __del__(self) -> None:
        self.session.live -= self.nbytes
        if self.value is not None:
            self.value.holders -= 1


def break_copy_on_write(tensors: Iterable[Tensor]) -> None:
    """Give each tensor memory of its own. CUDA's kernels for lists of tensors would write over its snapshots."""
    for tensor in tensors:
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta:
            tensor.data_ptr()


def snapshot(tensor: Tensor) -> Tensor:
    """Return a copy. Where PyTorch can, it takes no memory until one of the two is written to, even through `.data`."""
    if tensor.untyped_storage().resizable():  # or NumPy could write to it unseen
        try:
            return lazy_clone(tensor)
        except RuntimeError:  # its allocator does not support that, as for pinned and shared memory
            pass
    return tensor.clone()
