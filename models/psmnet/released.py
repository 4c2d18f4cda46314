"""What the authors' checkpoints need but do not store. Their tensors load as they are."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    align_corners: bool
    remark: str = ""


# torch 0.4 flipped the default of align_corners, and with it the meaning of the authors' code.
RELEASES = {
    "pretrained_model_kitti2015": Release(
        True, "It predates a fix to the pyramid's padding, whose effect is unconfirmed: try model.spp_padding=1 too."
    ),
    "pretrained_model_kitti2012": Release(True, "That setting is unconfirmed for this file."),
    "pretrained_sceneflow": Release(
        True,
        "Users report an EPE near 6 unless it is scaled: in eval and predict, set model.disparity_scale=1.17.",
    ),
    "pretrained_sceneflow_new": Release(False),
}


def find_release(file_name: str) -> Release | None:
    """Recognise a download by its name, which a browser may have extended, as in `name (1).tar`."""
    names = [name for name in RELEASES if file_name.lower().startswith(name)]
    return RELEASES[max(names, key=len)] if names else None


def variant_of(tensors: Mapping[str, object]) -> str:
    return "basic" if "classify.2.weight" in tensors else "stackhourglass"
