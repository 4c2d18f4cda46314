"""A run's checkpoints: tensors and plain values only, so that they load with `weights_only=True`."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import torch

from onecard.config.files import flatten
from onecard.config.schema import Config, changes_the_result
from onecard.config.typed import renamed, settings_of
from onecard.data.files import written_atomically
from onecard.engine.run_folder import BEST, LAST, PREVIOUS
from onecard.messages import UserError, notice
from onecard.step_types import map_tensors
from onecard.weights import CHECKPOINT_FORMAT, DamagedFile, is_checkpoint, load_file

_MAY_CHANGE = {"train.epochs", "train.max_steps", "model.pretrained"}  # the last matters at the start alone


class Checkpoints:
    """The files of one run. Only the main process uses them."""

    def __init__(self, folder: Path, config: Config, train_samples: int) -> None:
        self.folder, self.config, self.train_samples = folder, config, train_samples
        self.saved_at = time.monotonic()
        self._retired = PREVIOUS  # what the present last.pt will be called

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self.saved_at >= 60 * self.config.train.save_minutes

    def save(self, name: str, state: dict[str, Any]) -> None:
        content = {"format": CHECKPOINT_FORMAT, "config": dataclasses.asdict(self.config)}
        # On the CPU, so that a plain torch.load works on any machine.
        content |= {"train_samples": self.train_samples} | map_tensors(torch.Tensor.cpu, state)
        with written_atomically(self.folder / name, keep_as=self._retired if name == LAST else None) as file:
            torch.save(content, file)
        if name == LAST:
            self.saved_at, self._retired = time.monotonic(), PREVIOUS

    def latest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, or None if the run has not saved yet."""
        present = [name for name in (LAST, PREVIOUS) if (self.folder / name).exists()]
        for name in present:
            try:
                return self.read(name)
            except DamagedFile:
                notice(f"{self.folder / name} is damaged, so it is passed over.")
                self._retired = f"{LAST}.damaged"  # it must not take the place of the one that is good
        if present:
            raise UserError(
                f"{self.folder} has no whole {LAST} or {PREVIOUS}. Copy {BEST} or a backup to {LAST}, or start "
                "afresh in another folder with out=."
            )
        return None

    def read(self, name: str) -> dict[str, Any]:
        """Read a checkpoint to continue from, and refuse if the config would compute something else."""
        path = self.folder / name
        content = load_file(path)
        if not is_checkpoint(content, path):
            raise UserError(f"{path} is not one of onecard's checkpoints. To start from it, give it as weights=.")
        if changes := self._changes_since(content):
            raise UserError(
                f"Cannot resume {path}: {'; '.join(changes)}. Repeat the run's settings (--config {self.folder} has "
                f"them), or start a new run from it with weights={path}."
            )
        return content

    def _changes_since(self, content: dict[str, Any]) -> list[str]:
        # A key that is newer than the checkpoint had its default then.
        then = settings_of(type(self.config)()) | renamed(type(self.config), flatten(content["config"]))
        changes = [
            f"{key} was {then[key]} and is now {value}"
            for key, value in settings_of(self.config).items()
            if value != then[key] and (key in ("task", "seed") or changes_the_result(key)) and key not in _MAY_CHANGE
        ]
        if self.config.weights and not then["weights"]:  # any others may simply have moved
            changes.append(f"it started without weights, and cannot take weights={self.config.weights} now")
        if not changes and content["train_samples"] != self.train_samples:
            changes.append(
                f"data.root had {content['train_samples']} training samples and now has {self.train_samples}"
            )
        return changes
