"""Does the exact step matter? A small Gated-SCNN on CamVid, trained in four ways. docs/study.md has the results.

    python -m tools.study /path/to/CamVid [--out runs/study]

Finished runs are kept in results.jsonl, so the command may be stopped and repeated. Any copy of CamVid in a layout that
onecard reads serves. The protocol:

- Gated-SCNN with a ResNet-18 backbone from ImageNet, and its four published loss terms.
- Frames are resized to 90x120, scaled by 0.75 to 1.5, and cropped to 48x64.
- 5 epochs of SGD, with a batch of 8 and one BatchNorm, at a rate of 0.01 that falls linearly; in fp32.
- Seeds 1, 2 and 3. The arms of a seed share their starting weights and order.
- The score is the last epoch's mIoU on the test split, at the labels' size. Curves use every fourth validation frame.
- Accumulation takes two samples at a time, since one BatchNorm layer sees a single pooled value of each.
- The smaller batch is 2, with a quarter of the rate and four times the steps.
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onecard.bench.counting import count_trick
from onecard.bench.tables import markdown
from onecard.bench.trick import KeyedPlain, SubBatch, Trick
from onecard.device.precision import Precision
from onecard.trainer.batches import TrainingBatches
from onecard.trainer.device import device_name, open_device
from onecard.trainer.evaluation import validator_for
from onecard.trainer.planning import plan_run
from onecard.trainer.savings import Savings
from onecard.trainer.schedule import History, LRSchedule
from onecard.trainer.setup import prepare
from onecard.trainer.step import Step
from onecard.trainer.task.base import Task
from onecard.trainer.task.types import Loss, Replica, Totals
from onecard.trainer.world import World

SEEDS = (1, 2, 3)
PROTOCOL = [
    *("model.backbone=resnet18", "data.name=camvid", "data.resize=[90,120]", "data.crop=[48,64]", "data.workers=0"),
    *("data.scale_range=[0.75,1.5]", "train.epochs=5", "eval.boundary_tolerances=[]", "memory.card=8GB"),
    "data.edges_at_padding=true",
]
WHOLE, ONECARD, ACCUMULATED, SMALLER = "Whole batch", "onecard, 1 at a time", "Accumulation, 2 at a time", "Batch of 2"
ARMS = {
    WHOLE: [],
    ONECARD: ["memory.chunk=1", "memory.offload=all", "memory.host=4GB"],
    ACCUMULATED: [],  # not one at a time, since ASPP normalises one pooled value of each image
    SMALLER: ["batch.size=2", "batch.replicas=2", "optim.lr=0.0025"],
}
FP32 = Precision("fp32")


class InGroups(KeyedPlain):
    """The plain step on so many replicas at a time. Each pass has its own statistics, and moves the running ones."""

    def __init__(self, at_a_time: int) -> None:
        self.at_a_time = at_a_time

    def step(self, batch: SubBatch) -> None:
        replicas = [replace(each, index=0) for each in batch.replicas]
        for start in range(0, len(replicas), self.at_a_time):
            super().step(replace(batch, replicas=replicas[start : start + self.at_a_time]))


def runner_of(trick: Trick, task: Task[Any], model: nn.Module) -> Any:
    def run(loss: Loss, replicas: Sequence[Replica], totals: Totals, scale: Tensor, update: int) -> dict[str, Tensor]:
        """In fp32 the scale is 1."""
        trick.step(batch := SubBatch(model, loss, list(replicas), totals, task, FP32, task.joined_loss, []))
        return {"loss": torch.stack(batch.losses).sum()}

    return run


def train(root: Path, arm: str, seed: int) -> dict[str, Any]:
    setup = prepare("gscnn_resnet50_1gpu", [*PROTOCOL, *ARMS[arm], f"data.root={root}", f"seed={seed}"], "train")
    task, config, model, world = setup.task, setup.config, setup.build_model(), World()
    device = open_device(config.device, world)
    plan = plan_run(setup, FP32, device, world)
    step = Step(task, model.to(device), FP32, plan.savings if arm == ONECARD else Savings(rewrites=False), world)
    peak = plan.train_peak
    if arm != ONECARD:
        trick = InGroups(config.batch.size if arm == WHOLE else 2)
        step.runner, peak = runner_of(trick, task, model), count_trick(setup, trick, FP32, plan.card).peak

    batches, validator = TrainingBatches(task, world, pin=False), validator_for(step, plan.budget)
    schedule, val = LRSchedule(config.optim, config.train.epochs, batches.per_epoch, History()), task.eval_set("val")
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    losses, val_mious, seconds = [], [], 0.0
    for epoch in range(config.train.epochs):
        steps, began = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch), clock()
        both = zip(steps, batches.between(steps.start, steps.stop), strict=True)
        losses.append(statistics.mean(step(batch, schedule.factor(number))["loss"] for number, batch in both))
        seconds += clock() - began
        val_mious.append(validator.score(val, range(0, len(val), 4))[0]["miou"])
    return {
        "arm": arm,
        "seed": seed,
        "test_miou": validator.score(task.eval_set("test"))[0]["miou"],
        "val_miou": val_mious,
        "loss": losses,
        "counted_peak_bytes": peak,
        "train_seconds": seconds,
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def table(runs: dict[str, list[dict[str, Any]]]) -> str:
    scores = [[run["test_miou"] for run in each] for each in runs.values()]
    return markdown(
        {
            "Arm": list(runs),
            "Test mIoU": [f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}" for each in scores],
            "By seed": [", ".join(f"{score:.1f}" for score in each) for each in scores],
            "Peak MiB": [f"{each[0]['counted_peak_bytes'] / 2**20:.0f}" for each in runs.values()],
            "Minutes": [
                f"{statistics.median(run['train_seconds'] for run in each) / 60:.1f}" for each in runs.values()
            ],
        }
    )


def plot(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    titles = {"loss": "training loss", "val_miou": "validation mIoU"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for (arm, each), style in zip(runs.items(), ("o-", "x--", "s-", "^-"), strict=True):
            curves = torch.tensor([run[key] for run in each])
            epochs = range(1, curves.shape[1] + 1)
            axes.plot(epochs, curves.mean(0), style, label=arm)
            axes.fill_between(epochs, curves.amin(0), curves.amax(0), alpha=0.15)
        axes.set(xlabel="epoch", ylabel=title, xticks=epochs)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(title="mean and range over the seeds", loc="upper right")  # where no falling loss is
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    (file := args.out / "results.jsonl").touch()
    results = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    for seed, arm in ((seed, arm) for seed in SEEDS for arm in ARMS):
        if not any((each["seed"], each["arm"]) == (seed, arm) for each in results):
            results.append(train(args.root, arm, seed))
            file.write_text("".join(json.dumps(each) + "\n" for each in results), encoding="utf-8")
            print(f"{arm}, seed {seed}: test mIoU {results[-1]['test_miou']:.1f}", flush=True)
    runs = {arm: [each for each in results if each["arm"] == arm] for arm in ARMS}
    print(table(runs))
    plot(runs, args.out / "study.png")


if __name__ == "__main__":
    main()
