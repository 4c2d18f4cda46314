"""What the tests of every family share."""

import json
import os
import re
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch

from onecard.data.seeds import Seeds
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.planner.counter import Counter
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.step.blocks import blocks_in
from onecard.step.guest import Guest
from onecard.step.settings import MemoryConfig
from onecard.step.wrapping import attach
from onecard.trainer.batches import cutter_for, make_batch
from onecard.trainer.gauges import NAMES as GAUGES
from onecard.trainer.savings import Savings
from onecard.trainer.setup import prepare
from onecard.trainer.step import Step
from onecard.trainer.task.finding import families, find_task
from onecard.trainer.task.rewriting import set_rewrites
from onecard.trainer.world import World
from tests import card, fingerprint
from tests.card.launch import environment

ROOT = Path(__file__).resolve().parent.parent
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


class CardCounter(Counter):
    """Counts real tensors, without the offload buffer, which is on the host."""

    def adopt(self, tensor):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype != torch.uint8 and not tensor.is_meta:
            super().adopt(tensor)


def reference(family):
    """What the authors' code computes from `fingerprint`'s weights and inputs."""
    return json.loads((ROOT / "tests" / "reference" / f"{family}.json").read_text(encoding="utf-8"))


def assert_summary(tensor, expected, tolerance=1e-9, name=""):
    """Each figure of a reference summary, to within `tolerance` times the tensor's rms."""
    assert fingerprint.summary(tensor) == pytest.approx(expected, abs=tolerance * expected["rms"], rel=0), name


def recomputed(model):
    return Savings(recompute=tuple(blocks_in(model)))


def streamed(chunk):
    """The scheduled step, with cheap operations recomputed and all that waits offloaded."""
    return Savings(schedules=(Strategy(chunk, RecomputeRule(2.2), room=0),))


def shortened(model):
    """With one block in each residual stage, for a quick test whose full twin has them all."""
    for name, stage in list(model.named_modules()):
        if re.search(r"\blayer\d$", name):
            del stage[1:]
    return model


def task_for(config, *overrides):
    return prepare(str(config), overrides, "plan").task


def batch_of(task, inputs):
    """A whole batch's inputs, cut into the task's replicas."""
    sizes = cutter_for(task).replica_sizes(len(next(iter(inputs.values()))))
    cuts = pairwise([0, *accumulate(sizes)])
    own = {index: {key: value[a:b] for key, value in inputs.items()} for index, (a, b) in enumerate(cuts)}
    return make_batch(task, own, sizes, Seeds(0), World())


def engine_step(task, model, inputs, savings=None, precision="fp64"):
    """Take one step of the real engine. Return its metrics, and the gradients as the optimisers saw them."""
    step = Step(task, model, Precision(precision), savings or Savings(), World())
    gradients = {}
    for update in step.updates:
        update.optimizer.register_step_pre_hook(lambda *_: gradients.update(gradients_of(model)))
    return step(batch_of(task, inputs)), gradients


def fake_like(tensor, device):
    """Call this under a FakeTensorMode."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def gradients_of(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def relative_error(actual, expected):
    """The L2 error over all tensors of two dicts, relative to the second's norm."""
    assert actual.keys() == expected.keys()
    one, other = (
        torch.cat([each[key].detach().double().cpu().flatten() for key in expected]) for each in (actual, expected)
    )
    return ((one - other).norm() / other.norm()).item()


def assert_same_tensors(actual, expected, tolerance=1e-9):
    assert actual.keys() == expected.keys()
    for key in expected:
        torch.testing.assert_close(
            actual[key], expected[key], rtol=tolerance, atol=tolerance, msg=lambda text, key=key: f"{key}: {text}"
        )


def checkpoint(folder, name="last.pt"):
    return torch.load(Path(folder, name), weights_only=True)


def logged(folder, split, with_gauges=False):
    """Times and memory differ between two runs that compute the same, so they are left out."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    own = [line for line in lines if line.pop("split") == split]
    return own if with_gauges else [{key: line[key] for key in line if key not in GAUGES} for line in own]


def assert_same_run(one, other):
    """Bit for bit, in all that a checkpoint holds beside its config, and in the training log."""
    ours, theirs = checkpoint(one), checkpoint(other)
    assert_same_tensors(ours["model"], theirs["model"], 0)
    for mine, other_one in zip(ours["optimizers"], theirs["optimizers"], strict=True):
        torch.testing.assert_close(mine["state"], other_one["state"], rtol=0, atol=0)
        assert mine["param_groups"] == other_one["param_groups"]
    assert (ours["step"], ours["scalers"]) == (theirs["step"], theirs["scalers"])
    assert logged(one, "train") == logged(other, "train")
    if [line["step"] for line in logged(one, "val")] == [line["step"] for line in logged(other, "val")]:
        assert ours["history"] == theirs["history"]  # a stop at train.max_steps adds a validation


def start(*words, **environment):
    """Python in a process group of its own, able to import the checkout."""
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        env=os.environ | {"PYTHONPATH": os.getenv("PYTHONPATH") if card.MODE else str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=1800)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def on_a_stand_in(*words, **settings):
    """Run Python on another kind of stand-in card than this process has, and return its output."""
    return finish(start(*words, **environment(**settings)))


def torchrun(processes, *words):
    return finish(start(*TORCHRUN, f"--nproc-per-node={processes}", "-m", "onecard", *words, "device=cpu"))


def outcome(read, path):
    """How a parser meets a file. Any error but a UserError is raised."""
    try:
        read(path)
    except UserError as error:
        return "named" if path.name in str(error) else f"not named: {error}"
    return "read"


def quick_only(cases, *quick):
    """Parameters of which `make test` runs `quick`, and `make test-full` all."""
    assert set(quick) <= set(cases)
    return [each if each in quick else pytest.param(each, marks=pytest.mark.full) for each in cases]


def rewritten(model):
    """Give a model, or a layer, the rewrites of whichever family it is from."""
    set_rewrites(model, [each for family in families() for each in find_task(family).rewrites])
    return model


def guest_of(model):
    return model.extra_repr.args[1]


def forced(model, strategy):
    """Wrap a model so that every call follows this strategy."""
    return attach(model, Guest(MemoryConfig(), forced=strategy))
