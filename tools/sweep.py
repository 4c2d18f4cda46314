"""Stock networks under `onecard.wrap` in chunks, against their unwrapped selves in float64.

    pip install ".[sweep]"
    python -m tools.sweep [NAME...]

A name is a pattern, such as `timm:*vit*`. It fails if a result is wrong, or if fewer than 95% are exact.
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
from onecard.compare.networks import errors_of, perturb_weights, step_of
from onecard.compare.trial import Result

SAMPLES, CHUNK, TOLERANCE = 3, 2, 1e-8  # so that one chunk has a single sample


class Member(NamedTuple):
    name: str
    build: Callable[[int], nn.Module]  # for inputs of this side
    sides: tuple[int, ...] = (64, 128, 224, 256, 299)  # the first that it takes is used
    shape: Callable[[int], tuple[int, ...]] = lambda side: (3, side, side)


def families() -> dict[str, Iterable[Member]]:
    found: dict[str, Any] = {
        f"timm:{each}": _of_timm(each) for each in timm.list_modules() if timm.list_models(module=each)
    }
    groups = defaultdict(list)
    for module in (models, models.segmentation, models.video):
        for name in models.list_models(module):
            family = re.sub(r"(?<=[a-z]{3})\d+(_\d+|_bn|_\d+x\d+d)?$|_(?!v\d|resnet$)[a-z\d]+(_\w+)?$", "", name)
            groups[f"torchvision:{family}"].append(_of_torchvision(name, module))
    return found | groups | {each.name: [each] for each in _others()}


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
            model = perturb_weights(member.build(side).train())
            expected = step_of(copy.deepcopy(model), [inputs])
        except Exception as error:
            result = ("unusable", f"even unwrapped: {error!r}") if result[0] == "unusable" else result
            continue
        try:
            errors = errors_of(step_of(onecard.wrap(model, chunk=CHUNK, reserve="1GB"), [inputs]), expected).values()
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
    return counts["wrong"] > 0 or counts["exact"] < 0.95 * counts.total()


if __name__ == "__main__":
    sys.exit(main())
