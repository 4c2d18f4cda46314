"""A batch that stays on the host until a chunk of it is needed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onecard.capture.pieces import WHOLE, Cut, Form, in_turn
from onecard.capture.recorder import Session
from onecard.capture.specs import SMALL, spec
from onecard.capture.values import Stored, Value


def deferred_copy(session: Session, parts: Sequence[Tensor]) -> Tensor:
    """Return what `torch.cat(parts).to(device)` would. The parts must not change until the session is finished."""
    first = parts[0]
    is_plain = type(first) is Tensor and first.layout is torch.strided and not first.requires_grad
    if not (is_plain and first.is_cpu) or sum(each.nbytes for each in parts) <= SMALL:
        moved = [each.to(session.device, non_blocking=True) for each in parts]
        return moved[0] if len(parts) == 1 else torch.cat(moved)
    meta = [torch.empty_like(each, device="meta") for each in parts]
    like, form = meta[0], WHOLE
    if len(parts) > 1:
        like, form = torch.cat(meta), Form((Cut(0),), in_turn(list(map(len, parts))))
    stored = Stored((True,) * len(parts), form, is_owned=False)
    return session.holding(Value(spec(like.shape, like.stride(), 0, like.dtype, session.device), list(parts), stored))
