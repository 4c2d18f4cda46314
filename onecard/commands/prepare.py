"""`onecard prepare`: unpack a data set's archives, say what is missing, and cache what a family needs beside it.

What is done is not done again.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onecard.config.layers import load_layers
from onecard.config.schema import Config
from onecard.data.archives.downloads import Download, place_archives
from onecard.data.archives.unpacking import unfinished, unpack
from onecard.data.catalogue import DataSet
from onecard.data.tree import Tree
from onecard.messages import UserError, log, notice, user_path
from onecard.trainer.device import open_device
from onecard.trainer.progress import counted
from onecard.trainer.setup import Setup, prepare, schema_of
from onecard.trainer.task.finding import find_task


def run(args: Namespace) -> dict[str, Any]:
    """Unpack the archives, and do what the task needs before training."""
    # The folder need not exist yet, which setting the task up would refuse.
    config = load_layers(args.config, args.overrides, schema_of).config()
    config.check()
    task_type = find_task(config.task)
    downloads = task_type.data_set_of(config).downloads
    if not args.files and not downloads:
        return {"prepared": _run_jobs(prepare(args.config, args.overrides, "data"))}

    root = config.data.folder
    unpacked = (
        _unpack([user_path(name) for name in args.files], config, task_type.data_sets, downloads) if args.files else {}
    )
    setup, problems = _try_the_data(args, root)
    tree = Tree.of(root)
    needed = [each for each in downloads if each.mark]
    missing = [each for each in needed if not tree.first(each.mark)]
    if missing == needed and not problems:
        missing = []  # the data are there, in the layout of some other toolkit
    _report(missing, problems, root)
    return {
        "prepared": _run_jobs(setup) if setup and not problems else 0,
        "root": str(root),
        "unpacked": unpacked,
        "missing": [{"name": each.name, "site": each.site} for each in missing],
        "problems": problems,
    }


def _unpack(
    files: Sequence[Path], config: Config, known: Mapping[str, DataSet], downloads: Sequence[Download]
) -> dict[str, int]:
    if config.data.is_sample and (known or config.data.root is None):
        remedy = "Name the data set with data.name=" if known else "Give data.root=FOLDER"
        raise UserError(f"This config reads no folder, so there is nowhere to unpack to. {remedy}.")
    others = {f"data.name={name}": each.downloads for name, each in known.items() if name != config.data.name}
    return unpack(place_archives(files, downloads, others), config.data.folder, counted)


def _try_the_data(args: Namespace, root: Path) -> tuple[Setup | None, list[str]]:
    """Find the splits as training will. Return the set-up, or else what keeps training from starting."""
    if not root.exists():
        return None, [f"There are no data in {root} yet."]
    if problems := unfinished(root):
        return None, problems
    try:
        setup = prepare(args.config, args.overrides, "data")
        counts = ", ".join(f"{name} {len(samples):,}" for name, samples in setup.task.splits().items())
    except UserError as error:
        return None, [str(error)]
    log.info(f"Samples in {root}: {counts}.")
    return setup, setup.task.tree.problems if setup.task.has_a_table() else []


def _report(missing: Sequence[Download], problems: Sequence[str], root: Path) -> None:
    for problem in problems:
        log.error(problem)
    if missing:
        lines = "".join(f"\n  {each.name}, from {each.site}" for each in missing)
        meanwhile = "" if problems else " Training can start without them, but not on the whole data set."
        notice(f"Still missing in {root}:{lines}\nRun this command again with those files, or their folder.{meanwhile}")


def _run_jobs(setup: Setup) -> int:
    device = open_device(setup.config.device, cudnn_benchmark=setup.config.memory.cudnn_benchmark)
    jobs = setup.task.preparation(device)
    for job in counted(jobs, len(jobs), "Preparing"):
        job()
    log.info("Done." if jobs else "There is nothing more to prepare.")
    return len(jobs)
