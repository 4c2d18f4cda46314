"""All that a network says about memory. The savings themselves are applied from outside."""

from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def block(module: M) -> M:
    """Mark `module` as a unit that may be recomputed in backward. Blocks do not nest."""
    vars(module)["is_block"] = True
    return module
