"""The two PyTorch modes that send a running call's operations to its session."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onecard._torch import (
    HigherOrderOperator,
    TorchDispatchMode,
    disable_dynamo,
    never_compiled,
    no_dispatch_modes,
    no_subclass_functions,
    tree_leaves,
    tree_map_only,
)
from onecard.capture import tileable
from onecard.capture.placeholder import Placeholder, in_its_memory, lacked_memory, placeholders_in
from onecard.capture.recorder import Session
from onecard.capture.specs import tensors_in

Overrides = Mapping[Any, Callable[..., Any]]  # what is called in place of some of torch's functions
# These read a real tensor's memory without the dispatcher.
_READS_MEMORY = (
    *(Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.apply_),
    *(Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.__deepcopy__, Tensor.__reduce_ex__, torch.tensor, torch.as_tensor),
)


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Run `torch.cond` as a Python `if`. Under a mode it would not find the weights that its branches use."""
    return (if_true if predicate else if_false)(*operands)


@disable_dynamo
def _as_a_join(session: Session, op: Any, args: Any, kwargs: Any) -> Any:
    """Run a higher-order op on real tensors. As in PyTorch, Dynamo finds the tensors that its functions close over."""
    session.commit()
    args, kwargs = tree_map_only(Placeholder, in_its_memory, (args, kwargs))
    for cell in (cell for each in tree_leaves(args) for cell in getattr(each, "__closure__", None) or ()):
        with suppress(ValueError):  # it is empty
            if isinstance(cell.cell_contents, Placeholder):
                cell.cell_contents = in_its_memory(cell.cell_contents)
    args = args[:7] if op.name() == "flex_attention" else args  # the others are those tensors, and Dynamo adds them
    with no_dispatch_modes():
        results = torch.compile(lambda: op(*args, **kwargs), backend="eager", fullgraph=True)()
    for result in (each for each in tensors_in(results) if each.requires_grad):
        result.register_hook(lambda each: in_its_memory(each) if isinstance(each, Placeholder) else None)
    return results


class _Dispatches(TorchDispatchMode):
    supports_higher_order_operators = True  # in a backward pass, to which `_as_a_join` gives real tensors

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.onecard_session = session

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, HigherOrderOperator):
            return op(*args, **kwargs or {})
        with no_subclass_functions():
            return self.onecard_session.record(op, args, kwargs or {}, self)


class Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher. Without a session it only applies the overrides."""

    def __init__(self, session: Session | None, overrides: Overrides) -> None:
        super().__init__()
        self.recorder, self.overrides = session, overrides
        self.special = {*overrides, *(_READS_MEMORY if session else ())}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self.special:
            if function in self.overrides:
                function = self.overrides[function]
            elif self.recorder and self.recorder.writes:
                self.recorder.commit((args, kwargs))
        elif self.recorder and isinstance(function, HigherOrderOperator):
            return _as_a_join(self.recorder, function, args, kwargs or {})
        try:
            return function(*args, **kwargs) if kwargs else function(*args)
        except RuntimeError as error:  # some read an argument before they dispatch, as `tensor_split` does its indices
            lazy = [each for each in placeholders_in((args, kwargs)) if each.lazy_storage.value]
            if not lacked_memory(error) or not lazy:
                raise
        smallest = min(lazy, key=lambda each: each.lazy_storage.nbytes)
        smallest.lazy_storage.session.materialize(smallest)
        return self.__torch_function__(function, types, args, kwargs)


@contextmanager
def recording(session: Session | None, overrides: Overrides | None = None) -> Iterator[None]:
    """Record this thread's operations. Call `session.finish` afterwards, even after an error, to write the buffers.

    Without a session they run eagerly, and only the overrides apply.
    """
    if session is None:
        with Functions(None, overrides) if overrides else nullcontext():
            yield
        return
    own = {torch.ops.higher_order.cond: _cond, **tileable.overrides(session.backend.may_tile)}
    with Functions(session, {**own, **(overrides or {})}), _Dispatches(session):
        yield
