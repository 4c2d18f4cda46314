"""Reading a data set's files ahead of training: all of them for `onecard data`, and a few before a run."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

from onecard.data.archives.unpacking import unfinished
from onecard.data.files import spread
from onecard.data.inventory import report_unused
from onecard.messages import UserError, notice
from onecard.trainer.evaluation import EVALUATION_SEEDS
from onecard.trainer.progress import counted
from onecard.trainer.task.base import Samples, Task

_MOST_SECONDS = 3  # for each split


def account_for_files(task: Task[Any]) -> None:
    """Tell the user of files under `data.root` that no split uses."""
    if problems := unfinished(task.config.data.folder):
        raise UserError("\n".join(problems))
    if task.has_files_to_check():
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


def faults_in(task: Task[Any], splits: Mapping[str, Samples]) -> Iterator[str]:
    """Those of the data set as a whole. A run that began before these checks is told of them, and goes on."""
    if not task.has_files_to_check():
        return
    used = ["train", *["val"] * task.config.train.validate]
    empty = (
        f"The {name} split has no label that counts, so it cannot be {'trained on' if name == 'train' else 'scored'}: "
        f"all are ignored or unknown, as those of {splits[name].name(0)}. Give it labels, or move it away."
        for name in used
        if splits.get(name) and not any(_may_have_truth(task, splits[name], at) for at in range(len(splits[name])))
    )
    for fault in chain(task.faults(), empty):
        if task.config.data.split_by == "source":
            yield fault
        else:
            notice(fault)


def check_some(task: Task[Any]) -> None:
    """A fault that a whole data set has shows in a few of its files."""
    account_for_files(task)
    if not task.has_files_to_check():
        return
    if faults := list(faults_in(task, splits := task.splits())):
        raise UserError("\n".join(faults))
    for name, samples in splits.items():
        began = time.monotonic()
        for index in spread(range(len(samples))) if name in ("train", "val") else ():
            if isinstance(problem := _read(task, samples, index), str):
                raise UserError(f"{problem}\n`onecard data`, with the same settings, lists all such files.")
            if time.monotonic() - began > _MOST_SECONDS:
                break


def question_data(task: Task[Any]) -> None:
    """Before scoring. Faults are notices, so that stored weights give the numbers that they always gave."""
    for problem in unfinished(task.config.data.folder):
        notice(problem)
    if task.has_files_to_check():
        with suppress(UserError):  # the training split need not be there
            for fault in task.faults():
                notice(fault)


def _may_have_truth(task: Task[Any], samples: Samples, index: int) -> bool:
    try:
        return task.has_truth(samples.sample(index, EVALUATION_SEEDS))
    except UserError:  # which is reported as that
        return True


def _read(task: Task[Any], samples: Samples, index: int) -> str | dict[str, int]:
    try:
        return task.class_pixels(samples.sample(index, EVALUATION_SEEDS))
    except UserError as error:
        return str(error)
