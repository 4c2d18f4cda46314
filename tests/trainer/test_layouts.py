"""Channels last: when it is chosen, that it changes nothing, and that no copies creep in between layers."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from onecard.bench.fakes import FakeMode, fake_copy
from onecard.capture.specs import CPU, is_channels_last
from onecard.device.precision import Precision
from onecard.step.layout import lay_out, wants_channels_last
from onecard.trainer.setup import prepare
from onecard.trainer.task.types import freeze_other_params, map_tensors
from onecard.trainer.workload import workload_of
from tests.helpers import assert_same_tensors, checkpoint, fake_like, quick_only, rewritten
from tests.standin import CONFIG, Network, StandIn

aten, BF16 = torch.ops.aten, Precision("bf16")


@pytest.mark.parametrize(
    ("layer", "precision", "tensor_cores", "wanted"),
    [
        (nn.ReLU(), "bf16", True, True),
        (nn.Conv2d(64, 64, 3, groups=64), "fp16", True, True),
        (nn.ReLU(), "fp32", True, False),
        (nn.ReLU(), "fp16", False, False),
        (nn.GroupNorm(2, 8), "bf16", True, False),
        (nn.InstanceNorm2d(8), "bf16", True, False),
        (nn.Conv2d(48, 48, 3, groups=2), "bf16", True, False),
    ],
)
def test_auto_takes_it_where_published_timings_show_a_gain(layer, precision, tensor_cores, wanted):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), layer)
    assert wants_channels_last("auto", model, Precision(precision), tensor_cores) == wanted
    assert wants_channels_last(not wanted, model, Precision(precision), tensor_cores) != wanted


class Strays(TorchDispatchMode):
    """The bytes of the maps that reach a convolution or BatchNorm, and of those that are not channels last."""

    all = stray = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        maps = {
            aten.convolution: 1,
            aten.convolution_backward: 2,
            aten.native_batch_norm: 1,
            aten.native_batch_norm_backward: 2,
        }
        for each in (each for each in args[: maps.get(op.overloadpacket, 0)] if each.ndim > 3):
            self.all += each.nbytes
            self.stray += each.nbytes * (each.stride(1) != 1 and not is_channels_last(each))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "preset",
    quick_only(
        ["psmnet_1gpu", "dim_1gpu", "dim_stage3_1gpu", "reid_1gpu", "gscnn_1gpu", "fdgan_stage3_1gpu", "dmmnet_1gpu"],
        "dim_1gpu",
        "reid_1gpu",
    ),
)
def test_maps_stay_channels_last_from_layer_to_layer(preset):
    workload, mode = workload_of(prepare(preset, [], "plan")), FakeMode()
    lay_out(workload.model, channels_last=True)
    model = fake_copy(workload.model, BF16, mode, CPU)
    rewritten(model)
    inputs = workload.inputs(2)
    with mode, Strays() as seen, BF16.rules(CPU):
        inputs, totals = (
            map_tensors(lambda each: fake_like(each, CPU), inputs),
            dict.fromkeys(workload.totals, torch.ones(())),
        )
        for update in workload.updates(model):
            with freeze_other_params(model, update):
                with BF16.autocast(CPU):
                    terms = update.loss(model, inputs, totals)
                terms["loss"].backward()
    assert seen.stray < 0.05 * seen.all  # the inputs come channels first


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_a_run_resumes_in_the_other_layout(cli, optimiser):
    """The fused kernels would pair a weight with the wrong entries of its state."""
    words = ("train", "--config", CONFIG, f"optim.name={optimiser}", "--resume")
    cli(*words, "out=straight", "train.max_steps=3")
    for steps, channels_last in enumerate((False, True, False), start=1):
        cli(*words, "out=mixed", f"train.max_steps={steps}", f"memory.channels_last={channels_last}")
    assert_same_tensors(checkpoint("mixed")["model"], checkpoint("straight")["model"])


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_a_checkpoint_of_the_unfused_optimisers_resumes(cli, optimiser):
    words = ("train", "--config", CONFIG, f"optim.name={optimiser}", "--resume")
    cli(*words, "out=straight", "train.max_steps=2")
    cli(*words, "out=old", "train.max_steps=1")
    content = checkpoint("old")
    content["optimizers"][0]["param_groups"][0] |= {"foreach": True, "fused": None}
    torch.save(content, "old/last.pt")
    cli(*words, "out=old", "train.max_steps=2")
    assert_same_tensors(checkpoint("old")["model"], checkpoint("straight")["model"], 0)
    assert checkpoint("old")["optimizers"][0]["param_groups"][0]["fused"]


class Viewing(Network):
    def forward(self, first, second):
        features = self.trunk(first)
        return super().forward(first, second) + features.view(len(first), -1).mean(1).view(-1, 1, 1, 1)


class WithAView(StandIn):
    def build_model(self):
        return Viewing(self.config.model.width, 0)


def test_a_network_that_needs_channels_first_gets_it_from_auto(cli):
    Path("view.yaml").write_text(f"base: {CONFIG.as_posix()}\ntask: {__name__}:WithAView\n")
    words = ("--config", "view.yaml", "memory.precision=bf16")
    assert not cli("plan", *words, "--json").json["channels_last"]
    cli("train", *words, "train.max_steps=1", "out=run")
    assert cli("eval", *words, "weights=run", "--json").json["mse"] == pytest.approx(
        checkpoint("run")["history"]["best"]
    )
