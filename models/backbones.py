"""Any network of timm's as a backbone. Each is tried once, so that one which does not suit is refused at the start."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onecard.messages import UserError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of every network's input
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
# What lets a network keep an eighth of the size, or a transformer take any. The first that works is taken.
_FOR_FEATURES: tuple[dict[str, Any], ...] = (
    {"output_stride": 8},
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
)
REFUSALS = AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError  # as timm's networks raise


def timm_config(name: str) -> Any:
    """Return timm's description of a network's weights, or None if it knows no such network or tag."""
    import timm  # slow to import, and some families do without it

    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        return None


def create(name: str, **options: Any) -> Any:
    """Build a network of timm's with random weights.

    It remembers `options`, for which pretrained weights may need adapting.
    """
    import timm

    try:
        timm.models.get_pretrained_cfg(name, allow_unregistered=timm.is_model(name))
    except RuntimeError as error:
        raise UserError(
            f"model.backbone={name} is unknown to timm ({error}). Name one of timm.list_models(), such as resnet18."
        ) from error
    network = timm.create_model(name, **options)
    vars(network)["options"] = options
    return network


class Renormalise(nn.Module):
    """Images that were normalised for ImageNet -> the same, normalised with `mean` and `std`.

    This is in the network so that its callers, ONNX's among them, need not know the backbone.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        given_mean, given_std, own_mean, own_std = torch.tensor([*IMAGENET, mean, std])[..., None, None]
        self.register_buffer("scale", given_std / own_std, persistent=False)
        self.register_buffer("shift", (given_mean - own_mean) / own_std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift


def renormaliser(name: str) -> nn.Module:
    """Return the layer that gives timm's weights for `name` the input that they were trained on."""
    own = timm_config(name)  # an unknown tag is reported if its weights are asked for
    if own is None or (tuple(own.mean), tuple(own.std)) == IMAGENET:
        return nn.Identity()
    return Renormalise(own.mean, own.std)


def with_normalisation(network: nn.Module, normalisation: str) -> nn.Module:
    """Apply `model.normalisation` to `network`. With `imagenet`, its backbones take the input as it is."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, Renormalise) and normalisation == "imagenet":
            network.set_submodule(name, nn.Identity())
    return network


def timm_fixes_the_size(name: str) -> bool:
    """Return whether a network takes only the input size that it was built for."""
    described = timm_config(name.partition(".")[0])
    return bool(described and described.fixed_input_size)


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
    """Run a network once in eval mode, so that its running statistics stay as they are."""
    try:
        return network.eval()(images)
    finally:
        network.train()


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or its class if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def unsuited(name: str, wanted: str, error: Exception) -> UserError:
    """Return the error for a backbone that cannot do what is `wanted`."""
    return UserError(f"model.backbone={name} cannot {wanted} ({first_line(error)}). Name another network of timm's.")


def units(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost parts with several layers, such as a ResNet's residual blocks.

    A `Sequential` is looked into.
    """
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from units(child)
        elif any(list(layer.parameters()) for layer in child.children()):
            yield child
