"""`onecard eval`: the official metrics of a set of weights."""

from argparse import Namespace
from functools import partial

from onecard.engine.data_checks import question_data
from onecard.engine.device import open_device
from onecard.engine.evaluation import evaluator_for
from onecard.engine.setup import prepare
from onecard.engine.world import World
from onecard.messages import log, notice


def run(args: Namespace) -> dict[str, float]:
    setup = prepare(args.config, args.overrides, "eval")
    config, world = setup.config, World.from_environment()
    device = open_device(config.device, world, config.memory.cudnn_benchmark)
    with world.connected(device):
        evaluator = evaluator_for(setup, device, world)
        if setup.uses_built_in_sample:
            notice(f"These scores are for the built-in sample, not for a benchmark. {setup.missing_data}".strip())
        samples = setup.task.eval_set(config.data.split)
        world.from_main(partial(question_data, setup.task))
        metrics, _ = evaluator.score(samples)
    log.info(
        f"{config.data.name}, data.split={config.data.split}, {len(samples):,} sample(s), {evaluator.precision.name}:"
    )
    for name, value in metrics.items():
        log.info(f"  {name:<24}{value:.4f}")
    return metrics
