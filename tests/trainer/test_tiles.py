"""Tiles in the commands: plans for one large sample, the families' own networks, and inference."""

import math

import pytest
import torch
from torch import nn

from onecard.capture.specs import CPU
from onecard.device.budgets import card_budget
from onecard.device.precision import Precision
from onecard.planner.budget import Budget
from onecard.step.optimizers import weight_bytes
from onecard.step.settings import MemoryConfig
from onecard.tasks.gscnn.views import whole_image
from onecard.trainer.inference import Inference
from tests import fingerprint
from tests.helpers import rewritten, shortened, task_for
from tests.standin import CONFIG

HALF = "memory.precision=bf16", "memory.host=12GB"


def u_net():
    return pytest.importorskip("segmentation_models_pytorch").Unet("resnet34", encoder_weights=None, classes=2)


def volume_u_net():
    nets = pytest.importorskip("monai.networks.nets")
    return nets.DynUNet(3, 1, 14, [3] * 6, [1] + [2] * 5, [2] * 5, filters=(32, 64, 128, 256, 320, 320))


def chain():
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(i or 3, 32, 3), nn.BatchNorm2d(32), nn.ReLU()) for i in (0, 32, 32)))


class CumulativeSum(nn.Module):
    def forward(self, x):
        return x.cumsum(2).cumsum(3)


def chain_with_a_join():
    return chain().append(CumulativeSum())


def network(builder, shape):
    return "--model", f"{__name__}:{builder.__name__}", "--input", shape


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "card", "ratio"),
    [
        (network(u_net, "1,3,6144,6144"), "8GB", 1.3),
        (network(u_net, "1,3,4096,4096"), "4GB", 1.5),
        (network(volume_u_net, "1,1,256,256,256"), "8GB", 1.3),
        (("--config", "psmnet_1gpu", "batch.size=1", "batch.replicas=1", "data.crop=[1536,2048]"), "4GB", 1.5),
    ],
)
def test_one_large_sample_fits_at_little_cost(cli, source, card, ratio):
    plan = cli("plan", *source, f"memory.card={card}", *HALF, "--json").json
    assert plan["fits"]
    assert plan["tiles"] > 1
    assert plan["time_ratio"] <= ratio


def test_the_plan_names_the_tiled_layers_and_has_none_unless_it_needs_them(cli):
    def plan(*settings):
        return cli("plan", *network(chain, "1,3,5000,5000"), *HALF, *settings, "--json")

    tiled = plan("memory.card=4GB")
    assert tiled.json["fits"]
    assert {"0.0", "1.1", "2.0"} <= set(tiled.json["tiled_layers"])
    assert "in tiles            0.0, 0.1" in tiled.err
    assert plan("memory.card=40GB").json["tiles"] == 1
    refused = plan("memory.card=4GB", "memory.tile=none")
    assert not refused.json["fits"]
    assert "data.crop" not in refused.json["refusal"] in refused.err


@pytest.mark.full
def test_where_nothing_fits_the_plan_names_the_ram_that_would_do_or_the_operation_that_no_ram_helps(cli):
    def plan(builder, host):
        words = "memory.card=4GB", "memory.precision=bf16", f"memory.host={host}", "memory.recompute_ops=none"
        return cli("plan", *network(builder, "1,3,6000,6000"), *words, "--json").json

    needed = plan(chain, "0.1GB")["refusal"].partition("It would fit with ")[2].split()[0]
    assert plan(chain, f"{needed}GB")["fits"]
    refusal = plan(chain_with_a_join, "12GB")["refusal"]
    assert "Even with" in refusal
    assert "cumsum" in refusal or "operation in 3" in refusal


def test_a_task_in_tiles_is_verified(cli):
    result = cli("verify", "--config", CONFIG, "data.crop=[32,32]", "memory.tile=8", "--json")
    assert result.json["plan"]["tiles"] == 16
    assert max(result.json[key] for key in ("loss_error", "gradient_error", "buffer_error")) < 1e-12


@pytest.mark.full
@pytest.mark.parametrize("preset", ["dim_1gpu", "gscnn_resnet50_1gpu"])
def test_a_family_in_tiles_is_verified(cli, preset):
    result = cli("verify", "--config", preset, "memory.tile=200", "memory.card=24GB", "--json")
    assert result.json["plan"]["tiles"] > 1


def inputs_for(task, name):
    if name == "gscnn_resnet50_1gpu":
        return task.collate([whole_image(torch.randint(256, (50, 70, 3), dtype=torch.uint8).numpy(), task.config)])
    shapes = {"input": (4, 75, 45)} if "dim" in name else dict.fromkeys(("left", "right"), (3, 272, 256))
    return {key: torch.randn(1, *shape) for key, shape in shapes.items()}


SETTINGS = {
    "dim_1gpu": [],
    "dim_stage3_1gpu": [],
    "psmnet_1gpu": ["model.max_disparity=16"],
    "gscnn_resnet50_1gpu": ["model.backbone=resnet18", "eval.scales=[1,2]", "eval.flip=true"],
}


@pytest.mark.full
@pytest.mark.parametrize("name", SETTINGS)
def test_inference_in_tiles_is_exact(name):
    torch.manual_seed(0)
    task = task_for(name, *SETTINGS[name])
    model, inputs = task.build_model(), inputs_for(task, name)
    model = model if "dim" in name else shortened(model)
    # With these weights distant pixels do matter.
    model.load_state_dict(fingerprint.weights({key: each.shape for key, each in model.state_dict().items()}, 0, 1.5))
    rewritten(model.double())
    side = 100 if "psmnet" in name else 40
    whole, tiled = (
        Inference(model, task.infer, Precision("fp64"), MemoryConfig(tile=tile), Budget(2**40))
        for tile in ("none", side)
    )
    torch.testing.assert_close(tiled(inputs), whole(inputs), rtol=1e-9, atol=1e-9)
    assert tiled.driver.backend.latest.plan.program.chunks.directions


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("preset", "shapes"),
    [("psmnet_1gpu", {"left": (3, 3008, 3008), "right": (3, 3008, 3008)}), ("dim_1gpu", {"input": (4, 4000, 6000)})],
)
def test_very_large_images_fit_8_gb_with_their_workspace(preset, shapes, precision):
    task = task_for(preset)
    model, inputs = task.build_model(), {key: torch.empty(1, *shape) for key, shape in shapes.items()}
    rewritten(model)
    budget = card_budget("8GB", CPU)._replace(host=12 * 2**30, fixed=weight_bytes(model))
    plan = Inference(model, task.infer, Precision(precision), MemoryConfig(), budget).estimate(inputs)
    assert 1 < math.prod(plan.strategy.grid) <= 32
    assert plan.peak <= budget.card
    assert plan.peak < plan.reserved.total <= budget.reserved


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gated_scnn_is_evaluated_at_scale_2_on_8_gb(cli, precision):
    words = "eval.scales=[0.5,1,2]", "memory.card=8GB", f"memory.precision={precision}", "memory.host=12GB"
    plan = cli("plan", "--config", "gscnn_1gpu", *words, "--json")
    assert plan.json["fits"]
    assert plan.json["val_peak_bytes"] <= 6.4 * 2**30
