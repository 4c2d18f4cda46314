"""What a model says is what runs: a rewrite steps aside for an edit, a subclass or a hook."""

import copy
import importlib.util
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

from onecard.models.dim.default import DefaultNetwork
from onecard.models.dim.pooling import Pool, Unpool
from onecard.models.dmmnet.decoder import Cell
from onecard.models.dmmnet.network import DMMNet
from onecard.models.fdgan.network import FDGAN
from onecard.models.gscnn.layers import Decoder
from onecard.models.psmnet import aggregation, regression, volume
from onecard.models.reid.network import SiameseNet
from onecard.trainer.task.rewriting import Rewrite, matches
from tests.helpers import rewritten, task_for

NETWORKS = ["psmnet_1gpu", "psmnet_1gpu model.variant=basic", "dim_1gpu", "dim_stage1_1gpu", "dim_stage3_1gpu"]


@pytest.mark.parametrize("words", [*NETWORKS, "gscnn_1gpu", "fdgan_stage3_1gpu", "dmmnet_1gpu"])
def test_every_rewrite_is_proved_for_the_layer_as_it_stands(words):
    with torch.device("meta"):
        found = matches((task := task_for(*words.split())).build_model(), task.rewrites)
    assert found
    for each, layer in found:
        assert each.holds_for(layer) or not each.proved_for, f"{type(layer).__name__} is now {each.digest(layer)}"


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.unpool = Pool(), Unpool()

    def forward(self, x):
        return self.unpool(*self.pool(x))


def maps(*shapes):
    return [
        torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape))) for shape in shapes
    ]


def judged(gan):
    origins, real = maps((1, 2, 3, 32, 32), (1, 2, 3, 32, 32))
    return torch.cat(gan.eval().judge_identity(origins, real + 1, real - 1))


# A network, a call of it, and a layer that a rewrite stands in for.
CASES = {
    "psmnet": (aggregation.VolumeEntry, lambda net: net(*maps(*[(2, 32, 3, 6)] * 2), 4), "0.0"),
    "dim pool": (Pooling, lambda net: net(*maps((2, 3, 6, 8))), "pool"),
    "dim unpool": (Pooling, lambda net: net(*maps((2, 3, 6, 8))), "unpool"),
    "dim unit": (DefaultNetwork, lambda net: net(*maps((2, 4, 32, 32))), "down1.conv2"),
    "gscnn": (lambda: Decoder(3, nn.BatchNorm2d), lambda net: net(*maps((2, 48, 6, 6), (2, 256, 3, 3))), "0"),
    "dmmnet cell": (
        lambda: Cell(2, 2),
        lambda net: net(*maps((1, 2, 4, 4), (1, 3, 4, 4), *[(1, 2, 4, 4)] * 3))[0],
        "Gates",
    ),
    "dmmnet encoder": (
        lambda: DMMNet("resnet18"),
        lambda net: net.encode_first(*maps((2, 3, 40, 40)))[1][0][0],
        "encoder.base.conv1",
    ),
    "fdgan": (lambda: FDGAN("test_resnet", width=2), judged, "net_Di.base_model.base.conv1"),
    "reid": (lambda: SiameseNet("test_resnet"), lambda net: net.embed(*maps((2, 3, 32, 32))), "base_model.base.conv1"),
}


def changed(output):
    """Otherwise at each call, so that a call which is left out shows."""
    changed.calls += 1
    return (changed(output[0]), *output[1:]) if isinstance(output, tuple) else output.sin() + changed.calls


def subclassed(layer):
    kind = type(layer)
    layer.__class__ = type(kind.__name__, (kind,), {"forward": lambda self, *x: changed(kind.forward(self, *x))})


def with_another_forward(layer):
    layer.forward = lambda *inputs: changed(type(layer).forward(layer, *inputs))


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, output: changed(output))


@pytest.mark.parametrize("edit", [subclassed, with_another_forward, hooked])
@pytest.mark.parametrize("name", CASES)
def test_an_edit_takes_effect_even_after_the_rewrites_are_applied(name, edit):
    build, call, layer = CASES[name]
    plain = build().double()
    rewritten(ours := copy.deepcopy(plain))
    torch.testing.assert_close(before := call(ours), call(plain))
    outputs = []
    for each in (ours, plain):
        edit(each.get_submodule(layer))
        changed.calls = 0
        outputs.append(call(each))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[0], before)


@pytest.mark.parametrize("options", [{"bias": True}, {"padding": 2, "dilation": 2}, {"padding_mode": "replicate"}])
def test_another_convolution_is_the_one_that_runs(options, caplog):
    plain, call = aggregation.VolumeEntry(), CASES["psmnet"][1]
    plain[0][0] = nn.Conv3d(64, 32, 3, **{"padding": 1, "bias": False} | options)
    rewritten(ours := copy.deepcopy(plain.double().eval()))
    assert torch.equal(call(ours), call(plain))
    assert "VolumeEntry is altered" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "is_an_edit"), [("moved], dim=1", "-moved], dim=1", True), ("# Window", "# A window", False)]
)
def test_an_edit_to_the_source_of_a_function_that_a_layer_calls(monkeypatch, old, new, is_an_edit):
    Path("edited.py").write_text(inspect.getsource(volume).replace(old, new))
    spec = importlib.util.spec_from_file_location("edited", Path("edited.py").resolve())
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    rewritten(entry := aggregation.VolumeEntry().double())
    before = CASES["psmnet"][1](entry)
    monkeypatch.setattr(aggregation, "cost_volume", edited.cost_volume)
    assert torch.equal(CASES["psmnet"][1](entry), before) != is_an_edit


def test_a_subclass_of_a_rewritten_layer_keeps_its_forward():
    class Halved(regression.DisparityRegression):
        def forward(self, *inputs):
            return super().forward(*inputs) / 2

    rewritten(layer := Halved(8, False))
    assert torch.allclose(layer(torch.zeros(1, 1, 2, 2, 2), 8, 8), torch.tensor(3.5 / 2))


def test_a_layer_whose_source_is_unknown_is_left_alone():
    kind = type("Typed", (nn.Module,), {"forward": eval("lambda self: 1")})
    assert not Rewrite(kind, "forward", print, ("",)).holds_for(kind())
