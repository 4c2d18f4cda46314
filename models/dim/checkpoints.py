"""What a matting network starts from: VGG-16, the previous stage, or somebody's file."""

from pathlib import Path

from torch import nn

from onecard.messages import UserError, log, notice
from onecard.models.dim.vgg import from_vgg
from onecard.models.loading import load_into, split_by_prefix, with_new_parts
from onecard.models.pretrained import backbone_weights
from onecard.models.weights import StateDict, Weights, read_weights

BACKBONES = {"default": "vgg16_bn.tv_in1k", "mmagic": "vgg16.tv_in1k"}
REFINER = "refiner."


def start_from_vgg(model: nn.Module, variant: str, pretrained: bool | str) -> None:
    """Load the VGG-16 weights that `model.pretrained` asks for into the encoder."""
    if vgg := backbone_weights(BACKBONES[variant], pretrained):
        try:
            encoder = from_vgg(model, vgg.tensors)
        except ValueError as error:
            raise UserError(
                f"model.pretrained={vgg.path} does not suit the encoder: {error}. Give torchvision's or timm's "
                "VGG-16, or give a matting checkpoint as weights=."
            ) from error
        load_into(model, model.state_dict() | encoder, vgg.path)


def start_from_last_stage(model: nn.Module, stage: int, is_sample: bool) -> bool:
    """Load the best.pt of the previous stage's preset, from its default folder. Return whether there was one."""
    preset = f"dim_stage{stage - 1}_1gpu"
    run = Path("runs", preset + "_sample" * is_sample)
    if (run / "best.pt").is_file():
        weights = read_weights(str(run))
        log.info(f"Stage {stage} starts from {weights.path}. Another run can be given with weights=.")
        load_into(model, for_stage(model, weights, stage, training=True), weights.path)
        return True
    notice(
        f"Stage {stage} goes on from stage {stage - 1}, but there is no {run} and no weights= was given, so this run "
        f"starts from an untrained matting network{', which it freezes' * (stage == 2)}. Train {preset} first."
    )
    return False


def for_stage(model: nn.Module, weights: Weights, stage: int, training: bool) -> StateDict:
    """Return a file's tensors, with a refiner added or left out as the stage needs."""
    refiner, backbone = split_by_prefix(weights.tensors, REFINER)
    if stage == 1:
        if refiner:
            notice(f"model.stage=1 leaves out the refiner in {weights.path}. With model.stage=3 it is used.")
        return backbone
    if not refiner and not training:
        raise UserError(f"{weights.path} has no refiner, which model.stage={stage} needs. Set model.stage=1.")
    return with_new_parts(model, weights.tensors, weights.path, REFINER)
