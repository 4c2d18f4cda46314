"""A run's metrics and pictures: metrics.jsonl, TensorBoard events and PNG files."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from onecard.data.files import written_atomically
from onecard.data.images import Array, write_image
from onecard.messages import notice, some
from onecard.trainer.run_folder import set_aside

LOG_NAME = "metrics.jsonl"
Log = dict[str, dict[int, dict[str, float]]]  # metrics by split and by step


class Logbook:
    """Writes a run's metrics and pictures to its folder.

    Args:
        start: The step that the run starts after. What an earlier attempt logged beyond it is dropped.
        owes_validation: Whether the validation of step `start` is still to be done, so that it is dropped too.
    """

    def __init__(self, folder: Path, start: int, owes_validation: bool) -> None:
        self.folder = folder
        self.path = folder / LOG_NAME
        if not start:
            set_aside(self.path)
        lines = self.path.read_bytes().splitlines(keepends=True) if start and self.path.exists() else []
        last = (start, "train" if owes_validation else "val")
        with written_atomically(self.path) as file:
            file.writelines(line for line in lines if _place_of(line) <= last)
        # TensorBoard can only drop whole steps, so one whose validation is repeated has its training metrics put back.
        repeated = read_log(folder)["train"].get(start, {}) if owes_validation else {}
        self.board = SummaryWriter(str(folder), purge_step=start if repeated or not start else start + 1)
        for name, value in repeated.items():
            self.board.add_scalar(f"train/{name}", value, start)

    def write(self, step: int, split: str, epoch: int, metrics: Mapping[str, float]) -> None:
        """Add the metrics of a step or a validation to metrics.jsonl and to TensorBoard."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "split": split, "epoch": epoch, **finite}) + "\n")
        for name, value in metrics.items():
            self.board.add_scalar(f"{split}/{name}", value, step)

    def show(self, step: int, pictures: Mapping[str, Array]) -> None:
        """Add a validation's pictures to TensorBoard, and write them as PNG files over the last ones."""
        for name, picture in pictures.items():
            self.board.add_image(f"val/{name}", picture, step, dataformats="HWC")
            write_image(self.folder / f"val_{name}.png", picture)
        self.board.flush()

    def flush(self) -> None:
        """Make sure that everything logged so far is on the disk."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
        self.board.flush()

    def close(self) -> None:
        """Close TensorBoard's file."""
        self.board.close()


def read_log(folder: Path) -> Log:
    """Return a run's `train` and `val` metrics in the order of their steps, with NaN for what was not finite.

    Any other line, such as one that a kill cut short, is passed over with a notice.
    """
    log: Log = {"train": {}, "val": {}}
    path, unread = folder / LOG_NAME, []
    for number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else (), 1):
        try:
            entry = json.loads(line)
            lines, step = log[entry.pop("split")], int(entry.pop("step"))
            entry.pop("epoch", None)
            lines[step] = {name: math.nan if value is None else float(value) for name, value in entry.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            if line.strip():
                unread.append(str(number))
    if unread:
        notice(f"Line(s) {some(unread)} of {path} are not a step's or a validation's metrics, and are passed over.")
    return {split: dict(sorted(lines.items())) for split, lines in log.items()}


def _place_of(line: bytes) -> tuple[float, str]:
    """Return a line's (step, split), which sorts in the order that the lines were written.

    A line that a kill cut short sorts last, and one that the user added sorts first.
    """
    try:
        entry = json.loads(line if line.endswith(b"\n") else b"")
        return float(entry["step"]), str(entry["split"])
    except (ValueError, KeyError, TypeError):
        return -1 if line.endswith(b"\n") else math.inf, ""
