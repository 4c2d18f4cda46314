"""Any network of timm's as a backbone. Each is tried once, so that one which does not suit is refused at the start."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from onecard.messages import UserError

# What lets a network keep an eighth of the size, or a transformer take any. The first that works is taken.
_FOR_FEATURES: tuple[dict[str, Any], ...] = (
    {"output_stride": 8},
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
)
REFUSALS = AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError  # as timm's networks raise


def create(name: str, **options: Any) -> Any:
    """With random weights. It remembers `options`, for which pretrained weights may need adapting."""
    import timm  # slow to import, and some families do without it

    try:
        timm.models.get_pretrained_cfg(name, allow_unregistered=timm.is_model(name))
    except RuntimeError as error:
        raise UserError(
            f"model.backbone={name} is unknown to timm ({error}). Name one of timm.list_models(), such as resnet18."
        ) from error
    network = timm.create_model(name, **options)
    vars(network)["options"] = options
    return network


def timm_fixes_the_size(name: str) -> bool:
    import timm

    described = timm.models.get_pretrained_cfg(name.partition(".")[0], allow_unregistered=True)
    return bool(described and described.fixed_input_size)


def for_images_of(name: str, size: tuple[int, int]) -> Any:
    """A classifier, built for that size if it takes only one."""
    try:
        return create(name, **{"img_size": size} if timm_fixes_the_size(name) else {})
    except REFUSALS as error:
        raise unsuited(name, f"take images of {size[0]}x{size[1]}", error) from error


class Features(nn.Module):
    """[N, 3, H, W] of any size -> maps of falling size, each [N, C, h, w] with C as in `widths`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        for options in _FOR_FEATURES:
            try:
                self.base = create(name, features_only=True, **options)
                self.widths = [each.shape[1] for each in tried(self, torch.zeros(1, 3, 90, 124))]
                return
            except REFUSALS as error:
                last = error
        raise unsuited(name, "give feature maps for images of any size", last) from last

    def forward(self, images: Tensor) -> list[Tensor]:
        is_last = getattr(self.base, "output_fmt", None) == "NHWC"
        return [each.permute(0, 3, 1, 2) if is_last else each for each in self.base(images)]


@torch.no_grad()
def tried(network: nn.Module, images: Tensor) -> Any:
    try:
        return network.eval()(images)
    finally:
        network.train()


def unsuited(name: str, wanted: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return UserError(f"model.backbone={name} cannot {wanted} ({reason}). Name another network of timm's.")


def units(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts with several layers, looking through `Sequential`s: a ResNet's residual blocks."""
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from units(child)
        elif any(list(layer.parameters()) for layer in child.children()):
            yield child
