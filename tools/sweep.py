"""Stock networks under `onecard.wrap` in chunks, against their unwrapped selves in float64.

    pip install ".[sweep]"
    python -m tools.sweep [NAME...]

A name is a pattern, such as `timm:*vit*`. It fails if a network is wrong or refused, or if fewer than 95% are exact.
"""

import copy
import gc
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torchvision import models

import onecard
from onecard.bench.comparison import Result, errors_of
from onecard.bench.networks import perturb_weights, step_of

SAMPLES, CHUNK, TOLERANCE = 3, 2, 1e-8  # so that one chunk has a single sample


class Member(NamedTuple):
    name: str
    build: Callable[[int], nn.Module]  # for inputs of this side
    sides: tuple[int, ...] = (64, 128, 224, 256, 299)  # the first that it takes is used
    shape: Callable[[int], tuple[int, ...]] = lambda side: (3, side, side)
    arguments: Callable[[Tensor], tuple[Any, ...]] = lambda inputs: (inputs,)


class Caller(nn.Module):
    """Calls a network as its trainer does, with the arguments that it makes from one tensor."""

    def __init__(self, network: nn.Module, arguments: Callable[[Tensor], tuple[Any, ...]]) -> None:
        super().__init__()
        self.network, self.arguments = network, arguments

    def forward(self, inputs: Tensor) -> Any:
        return self.network(*self.arguments(inputs))


def families() -> dict[str, Iterable[Member]]:
    found: dict[str, Any] = {
        f"timm:{each}": _of_timm(each) for each in timm.list_modules() if timm.list_models(module=each)
    }
    groups = defaultdict(list)
    for module in (models, models.segmentation, models.video):
        for name in models.list_models(module):
            family = re.sub(r"(?<=[a-z]{3})\d+(_\d+|_bn|_\d+x\d+d)?$|_(?!v\d|resnet$)[a-z\d]+(_\w+)?$", "", name)
            groups[f"torchvision:{family}"].append(_of_torchvision(name, module))
    whole = defaultdict(list)
    for name in models.list_models(models.detection):
        whole["detection:" + re.split(r"[\d_]", name)[0]].append(_of_detection(name))
    for name in models.list_models(models.optical_flow):
        whole[f"flow:{name}"].append(_of_raft(name))
    return whole | found | groups | {each.name: [each] for each in _others()}


def _of_timm(module: str) -> Iterator[Member]:
    def build(name: str, side: int) -> nn.Module:
        is_fixed = timm.get_pretrained_cfg_value(name, "fixed_input_size")
        own = (timm.get_pretrained_cfg_value(name, "input_size") or (3, 224, 224))[1]
        return timm.create_model(name, num_classes=8, **{"img_size": side} if is_fixed and side != own else {})

    for name in timm.list_models(module=module, exclude_filters="test_*"):
        own = (timm.get_pretrained_cfg_value(name, "input_size") or (3, 224, 224))[1]
        yield Member(name, partial(build, name), (64, 96, 112, 128, 192, own))


def _of_torchvision(name: str, module: Any) -> Member:
    options = {"num_classes": 8} | ({"weights_backbone": None} if module is models.segmentation else {})
    member = Member(name, lambda side: models.get_model(name, **options))
    if module is not models.video:
        return member
    if name.startswith("mvit"):  # whose size is fixed
        return member._replace(sides=(224,), shape=lambda side: (3, 16, side, side))
    return member._replace(sides=(32, 224), shape=lambda side: (3, 4 if side == 32 else 16, side, side))


def _of_detection(name: str) -> Member:
    def build(side: int) -> nn.Module:
        options: dict[str, Any] = {} if name.startswith("ssd") else {"min_size": side, "max_size": side}
        options |= {"box_batch_size_per_image": 8} if "rcnn" in name else {}
        return models.get_model(name, num_classes=3, weights_backbone=None, **options)

    return Member(name, build, (64, 128, 192), arguments=_with_targets)


