"""`onecard export`: a network's weights and its config in one safetensors file, or the network as ONNX."""

import dataclasses
import operator
import os
import re
from argparse import Namespace
from functools import reduce
from pathlib import Path, PurePath
from typing import Any

from onecard._torch import tree_leaves
from onecard.config.files import flatten
from onecard.config.schema import Config, Kind, kinds_of
from onecard.messages import UserError, log, user_path
from onecard.models.weights import write_export
from onecard.trainer.buffers import changed_buffers
from onecard.trainer.run_folder import output_folder
from onecard.trainer.setup import prepare
from onecard.trainer.task.deployment import signature_of, write_onnx
from onecard.trainer.task.types import tensors_in

_EXPORTED = ("task", "base", "model", "data", "batch", "optim", "train", "eval", "predict", "seed", "seed_setup")
_PATH_KEYS = ("data.root", "model.pretrained")
# /home/me, ~/data, ../data, C:\data or \\server, also after a prefix such as timm's `local-dir:`. Not a URL.
_ROOTED_PATH = re.compile(r"(^|[:=,])(/[^/\s]|~\w*[/\\]|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\)|^file://")


def run(args: Namespace) -> dict[str, str]:
    """Write the export, and return where it is."""
    setup = prepare(args.config, args.overrides, "predict")
    if setup.weights is None:
        raise UserError("export needs weights=FILE: a run's folder, a checkpoint, or the authors' file.")
    path = user_path(setup.config.out or ".")
    if path.suffix.lower() not in (".safetensors", ".onnx"):
        path /= f"{setup.layers.name}.safetensors"
    if path.exists():
        raise UserError(f"{path} exists already. Remove it, or name another file with out=.")
    output_folder(str(path.parent))
    model = setup.build_model().eval()
    if path.suffix.lower() == ".onnx":
        signature = setup.task.signature() or signature_of(model, tensors_in(setup.task.eval_inputs()))
        write_onnx(path, model, signature)
        log.info(f"Wrote {path}, which takes {', '.join(signature.channels)} and gives {', '.join(signature.outputs)}.")
    else:
        write_export(path, model.state_dict(), changed_buffers(model), _shareable(setup.config))
        how = "with task=FILE.py:CLASS" if ":" in setup.config.task else "with or without --config"
        log.info(f"Wrote {path}. Give it as weights=, {how}, or to onecard.load_model.")
    return {"file": str(path)}


def _shareable(config: Config) -> dict[str, Any]:
    """Return the config without this machine's paths and memory settings."""
    tree = {key: value for key, value in dataclasses.asdict(config).items() if key in _EXPORTED}
    file, _, name = config.task.rpartition(":")
    if file.endswith(".py"):
        tree["task"] = f"{Path(file).name}:{name}"
    kinds, left_out = kinds_of(type(config)), []
    for key, value in flatten(tree).items():
        is_a_path = isinstance(value, str) and (key in _PATH_KEYS or kinds.get(key) is Kind.PATH)
        if key != "task" and (is_a_path or any(_names_a_local_path(leaf, config) for leaf in tree_leaves(value))):
            *sections, last = key.split(".")
            del reduce(operator.getitem, sections, tree)[last]
            left_out.append(key)
    if left_out:
        log.info(f"Left out, as paths on this machine: {', '.join(left_out)}.")
    return tree


def _names_a_local_path(value: object, config: Config) -> bool:
    """Return whether `value` is a path on this machine. One below data.root is only the data set's layout."""
    if not isinstance(value, str):
        return isinstance(value, PurePath)
    is_relative = len(Path(value).parts) > 1 and os.path.exists(value)  # noqa: PTH110 (text may be too long for a path)
    return bool(_ROOTED_PATH.search(value)) or (is_relative and not (config.data.folder / value).exists())
