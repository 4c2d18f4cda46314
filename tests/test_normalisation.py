"""A backbone of timm's is shown what its weights were trained on, unless a stored run was trained otherwise."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml

import onecard
from onecard.data.images import normalise
from tests.helpers import checkpoint, task_for
from tests.test_families import RECIPES

HALVES = "test_resnet.r160_in1k", "resnet34.ra4_e3600_r224_in1k"  # whose mean and deviation are 0.5
RGB = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
IMAGENET = torch.from_numpy(normalise(RGB))[None]
OWN = torch.from_numpy(RGB / np.float32(127.5) - 1).permute(2, 0, 1)[None]


def shown(network, run):
    """What reaches the first convolution."""
    seen = []
    first = next(each for each in network.modules() if getattr(each, "in_channels", 0) == 3)
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        run(IMAGENET)
    return seen[0]


@pytest.mark.parametrize(
    ("name", "backbone", "part", "method"),
    [
        ("reid", HALVES[0], "", "embed"),
        ("fdgan", HALVES[0], "net_E", "embed"),
        ("fdgan", HALVES[0], "net_Di", "embed"),
        ("gscnn", HALVES[0], "", "forward"),
        ("gscnn", HALVES[1], "", "forward"),
        ("dmmnet", HALVES[1], "encoder", "forward"),
    ],
)
def test_a_new_run_takes_the_backbone_s_own(name, backbone, part, method):
    assert timm.models.get_pretrained_cfg(backbone).std == (0.5, 0.5, 0.5)
    task = task_for(RECIPES[name].preset, *RECIPES[name].settings, f"model.backbone={backbone}")
    network = task.build_model().eval().get_submodule(part)
    torch.testing.assert_close(shown(network, getattr(network, method)), OWN)


def test_a_stored_run_keeps_imagenet_s(cli):
    RECIPES["reid"].write("d", 4)
    words = (*RECIPES["reid"].words("d"), f"model.backbone={HALVES[0]}", "train.validate=false", "batch.size=4")
    cli("train", *words, "batch.replicas=1", "model.normalisation=imagenet", "train.max_steps=1", "out=run")
    stored = checkpoint("run")
    del stored["config"]["model"]["normalisation"]
    torch.save(stored, "run/last.pt")
    Path("run/config.yaml").write_text(yaml.safe_dump(stored["config"]))
    for config in (None, "run", "reid_1gpu"):
        model = onecard.load_model(config, "run")
        assert torch.equal(shown(model, model.embed), IMAGENET)
    for steps in (2, 3):  # the second time, the checkpoint has the key
        cli("train", *words, "batch.replicas=1", f"train.max_steps={steps}", "out=run", "--resume")
    assert checkpoint("run")["config"]["model"]["normalisation"] == "imagenet"
