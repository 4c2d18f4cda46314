"""ImageNet weights for a trunk, from timm's hub or from a file. A failure is never a silent random start."""

from pathlib import Path

from onecard.messages import UserError, log
from onecard.weights import Weights, read_weights


def trunk_weights(trunk: str, pretrained: bool | str) -> Weights | None:
    """What `model.pretrained` asks for: nothing, the file that it names, or the weights of the timm model `trunk`."""
    if isinstance(pretrained, str):
        if not Path(pretrained).expanduser().is_file():
            raise UserError(f"model.pretrained={pretrained} is not a file. Give a file's path, true or false.")
        return read_weights(pretrained)
    if not pretrained:
        return None
    import timm  # slow to import, and most commands do without it

    log.info(f"Fetching the ImageNet weights of {trunk}, unless they are cached.")
    try:
        return Weights(Path(trunk), timm.create_model(trunk, pretrained=True).state_dict(), None)
    except Exception as error:  # the hub's client, the network and timm each have their own errors
        raise UserError(
            f"The ImageNet weights of {trunk} could not be fetched ({str(error).strip().partition(chr(10))[0]}).\n"
            f"Download model.safetensors from huggingface.co/timm/{trunk} elsewhere and give model.pretrained=FILE; "
            "or start from a checkpoint with weights=FILE; or start from random weights with model.pretrained=false."
        ) from error
