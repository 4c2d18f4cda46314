"""The two PyTorch modes that send a running call's operations to its session."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onecard._torch import (
    HigherOrderOperator,
    TorchDispatchMode,
    compiler_callback,
    in_func_transform,
    never_compiled,
    no_subclass_functions,
)
from onecard.capture import tileable
from onecard.capture.higher_order import run_as_a_join
from onecard.capture.placeholder import lacked_memory, placeholders_in
from onecard.capture.recorder import Session

Overrides = Mapping[Any, Callable[..., Any]]  # what is called in place of some of torch's functions
# These read a real tensor's memory without the dispatcher.
_READS_MEMORY = (
    *(Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.apply_),
    *(Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__),
    *(Tensor.__deepcopy__, Tensor.__reduce_ex__, torch.tensor, torch.as_tensor),
)


class _Dispatches(TorchDispatchMode):
    supports_higher_order_operators = True  # in a backward pass, to which `run_as_a_join` gives real tensors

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
        # `torch.func.grad` raises under hooks, and a compiled graph has made all its tensors before it saves any.
        if self.recorder and (in_func_transform() or compiler_callback()):
            self.recorder.refuses_hooks = True
        if function in self.special:
            if function in self.overrides:
                function = self.overrides[function]
            elif self.recorder and self.recorder.writes:
                self.recorder.commit((args, kwargs))
        elif self.recorder and isinstance(function, HigherOrderOperator) and not in_func_transform():
            return run_as_a_join(self.recorder, function, args, kwargs or {})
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
    own = tileable.overrides(session.backend.may_tile)
    with Functions(session, {**own, **(overrides or {})}), _Dispatches(session):
        yield
