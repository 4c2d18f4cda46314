"""Other people's files: the authors' checkpoint, and ImageNet weights for a backbone."""

from dataclasses import replace
from pathlib import Path

from onecard.messages import UserError, log, notice, some
from onecard.models.gscnn.backbones import WIDER_RESNET
from onecard.models.gscnn.network import CLASSIFIER, GatedSCNN
from onecard.models.loading import load_into, split_by_prefix, with_new_parts
from onecard.models.pretrained import backbone_weights
from onecard.models.pretrained import load_backbone as load_from_timm
from onecard.models.weights import StateDict, Weights

WIDER_RESNET_FILE = Path("datasets", "wider_resnet38.pth.tar")


def load_backbone(model: GatedSCNN, backbone: str, pretrained: bool | str) -> None:
    """Load what `model.pretrained` asks for. WiderResNet-38 is on no hub, so `true` looks for its file."""
    if "backbone" in model.stages:
        load_from_timm(model.get_submodule("backbone.features.base"), backbone, pretrained)
        return
    if backbone == WIDER_RESNET and pretrained is True:
        if not WIDER_RESNET_FILE.is_file():
            notice(
                f"There is no {WIDER_RESNET_FILE}, so the backbone starts from random weights, and will fall short of "
                "the paper. Download that file from the sdcnet branch of github.com/NVIDIA/semantic-segmentation, "
                "or give model.pretrained=FILE; model.pretrained=false silences this."
            )
            return
        pretrained = str(WIDER_RESNET_FILE)
    if weights := backbone_weights(backbone if "." in backbone else f"{backbone}.a1_in1k", pretrained):
        load_into(model, _with_backbone(model, weights), weights.path)
        log.info(f"The backbone starts from {weights.path}.")


def state_for(model: GatedSCNN, weights: Weights, training: bool) -> StateDict:
    """Return a whole state dict from `weights=`. Training also takes a backbone alone, or another number of classes."""
    _, tensors = split_by_prefix(weights.tensors, "criterion.")
    if "gate1.weight" not in tensors and any(key.partition(".")[0] in model.stages for key in tensors):
        if not training:
            raise UserError(
                f"{weights.path} holds a backbone, not a Gated-SCNN. Train from it with model.pretrained=FILE."
            )
        notice(f"{weights.path} holds only a backbone of this network, so the rest starts anew.")
        return _with_backbone(model, weights)
    if training:
        return with_new_parts(model, tensors, weights.path, CLASSIFIER)
    head, classes = tensors.get(f"{CLASSIFIER}weight"), len(model.get_parameter(f"{CLASSIFIER}weight"))
    if head is not None and len(head) != classes:
        raise UserError(
            f"{weights.path} tells {len(head)} classes apart, but this config has {classes}. Set data.name or "
            "model.classes to what it was trained on, or fine-tune it first."
        )
    return tensors


def _with_backbone(model: GatedSCNN, weights: Weights) -> StateDict:
    """Return the model's own tensors, but the file's for the backbone. Any head in the file is left out."""
    if "mod2.block1.bn1.weight" in weights.tensors:
        raise UserError(
            f"{weights.path} is a WiderResNet from inplace_abn, whose activation and BatchNorm scale differ from "
            f"this one's. Use {WIDER_RESNET_FILE.name} from github.com/NVIDIA/semantic-segmentation."
        )
    stages = [f"{name}." for name in model.stages]
    theirs, _ = split_by_prefix(weights.tensors, *stages)
    if not theirs:
        raise UserError(
            f"{weights.path} holds no weights of this backbone: it has {some(list(weights.tensors), 2)}. "
            "Check model.backbone and model.pretrained."
        )
    _, own = split_by_prefix(model.state_dict(), *stages)
    return own | theirs


def with_classes(weights: Weights, order: list[int]) -> Weights:
    """Return the weights with the classifier's outputs in that order."""
    if (key := f"{CLASSIFIER}weight") not in weights.tensors or order == sorted(order):
        return weights
    notice(f"{weights.path} has these classes in another order, so its outputs are put in this one.")
    return replace(weights, tensors=weights.tensors | {key: weights.tensors[key][order]})
