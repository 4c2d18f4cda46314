"""Reading a data set's files ahead of training: all of them for `onecard data`, and a few before a run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

from onecard.data.archives.unpacking import unfinished
from onecard.data.files import spread
from onecard.data.migration import release_of
from onecard.messages import UserError, notice
from onecard.trainer.evaluation import EVALUATION_SEEDS
from onecard.trainer.progress import counted
from onecard.trainer.task import Samples, Task


def require_unpacked(task: Task[Any]) -> None:
    """Raise a UserError if `onecard prepare` was stopped in `data.root`."""
    if problems := unfinished(task.config.data.folder):
        raise UserError("\n".join(problems))


def problems_in(task: Task[Any], name: str, samples: Samples, pixels: Counter[str]) -> Iterator[str]:
    """Read every sample, and yield each fault. The samples' pixels are added to their classes in `pixels`."""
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
    """Yield the faults of the data set as a whole. A run that began before these checks only gets notices."""
    if not task.has_a_table():
        return
    used = ["train", *["val"] * task.config.train.validate]
    empty = (
        f"The {name} split has no label that counts, so it cannot be {'trained on' if name == 'train' else 'scored'}: "
        f"all are ignored or unknown, as those of {splits[name].name(0)}. Give it labels, or move it away."
        for name in used
        if splits.get(name) and not any(_may_have_truth(task, splits[name], at) for at in range(len(splits[name])))
    )
    for fault in chain(task.file_problems(), task.faults(), empty):
        if release_of(task.config.data).is_strict:
            yield fault
        else:
            notice(fault)


def check_some(task: Task[Any]) -> None:
    """Raise a UserError for a fault in the data. Only a few files are read, which shows any fault that all have."""
    require_unpacked(task)
    splits = task.splits() if task.has_a_table() else {}
    if faults := list(faults_in(task, splits)):
        raise UserError("\n".join(faults))
    for samples in (splits[name] for name in ("train", "val") if name in splits):
        for index in spread(range(len(samples)), 12):
            if isinstance(problem := _read(task, samples, index), str):
                raise UserError(f"{problem}\n`onecard data`, with the same settings, lists all such files.")


def question_data(task: Task[Any]) -> None:
    """Print the data's faults before scoring. They are only notices, so that stored weights can still be scored."""
    with suppress(UserError):  # the training split need not be there
        for fault in chain(unfinished(task.config.data.folder), faults_in(task, {})):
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
