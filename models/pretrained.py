"""ImageNet weights for a backbone, from timm's hub or from a file. A failure is never a silent random start."""

from pathlib import Path

from torch import nn

from onecard.messages import UserError, log, user_path
from onecard.models.backbones import first_line, timm_config
from onecard.models.loading import load_into, split_by_prefix, unwrapped
from onecard.models.weights import Weights, read_weights


def backbone_weights(backbone: str, pretrained: bool | str) -> Weights | None:
    """Return what `model.pretrained` asks for: nothing, the file that it names, or timm's weights for `backbone`."""
    if isinstance(pretrained, str):
        if not user_path(pretrained).is_file():
            raise UserError(f"model.pretrained={pretrained} is not a file. Give a file's path, true or false.")
        return read_weights(pretrained)
    if not pretrained:
        return None
    import timm  # slow to import, and most commands do without it

    repository = _repository_of(backbone)
    log.info(f"Fetching the ImageNet weights of {backbone}, unless they are cached.")
    try:
        return Weights(Path(backbone), timm.create_model(backbone, pretrained=True).state_dict(), None)
    except Exception as error:  # the hub's client, the network and timm each have their own errors
        raise UserError(
            f"The ImageNet weights of {backbone} could not be fetched ({first_line(error)}).\n"
            f"Download model.safetensors from huggingface.co/{repository} elsewhere and give model.pretrained=FILE; "
            "or start from a checkpoint with weights=FILE; or start from random weights with model.pretrained=false."
        ) from error


def _repository_of(backbone: str) -> str:
    """Return where the hub keeps a model's weights. A name without a tag stands for timm's default ones."""
    source = timm_config(backbone)
    if source is None or not source.has_weights:
        raise UserError(
            f"timm has no weights for model.backbone={backbone}. Name one of timm.list_pretrained(), "
            "or give model.pretrained=FILE or model.pretrained=false."
        )
    return source.hf_hub_id or f"timm/{backbone}"


def load_backbone(network: nn.Module, backbone: str, pretrained: bool | str) -> None:
    """Start timm's network `backbone` as `model.pretrained` asks. A file may have any classifier, or none."""
    if pretrained and (options := vars(network).get("options")):
        import timm

        # The whole network checks the file. timm then adapts it, as by resizing the position embeddings.
        load_backbone(whole := timm.create_model(backbone), backbone, pretrained)
        source = {"state_dict": whole.state_dict(), "custom_load": False}
        adapted = timm.create_model(backbone, pretrained=True, pretrained_cfg_overlay=source, **options)
        network.load_state_dict(adapted.state_dict())
        return
    weights = backbone_weights(backbone, pretrained)
    if weights is None:
        log.info("The backbone starts from random weights.")
        return
    names = vars(network)["pretrained_cfg"]["classifier"]
    classifier = [f"{name}." for name in ([names] if isinstance(names, str) else names)]
    _, loaded = split_by_prefix(unwrapped(network, weights).tensors, *classifier)
    kept, _ = split_by_prefix(network.state_dict(), *classifier)
    try:
        load_into(network, loaded | kept, weights.path)
    except UserError as error:
        raise UserError(
            f"model.pretrained={pretrained} does not fit model.backbone={backbone}. Change one of them; a whole "
            f"checkpoint goes in weights=FILE.\n{str(error).partition(chr(10))[2]}"
        ) from error
    log.info(f"The backbone starts from {weights.path}.")
