"""Progress: a bar on a terminal, and plain lines in a log."""

import logging
import math
import sys
import time
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from tqdm import tqdm

from onecard.messages import gib, log
from onecard.trainer.device import peak_memory

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 20


def _on_terminal() -> bool:
    return sys.stderr.isatty() and log.isEnabledFor(logging.INFO)


def counted(items: Iterable[T], total: int, title: str) -> Iterable[T]:
    """Return `items` with a progress bar, which appears after two seconds and only on a terminal."""
    return tqdm(items, title, total, leave=False, delay=2, disable=not _on_terminal())


def metrics_in_words(metrics: Mapping[str, float]) -> str:
    """Return metrics as one line, such as `loss 0.25  epe 1.5`."""
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class Progress:
    """Shows the loss, the speed, the time left and the measured peak memory."""

    def __init__(self, start: int, total: int, device: torch.device) -> None:
        self.start, self.total, self.device = start, total, device
        self.began = time.monotonic()
        self.last_line = -math.inf
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=total, initial=start, bar_format=layout, dynamic_ncols=True, disable=not _on_terminal())

    def show(self, step: int, epoch: int, loss: float) -> None:
        """Show that a step is done: on the bar or, without a terminal, in a line at most every 20 seconds."""
        now = time.monotonic()
        pace = (now - self.began) / (step - self.start)  # validation included, so that the time left is honest
        memory = f"peak {'card' if self.device.type == 'cuda' else 'RAM'} {gib(peak_memory(self.device))}"
        left = tqdm.format_interval(pace * (self.total - step))
        text = f"{step}/{self.total}  epoch {epoch}  loss {loss:.4g}  {pace:.2f} s/step  {left} left  {memory}"
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update()
        elif now - self.last_line >= _SECONDS_BETWEEN_LINES or step == self.total:
            log.info(f"step {text}")
            self.last_line = now

    def close(self) -> None:
        """Close the bar."""
        self.bar.close()
