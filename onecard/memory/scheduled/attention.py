"""Fused attention on any device. A trace names the CPU's kernel, and a card has several others to choose from."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard.memory.scheduled.graph import aten


def _attended(
    query: Tensor, key: Tensor, value: Tensor, rate: float = 0, is_causal: bool = False, **options: Any
) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=grouped, **options)


def attention(query: Tensor, *others: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The second result stands for the kernel's log-sum-exp, which the gradient below does without."""
    return _attended(query, *others, **options), query.new_empty(
        query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32)
    )


def attention_backward(dy: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """By running the forward kernel again, since what a card's kernels save for backward differs among them."""
    leaves = [each.detach().requires_grad_() for each in arguments[:3]]
    with torch.enable_grad():
        return torch.autograd.grad(_attended(*leaves, *arguments[5:], **options), leaves, dy)


ANY_DEVICE: dict[Any, Any] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attention_backward,
}
