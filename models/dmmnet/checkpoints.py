"""Other people's files: the authors' `trainer.pt`, and RVOS's `encoder.pt` and `decoder.pt`, which they start from."""

from pathlib import Path

from torch import nn

from onecard.config.files import Settings
from onecard.messages import UserError, log
from onecard.models.dmmnet.encoder import SKIP_WIDTHS
from onecard.models.loading import unused_parts, with_new_parts
from onecard.models.weights import StateDict, Weights, read_weights

_RVOS = ("encoder", "decoder")
_BACKBONES = {6: "resnet50", 23: "resnet101"}  # by the number of bottleneck blocks in layer3


def file_in(folder: Path) -> Path | None:
    """Return the weight file in a folder of the authors' or of RVOS's."""
    return next((folder / name for name in ("trainer.pt", "encoder.pt") if (folder / name).is_file()), None)


def settings_for(weights: Weights, explicit: Settings) -> Settings:
    """Return the `model.backbone` that the file's tensors show, if they show one."""
    keys = [key.removeprefix("encoder.") for key in weights.tensors]
    blocks = {key.split(".")[2] for key in keys if key.startswith("base.layer3.")}
    backbone = "base.layer3.0.conv3.weight" in keys and _BACKBONES.get(len(blocks))
    return {"model.backbone": f"{backbone}.tv_in1k"} if backbone else {}


def state_for(model: nn.Module, weights: Weights, training: bool) -> StateDict:
    """Return a whole state dict from `weights=`. Either of RVOS's two files stands for both."""
    tensors = weights.tensors
    if weights.path.stem in _RVOS:
        if not training:
            raise UserError(f"{weights.path} is RVOS's, which has no matching heads. Train from it first.")
        files = {part: read_weights(str(weights.path.with_stem(part))) for part in _RVOS}
        log.info(f"Reading {' and '.join(str(file.path) for file in files.values())}.")
        tensors = {f"{part}.{key}": value for part, file in files.items() for key, value in file.tensors.items()}
        heads = (f"encoder.prop{level}." for level in SKIP_WIDTHS)
        tensors = with_new_parts(model, tensors, weights.path, *heads)
    return tensors | unused_parts(model)
