"""The two PyTorch modes that send a running call's operations to its session."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onecard._torch import TorchDispatchMode, never_compiled
from onecard.capture import tileable
from onecard.capture.recorder import Session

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


class _Dispatches(TorchDispatchMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.onecard_session = session

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
        return function(*args, **kwargs) if kwargs else function(*args)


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
