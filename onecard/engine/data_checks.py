"""Reading a data set's files ahead of training: all of them for `onecard data`, and a few before a run."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from onecard.data.inventory import report_unused
from onecard.engine.evaluation import EVALUATION_SEEDS
from onecard.engine.progress import counted
from onecard.messages import UserError
from onecard.tasks.base import Samples, Task
from onecard.tasks.family import Family

_BEFORE_TRAINING, _MOST_SECONDS = 24, 3  # of each split


def account_for_files(task: Task[Any]) -> None:
    if isinstance(task, Family) and not task.config.data.is_sample:
        report_unused(task.config.data.folder, task.used_files(), task.config.data.name)


def problems_in(task: Task[Any], name: str, samples: Samples, pixels: Counter[str]) -> Iterator[str]:
    """Each sample's pixels are added to their classes in `pixels`."""
    pool = ThreadPoolExecutor(max(1, task.config.data.workers))
    try:
        results = pool.map(lambda index: _read(task, samples, index), range(len(samples)))
        for result in counted(results, len(samples), f"Reading {name}"):
            if isinstance(result, str):
                yield result
            else:
                pixels.update(result)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest


def check_some(task: Task[Any]) -> None:
    """A fault that a whole data set has shows in a few of its files."""
    account_for_files(task)
    if not isinstance(task, Family) or task.config.data.is_sample:
        return
    for name, samples in task.splits().items():
        began = time.monotonic()
        for index in _spread(len(samples)) if name in ("train", "val") else ():
            if isinstance(problem := _read(task, samples, index), str):
                raise UserError(f"{problem}\n`onecard data`, with the same settings, lists all such files.")
            if time.monotonic() - began > _MOST_SECONDS:
                break


def _spread(count: int) -> Sequence[int]:
    return range(0, count, -(-count // _BEFORE_TRAINING) or 1)


def _read(task: Task[Any], samples: Samples, index: int) -> str | dict[str, int]:
    try:
        sample = samples.sample(index, EVALUATION_SEEDS)
        return task.class_pixels(sample) if isinstance(task, Family) else {}
    except UserError as error:
        return str(error)
