"""Handing gradients back to autograd as real tensors, which `.grad`, optimisers and DDP's hooks need."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onecard._torch import next_sequence_number, set_sequence_number
from onecard.capture.placeholder import Placeholder, running_session
from onecard.capture.recorder import Session

_MARK = "onecard"  # in an autograd node's metadata


def _learning(session: Session) -> Iterator[Tensor]:
    return (
        tensor for each in list(session.learning.values()) if (tensor := each()) is not None and tensor.requires_grad
    )


def leave_last_place_free() -> None:
    """Use up autograd's sequence number 0, which `await_gradients` needs. A thread's first operation would get it."""
    if not next_sequence_number():
        torch.ones((), device="cpu", requires_grad=True).clone()


def await_gradients(session: Session) -> None:
    """Have the gradient of each real tensor that a call has read computed when autograd comes to it."""
    for tensor in _learning(session):
        node: Any = torch.autograd.graph.get_gradient_edge(tensor).node
        if _MARK not in node.metadata:
            node.metadata[_MARK] = node.register_prehook(as_real)
            if tensor.is_leaf:  # autograd now fills `.grad` last, so that the whole backward pass has one plan
                set_sequence_number(node)(0)


def as_real(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...] | None:
    """Compute the placeholders among a node's gradients.

    Under `create_graph` a gradient must keep its history, so it stays a placeholder.
    """
    if not any(isinstance(each, Placeholder) for each in gradients) or torch.is_grad_enabled() or running_session():
        return None
    return tuple(_real(each) if isinstance(each, Placeholder) else each for each in gradients)


def _real(gradient: Placeholder) -> Tensor:
    session = gradient.lazy_storage.session
    if session.backend.pending:
        session.finish([gradient])
    # Two weights may have one gradient, and clipping would scale it twice.
    return session.backend.with_room(session.read(gradient).clone)


def make_gradients_real(session: Session) -> None:
    """Replace the placeholders that have reached a `.grad`."""
    for tensor in _learning(session):
        if tensor.is_leaf and isinstance(gradient := tensor.grad, Placeholder) and not gradient.requires_grad:
            tensor.grad = _real(gradient)
