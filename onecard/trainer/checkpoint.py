"""A run's checkpoints: tensors and plain values only, so that they load with `weights_only=True`."""

import dataclasses
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import torch

from onecard.config.files import flatten
from onecard.config.layers import stored_settings
from onecard.config.schema import Config, Kind, kinds_of
from onecard.config.typed import settings_of
from onecard.data.files import written_atomically
from onecard.messages import UserError, notice, user_path
from onecard.models.weights import CHECKPOINT_FORMAT, DamagedFile, is_checkpoint, load_file
from onecard.trainer.run_folder import BEST, LAST, PREVIOUS
from onecard.trainer.task import Samples, Task
from onecard.trainer.task.types import State, map_tensors

_DATA_FACTS = ("train_samples", "val_samples", "names_digest")
_MOST_NAMES = 50_000  # in a digest


class Checkpoints:
    """The files of one run. Only the main process uses them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.saved_at = folder, time.monotonic()
        self._retired = PREVIOUS  # what the present last.pt will be called

    def is_overdue(self, minutes: float) -> bool:
        """Return whether the last save is more than `minutes` ago."""
        return time.monotonic() - self.saved_at >= 60 * minutes

    def save(self, name: str, config: Config, state: State) -> None:
        """Write a checkpoint. A reader sees the whole file or the one before."""
        content = {"format": CHECKPOINT_FORMAT, "config": dataclasses.asdict(config)}
        with written_atomically(self.folder / name, keep_as=self._retired if name == LAST else None) as file:
            torch.save(content | map_tensors(torch.Tensor.cpu, state), file)  # so that it loads on any machine
        if name == LAST:
            self.saved_at, self._retired = time.monotonic(), PREVIOUS

    def latest(self) -> State | None:
        """Return the newest checkpoint that is whole, or None if the run has not saved yet."""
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

    def read(self, name: str) -> State:
        """Return the checkpoint of this name."""
        content = load_file(path := self.folder / name)
        if not is_checkpoint(content, path):
            raise UserError(f"{path} is not one of onecard's checkpoints. To start from it, give it as weights=.")
        return content


def read_facts(path: Path) -> State:
    """Return a checkpoint's step and what it says of its data, without reading its tensors. Empty if it is damaged."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
        return {key: content[key] for key in ("step", *_DATA_FACTS) if key in content}
    except Exception:  # a damaged file can make the reader fail in any way
        return {}


def differing_facts(records: Sequence[State]) -> list[str]:
    """Return the facts about the data on which checkpoints disagree. One that lacks a fact has no say in it."""
    return [key for key in _DATA_FACTS if len({str(each[key]) for each in records if key in each}) > 1]


def record_of_data(task: Task[Any], train: Samples, val: Samples | None) -> State:
    """Return what a checkpoint says of the data. Names are without their folders, which may move."""
    both = [each for each in (train, val) if each is not None]
    names = (each.name(index) for each in both for index in range(0, len(each), 1 + len(each) // _MOST_NAMES))
    digest = hashlib.sha256("\n".join(PurePath(name).name for name in names).encode(errors="replace")).hexdigest()
    held_out = getattr(task.hold_out, "names", None)  # a task of one's own may use that name for something else
    record = {"train_samples": len(train), "held_out": held_out, "has_table": task.has_a_table()}
    return record if val is None else record | {"val_samples": len(val), "names_digest": digest[:16]}


def require_same_run(checkpoint: State, config: Config, folder: Path) -> None:
    """Raise a UserError if the config would compute, or score, something other than the checkpoint's did."""
    then = stored_settings(type(config), flatten(checkpoint["config"]))
    changes, kinds = [], kinds_of(type(config))
    for key, value in settings_of(config).items():
        if value == then[key] or (key == "task" and value.rpartition(":")[2] == then[key].rpartition(":")[2]):
            continue
        change = f"{key} was {then[key]} and is now {value}"
        has_moved = kinds[key] is Kind.PATH and then[key] and not user_path(then[key]).exists()
        if has_moved or key == "data.root":
            notice(f"{change}.")
        elif kinds[key] in (Kind.RESULT, Kind.PATH):
            changes.append(change)
    if config.weights and not then["weights"]:  # any others may simply have moved
        changes.append(f"it started without weights, and cannot take weights={config.weights} now")
    if changes:
        raise _refusal("; ".join(changes), folder)


def require_like_data(checkpoint: State, record: State, folder: Path) -> None:
    """Raise a UserError if the data have changed much. If a few files have come or gone, print a notice."""
    then, now = checkpoint["train_samples"], record["train_samples"]
    change = f"data.root had {then:,} training samples and now has {now:,}"
    # Without the names that were held out, a draw from other files would validate on samples that were trained on.
    if not then / 2 <= now <= 2 * then or (now != then and record["held_out"] and "held_out" not in checkpoint):
        raise _refusal(change, folder)
    if now != then:
        notice(f"{change}. The run goes on, in another order than it would have.")
    if "val_samples" in (differing := differing_facts([checkpoint, record])):
        was, has = checkpoint["val_samples"], record["val_samples"]
        notice(
            f"Validation had {was:,} samples and now has {has:,}, so its scores differ a little from the earlier ones."
        )
    elif differing == ["names_digest"]:
        notice("The data have as many samples as before, but some have other names.")


def _refusal(why: str, folder: Path) -> UserError:
    return UserError(
        f"Cannot resume {folder}: {why}. Repeat the run's settings (--config {folder} has them), or start a new run "
        f"from it with weights={folder / LAST}."
    )
