"""All that a network says about memory. The savings themselves are applied from outside."""

from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def block(module: M) -> M:
    """Mark `module` as a unit that may be recomputed in backward. Blocks do not nest."""
    vars(module)["is_block"] = True
    return module


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if getattr(module, "is_block", False)}


class Rewritten(nn.Module):
    """A layer with two exact forms: the original's, and one that keeps less memory."""

    rewrite = True


def set_rewrites(model: nn.Module, on: bool) -> None:
    for module in model.modules():
        if isinstance(module, Rewritten):
            module.rewrite = on