def _with_targets(images: Tensor) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Each image has another number of boxes."""
    side, generator, targets = images.shape[-1], torch.Generator().manual_seed(0), []
    random = partial(torch.rand, dtype=images.dtype, generator=generator)
    for count in range(1, len(images) + 1):
        corners, sizes = random(count, 2) * side / 3, (1 + random(count, 2)) * side / 3
        points = corners[:, None] + random(count, 17, 2) * sizes[:, None]
        targets.append(
            {
                "boxes": torch.cat([corners, corners + sizes], 1),
                "labels": 1 + torch.arange(count) % 2,
                "masks": (random(count, side, side) < 0.5).byte(),
                "keypoints": nn.functional.pad(points, (0, 1), value=1).float(),  # all are visible
            }
        )
    return list(images), targets


def _of_raft(name: str) -> Member:
    def build(side: int) -> nn.Module:
        """RAFT makes its coordinates in float32, whatever the precision of its weights."""
        model = models.get_model(name)
        model.update_block.register_forward_pre_hook(lambda _, inputs: tuple(each.double() for each in inputs))
        model.corr_block.index_pyramid = partial(_lookup_in_float64, model.corr_block)
        return model

    updates = 3
    return Member(name, build, (128,), lambda side: (6, side, side), lambda pairs: (*pairs.chunk(2, 1), updates))


def _lookup_in_float64(block: Any, centroids_coords: Tensor) -> Tensor:
    return type(block).index_pyramid(block, centroids_coords.double())


def _others() -> Iterator[Member]:
    import monai
    import segmentation_models_pytorch as smp
    import transformers as hf

    yield Member("smp:Unet", lambda side: smp.Unet("resnet18", encoder_weights=None, classes=3))
    yield Member("smp:DeepLabV3Plus", lambda side: smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=3))
    unet = partial(monai.networks.nets.UNet, 3, 1, 2, (8, 16, 32), (2, 2), num_res_units=2, norm="batch", dropout=0.1)
    yield Member("monai:UNet", lambda side: unet(), (32,), lambda side: (1, side, side, side))
    yield Member("transformers:ResNet", lambda side: hf.ResNetForImageClassification(hf.ResNetConfig(depths=[2] * 4)))
    vit = partial(hf.ViTConfig, hidden_size=192, num_attention_heads=3, intermediate_size=768, hidden_dropout_prob=0.1)
    yield Member("transformers:ViT", lambda side: hf.ViTForImageClassification(vit(image_size=side)))


def smallest(members: Iterable[Member]) -> Member:
    def size(member: Member) -> float:
        try:
            with torch.device("meta"):
                return sum(each.numel() for each in member.build(member.sides[-1]).parameters())
        except (RuntimeError, NotImplementedError):  # its constructor computes with tensors
            return float("inf")

    return min(members, key=size)


def outcome(member: Member) -> tuple[str, str]:
    result = "unusable", ""
    for side in member.sides:
        inputs = torch.randn(SAMPLES, *member.shape(side), dtype=torch.float64)
        try:
            model = perturb_weights(Caller(member.build(side), member.arguments).train())
            expected = step_of(copy.deepcopy(model), [inputs])
        except Exception as error:
            result = ("unusable", f"even unwrapped: {error!r}") if result[0] == "unusable" else result
            continue
        try:
            onecard.wrap(model.network, chunk=CHUNK, reserve="1GB")
            errors = errors_of(step_of(model, [inputs]), expected).values()
        except onecard.UserError as error:
            return "refused", str(error)
        except Exception as error:
            return "wrong", repr(error)
        result = "exact" if all(each <= TOLERANCE for each in errors) else "wrong", f"{max(errors):.0e} at {side} px"
        if result[0] == "exact" or not _amplifies_rounding(onecard.unwrap(model), inputs, expected):
            break
    return result


def _amplifies_rounding(model: nn.Module, inputs: Tensor, expected: Result) -> bool:
    """As BatchNorm over three values can. Such a network is judged on larger inputs."""
    model.zero_grad()
    nudged = inputs * (1 + 1e-15 * torch.randn_like(inputs))
    return errors_of(step_of(model, [nudged]), expected)["gradient_error"] > TOLERANCE / 10


def main() -> int:
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for family, members in families().items():
        if any(fnmatchcase(family, pattern) for pattern in sys.argv[1:] or ["*"]):
            torch.manual_seed(0)
            verdict, detail = outcome(member := smallest(members))
            counts[verdict] += 1
            print(f"{verdict:<9}{family} ({member.name}): {detail.splitlines()[0]}", flush=True)
            gc.collect()
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return counts["wrong"] + counts["refused"] > 0 or counts["exact"] < 0.95 * counts.total()


if __name__ == "__main__":
    sys.exit(main())
