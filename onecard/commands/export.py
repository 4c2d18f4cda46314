"""`onecard export`: a network's weights and its config in one safetensors file, or the network as ONNX."""

import dataclasses
from argparse import Namespace

from onecard.deployment import write_onnx
from onecard.engine.run_folder import output_folder
from onecard.engine.setup import prepare
from onecard.messages import UserError, log, user_path
from onecard.weights import write_export

# The file is for other people and machines, so it has none of this one's paths or memory settings.
_EXPORTED = ("task", "base", "model", "data", "batch", "optim", "train", "eval", "predict", "seed")


def run(args: Namespace) -> dict[str, str]:
    setup = prepare(args.config, args.overrides, "predict")
    if setup.weights is None:
        raise UserError("export needs weights=FILE: a run's folder, a checkpoint, or the authors' file.")
    path = user_path(setup.config.out or ".")
    if path.suffix.lower() not in (".safetensors", ".onnx"):
        path /= f"{setup.layers.name}.safetensors"
    if path.exists():
        raise UserError(f"{path} exists already. Remove it, or name another file with out=.")
    output_folder(str(path.parent))
    if path.suffix.lower() == ".onnx":
        write_onnx(path, setup.build_model().eval(), signature := setup.task.signature())
        log.info(f"Wrote {path}, which takes {', '.join(signature.channels)} and gives {', '.join(signature.outputs)}.")
        return {"file": str(path)}
    config = {key: value for key, value in dataclasses.asdict(setup.config).items() if key in _EXPORTED}
    for section, key in (("data", "root"), ("model", "pretrained")):
        if isinstance(config[section].get(key), str):
            del config[section][key]
    write_export(path, setup.build_model().state_dict(), config)
    log.info(f"Wrote {path}. Give it as weights=, with or without --config, or to onecard.load_model.")
    return {"file": str(path)}
