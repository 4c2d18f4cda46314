"""Our checkpoints: tensors and plain values only, so that they load with `weights_only=True`."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from onecard.config.files import flatten
from onecard.config.schema import Config, changes_the_result
from onecard.config.typed import settings_of
from onecard.engine.run_folder import written_atomically
from onecard.messages import UserError
from onecard.step_types import map_tensors
from onecard.weights import CHECKPOINT_FORMAT, is_checkpoint, load_file

_MAY_GROW = {"train.epochs", "train.max_steps"}


def save_checkpoint(path: Path, config: Config, state: dict[str, Any]) -> None:
    # On the CPU, so that a plain torch.load works on any machine.
    content = {"format": CHECKPOINT_FORMAT, "config": dataclasses.asdict(config)} | map_tensors(torch.Tensor.cpu, state)
    with written_atomically(path) as file:
        torch.save(content, file)


def read_checkpoint(path: Path, config: Config, train_samples: int) -> dict[str, Any]:
    """Read a checkpoint to continue from, and refuse if `config` would compute something else."""
    content = load_file(path)
    if not is_checkpoint(content, path):
        raise UserError(f"{path} is not one of onecard's checkpoints. To start from it, give it as weights=.")
    # A key that is newer than the checkpoint had its default then.
    then = settings_of(type(config)()) | flatten(content["config"])
    changes = [
        f"{key} was {then[key]} and is now {value}"
        for key, value in settings_of(config).items()
        if value != then[key] and (key in ("task", "seed") or changes_the_result(key)) and key not in _MAY_GROW
    ]
    if config.weights and not then["weights"]:  # any others may simply have moved
        changes.append(f"it started without weights, and cannot take weights={config.weights} now")
    if not changes and content["train_samples"] != train_samples:
        changes.append(f"data.root had {content['train_samples']} training samples and now has {train_samples}")
    if changes:
        raise UserError(
            f"Cannot resume {path}: {'; '.join(changes)}. Repeat the run's settings (--config {path.parent} has "
            f"them), or start a new run from it with weights={path}."
        )
    return content
