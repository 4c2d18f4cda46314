"""BatchNorm with the statistics of several GPUs under DataParallel, on a batch that is run as one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard._torch import has_saved_tensors_hooks, in_backward
from onecard.capture.modes import Overrides
from onecard.capture.placeholder import running_session
from onecard.capture.tileable import spread


def by_replica(replicas: int, samples: int) -> Overrides:
    """Return the override for `F.batch_norm`.

    DataParallel scatters runs of ceil(samples / replicas), and keeps the first replica's running statistics.
    """
    return {F.batch_norm: partial(_batch_norm, replicas, samples)} if replicas > 1 else {}


def _batch_norm(
    replicas: int,
    samples: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training or len(input) == 1:  # as in weight standardisation
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    each = len(input) // samples if samples and len(input) % samples == 0 else 1  # rows, as for a clip's frames
    rows = -(-len(input) // (each * replicas)) * each
    if input.ndim < 3 or not (running_session() or in_backward()) or rows * input[0, 0].numel() < 2:
        running: list[Any] = [(running_mean, running_var), *[(None, None)] * replicas]
        parts = zip(input.split(rows), running, strict=False)
        return torch.cat([F.batch_norm(part, own[0], own[1], weight, bias, True, momentum, eps) for part, own in parts])

    # From each row's own moments, so that the maps can be cut into chunks that pay no heed to the replicas.
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    count = input[0, 0].numel() * rows
    is_tiled = (session := running_session()) and session.backend.may_tile(x) and not has_saved_tensors_hooks()
    var_mean = partial(spread, False, True) if is_tiled else torch.var_mean
    variances, means = var_mean(x, list(range(2, x.ndim)), correction=0, keepdim=True)
    moments = []
    for own_means, own_variances in zip(means.split(rows), variances.split(rows), strict=True):
        mean = own_means.mean(0, keepdim=True)
        variance = (own_variances + (own_means - mean).square()).mean(0, keepdim=True)
        moments.append([each.expand_as(own_means) for each in (mean, variance)])
    for buffer, moment, factor in zip((running_mean, running_var), moments[0], (1, count / (count - 1)), strict=True):
        if buffer is not None:
            buffer.data.lerp_((moment[0].detach().flatten() * factor).to(buffer.dtype), momentum)
    mean, variance = map(torch.cat, zip(*moments, strict=True))
    gain = (variance + eps).rsqrt() * (1 if weight is None else weight.view(mean.shape[1:]))
    y = (x - mean) * gain
    return (y if bias is None else y + bias.view(mean.shape[1:])).to(input.dtype)
