"""What the authors' checkpoints need but do not store. Their tensors load as they are."""

from onecard.config.files import Settings
from onecard.messages import notice
from onecard.models.weights import Weights

# torch 0.4 flipped the default of align_corners, and with it the meaning of the authors' code.
# By a file's name: its align_corners, and a remark. Of two names that start alike, the longer comes first.
_RELEASES = {
    "pretrained_model_kitti2015": (
        True,
        "It predates a fix to the pyramid's padding, whose effect is unconfirmed: try model.spp_padding=1 too.",
    ),
    "pretrained_model_kitti2012": (True, "That setting is unconfirmed for this file."),
    "pretrained_sceneflow_new": (False, ""),
    "pretrained_sceneflow": (
        True,
        "Users report an EPE near 6 unless it is scaled: in eval and predict, set model.disparity_scale=1.17.",
    ),
}


def settings_for(weights: Weights, explicit: Settings) -> Settings:
    """Return the model.* settings for one of the authors' files. `explicit` is what the user has set."""
    settings: Settings = {"model.variant": "basic" if "classify.2.weight" in weights.tensors else "stackhourglass"}
    name = weights.path.name
    if "model.align_corners" in explicit or "dres0.0.0.weight" not in weights.tensors:
        return settings
    for release, (align_corners, remark) in _RELEASES.items():
        if name.lower().startswith(release):  # a browser may have extended it, as in `name (1).tar`
            notice(f"By its name, {name} takes model.align_corners={align_corners}. {remark}".strip())
            return settings | {"model.align_corners": align_corners}
    notice(
        f"{name} does not say how it was trained; please set model.align_corners. It is true for the authors' "
        "2018 files, and false, which is assumed, for their 2021 file and whatever their present code trains."
    )
    return settings
