"""What a stage starts from: stage I's network, the authors' four files, or a checkpoint of the stage before."""

import re
from pathlib import Path

from torch import nn

from onecard.messages import UserError, log, notice, some
from onecard.models.loading import split_by_prefix, unused_parts
from onecard.models.reid.checkpoints import without_wrappers
from onecard.models.reid.network import SAME
from onecard.models.weights import StateDict, Weights, read_weights

_NETWORKS = ("E", "G", "Di", "Dp")
_THEIR_NAME = re.compile(r"(.*)net_(E|G|Di|Dp)")


def latest_of_the_authors(folder: Path) -> Path | None:
    """Return the best or the latest of the authors' files in a folder.

    They are called `<epoch or best>_net_<network>.pth`. Stage I leaves `model_best.pth.tar`.
    """
    files = {path.stem: path for path in folder.iterdir() if path.suffix.lower() in (".pth", ".tar")}
    epochs = {int(stem[:-6]): path for stem, path in files.items() if re.fullmatch(r"\d+_net_G", stem)}
    return files.get("best_net_G") or (epochs[max(epochs)] if epochs else files.get("model_best.pth"))


def state_for(model: nn.Module, weights: Weights, stage: int, training: bool) -> StateDict:
    """Return a whole state dict from `weights=`. Training also takes stage I's network alone."""
    if any(key.startswith("net_G.") for key in weights.tensors):
        tensors = weights.tensors
    elif files := _their_files(weights.path):
        tensors = _joined(files)
    elif not training:
        raise UserError(f"{weights.path} holds an encoder at most, without a generator. Use --config reid_1gpu.")
    else:
        if stage == 3:
            notice(f"{weights.path} has no generator, so stage III starts with an untrained one. Train stage II first.")
        tensors = with_encoder(model, without_wrappers(weights.tensors))
    return tensors | unused_parts(model)


def with_encoder(model: nn.Module, encoder: StateDict) -> StateDict:
    """Return the start of stage II: E and D_id from one Siamese network, and the model's own G and D_pd."""
    own, _ = split_by_prefix(model.state_dict(), "net_G.", "net_Dp.")
    classifier, _ = split_by_prefix(encoder, "embed_model.classifier.")
    only_same = {key: value[SAME : SAME + 1] for key, value in classifier.items()}  # D_id has this one logit
    return own | _named("E", encoder) | _named("Di", encoder | only_same)


def _their_files(path: Path) -> dict[str, Path]:
    """Return the authors' four files, given any one of them. E's may also come alone, and then there are none."""
    if not (found := _THEIR_NAME.fullmatch(path.stem)):
        return {}
    files = {network: path.with_stem(f"{found[1]}net_{network}") for network in _NETWORKS}
    missing = [file.name for file in files.values() if not file.is_file()]
    if missing and found[2] != "E":
        raise UserError(f"{path} is one of four files, and {some(missing)} must lie beside it.")
    return {} if missing else files


def _joined(files: dict[str, Path]) -> StateDict:
    """Read the authors' four files into one state dict."""
    log.info(f"Reading {', '.join(file.name for file in files.values())}.")
    tensors: StateDict = {}
    for network, file in files.items():
        tensors |= _named(network, without_wrappers(read_weights(str(file)).tensors))
    for name, shape in (("weight", (1, -1)), ("bias", (1,))):  # some versions of torch saved these without that axis
        if (key := f"net_Di.embed_model.classifier.{name}") in tensors:
            tensors[key] = tensors[key].reshape(shape)
    return tensors


def _named(network: str, tensors: StateDict) -> StateDict:
    return {f"net_{network}.{key}": value for key, value in tensors.items()}
