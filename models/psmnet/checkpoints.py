"""What the authors' checkpoints need but do not store. Their tensors load as they are."""

from dataclasses import dataclass
from typing import Any

from onecard.data.weights import Weights
from onecard.messages import notice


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


def settings_for(weights: Weights, is_told: bool) -> dict[str, Any]:
    """`is_told` says whether the user has set `model.align_corners`."""
    settings: dict[str, Any] = {
        "model.variant": "basic" if "classify.2.weight" in weights.tensors else "stackhourglass"
    }
    name = weights.path.name
    if is_told or "dres0.0.0.weight" not in weights.tensors:
        return settings
    if release := find_release(name):
        notice(f"By its name, {name} takes model.align_corners={release.align_corners}. {release.remark}".strip())
        return settings | {"model.align_corners": release.align_corners}
    notice(
        f"{name} does not say how it was trained; please set model.align_corners. It is true for the authors' "
        "2018 files, and false, which is assumed, for their 2021 file and whatever their present code trains."
    )
    return settings
