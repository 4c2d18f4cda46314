import copy
from pathlib import Path

import pytest
import torch

from onecard.data.seeds import Seeds
from onecard.data.video.store import Store
from onecard.data.video.video import Video
from onecard.planner.eager import Offloading
from onecard.tasks.dmmnet.task import DMMNetTask
from onecard.trainer.savings import Savings
from onecard.trainer.task.rewriting import set_rewrites
from onecard.trainer.task.types import map_tensors
from tests.dmmnet.files import TINY, detections, write_folder
from tests.helpers import (
    assert_same_tensors,
    checkpoint,
    engine_step,
    gradients_of,
    quick_only,
    recomputed,
    relative_error,
    task_for,
    torchrun,
)

MINE = ("dmmnet_1gpu", *TINY, "data.name=folder", "data.root=mine", "data.val_fraction=0")


@pytest.mark.parametrize("step", quick_only(["offloading", "scheduled"], "offloading"))
def test_the_rewrites_and_savings_equal_two_plain_gpus(step):
    write_folder("mine", 3)
    torch.manual_seed(0)
    task = task_for(*MINE, "batch.replicas=2")
    model, clips = task.build_model().double(), [task.train_set().sample(index, Seeds(0)) for index in range(3)]
    clips[1]["boxes"][2], clips[1]["proposals"][2] = torch.zeros(0, 4), torch.zeros(0, 40, 56)

    gpus, loss = [copy.deepcopy(model) for _ in range(2)], 0
    for gpu, own in zip(gpus, (clips[:2], clips[2:]), strict=True):
        set_rewrites(gpu, ())
        inputs = map_tensors(lambda x: x.double() if x.is_floating_point() else x, task.collate(own))
        loss = loss + task.loss(gpu, inputs, {"replicas": 1, "epoch": torch.tensor(0)})["loss"] / 2
    loss.backward()
    first, second = map(gradients_of, gpus)

    savings = Savings(offloading=(Offloading(),)) if step == "offloading" else recomputed(model)
    metrics, ours = engine_step(task, model, task.collate(clips), savings)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-10)
    assert relative_error(ours, {key: first[key] + second[key] for key in first}) < 1e-9
    assert_same_tensors(dict(model.named_buffers()), dict(gpus[0].named_buffers()))


@pytest.mark.full
def test_three_processes_with_unequal_proposals_give_the_result_of_one(cli):
    write_folder("mine", 5)
    for name, count in (("video0", 0), ("video1", 7)):
        Store(Path("mine/proposals")).write(Video(name, {}, {}), {f"{t:05d}": detections(count) for t in range(3)})
    Path("sparse.yaml").write_text("base: dmmnet_1gpu\ntask: tests.dmmnet.test_savings:Sparse\n")
    words = ("train", "--config", "sparse.yaml", *MINE[1:], "batch.size=5", "batch.replicas=3", "train.max_steps=2")
    clips = task_for(*words[2:]).train_set()
    counts = {len(each) for index in range(5) for each in clips.sample(index, Seeds(0))["boxes"]}
    assert len(counts) > 3
    assert 0 in counts

    cli(*words, "memory.precision=fp64", "out=1")
    torchrun(3, *words, "memory.precision=fp64", "out=3")
    assert_same_tensors(checkpoint("3")["model"], checkpoint("1")["model"])
    assert checkpoint("3")["history"] == pytest.approx(checkpoint("1")["history"])


class Counted(Store):
    def counts(self, video):
        return dict.fromkeys(video.frames, 1)


class Sparse(DMMNetTask):
    """Also trains on frames without proposals, which the published sampling leaves out."""

    @property
    def source(self):
        return Counted(self.tree.root / "proposals")
