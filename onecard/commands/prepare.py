"""`onecard prepare`: make and cache what a family needs beside its data set. What is done is not done again."""

from argparse import Namespace

from onecard.engine.device import open_device
from onecard.engine.progress import counted
from onecard.engine.setup import prepare
from onecard.engine.world import World
from onecard.messages import log


def run(args: Namespace) -> dict[str, int]:
    setup = prepare(args.config, args.overrides, "data")
    jobs = setup.task.preparation(open_device(setup.config.device, World()))
    for job in counted(jobs, len(jobs), "Preparing"):
        job()
    log.info("Done." if jobs else "There is nothing to prepare.")
    return {"prepared": len(jobs)}
