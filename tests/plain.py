"""The published steps, written as their authors ran them. Nothing here uses the engine or a saving."""

import copy

import torch

from tests.helpers import gradients_of


def data_parallel_step(model, inputs, sizes, loss):
    """Run a copy of `model` on each share of the batch, join the outputs, and take one loss.

    `model` is not changed. Returns the loss, the summed gradients and the first copy's buffers.
    """
    copies = [copy.deepcopy(model) for _ in sizes]
    shares = zip(*(tensor.split(sizes) for tensor in inputs), strict=True)
    outputs = [replica(*share) for replica, share in zip(copies, shares, strict=True)]
    joined = (
        torch.cat(outputs) if torch.is_tensor(outputs[0]) else [torch.cat(each) for each in zip(*outputs, strict=True)]
    )
    value = loss(joined)
    value.backward()
    each = [gradients_of(replica) for replica in copies]
    return value.item(), {name: sum(one[name] for one in each) for name in each[0]}, dict(copies[0].named_buffers())
