"""The units of a network that may be recomputed: those that it marks, or else those that its structure suggests."""

from collections.abc import Iterator

from torch import nn

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict
_MOST_LAYERS = 16  # with weights. A larger unit would itself be the peak when it is recomputed.


def blocks_in(model: nn.Module) -> dict[str, nn.Module]:
    marked = {name: module for name, module in model.named_modules() if vars(module).get("is_block")}
    return marked or dict(_units(model, ""))


def _units(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost parts with a few layers, such as a ResNet's residual blocks."""
    for name, child in module.named_children():
        inner = list(_units(child, f"{prefix}{name}."))
        layers = [each for each in child.modules() if next(each.parameters(recurse=False), None) is not None]
        is_called = type(child).forward is not nn.Module.forward
        first = next((each for each in child.modules() if not list(each.children())), None)
        # A replay needs its input as it was.
        if is_called and len(layers) > 1 and not getattr(first, "inplace", False):
            is_a_list = isinstance(child, _CONTAINERS) and len(inner) > 1
            if not inner or (len(layers) <= _MOST_LAYERS and not is_a_list):
                inner = [(prefix + name, child)]
        yield from inner
