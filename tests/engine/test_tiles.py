from dataclasses import replace

import pytest
import torch

from onecard.capture.precision import Precision
from onecard.engine.dry_run import weight_bytes
from onecard.engine.evaluation import evaluator_for
from onecard.engine.inference import InferenceRunner
from onecard.engine.rewriting import set_rewrites
from onecard.engine.setup import prepare
from onecard.engine.tiles import TILINGS, set_tiles
from onecard.engine.world import World
from onecard.models.dim.default import DefaultNetwork
from onecard.models.dim.mmagic import ThreeStageNetwork
from onecard.models.psmnet import network as psmnet
from onecard.planner.budgets import card_budget
from tests import fingerprint
from tests.helpers import task_for


def lively(model, gain):
    """With weights under which distant pixels do matter."""
    model.load_state_dict(fingerprint.weights({key: each.shape for key, each in model.state_dict().items()}, 0, gain))
    return model.double().eval()


@torch.no_grad()
@pytest.mark.parametrize("network", [psmnet.StackedHourglass, psmnet.Basic])
def test_stereo_tiles_are_exact_given_their_margin(network, monkeypatch):
    model, features = lively(network(16), 1.5), torch.randn(2, 1, 32, 148, 4, dtype=torch.float64)
    whole = model.match(*features)[-1]
    errors = []
    for tilings in (TILINGS, [replace(each, reach=8) for each in TILINGS]):
        monkeypatch.setattr("onecard.engine.tiles.TILINGS", tilings)
        set_tiles(model, 2)
        errors.append((model.match(*features)[-1] - whole).abs().max())
    assert errors[0] < 1e-11 * whole.abs().max() < errors[1]


@torch.no_grad()
@pytest.mark.parametrize(("network", "gain"), [(DefaultNetwork, 1.9), (lambda: ThreeStageNetwork(refiner=True), 1.55)])
def test_matting_tiles_are_exact(network, gain):
    model, x = lively(network(), gain), torch.randn(1, 4, 525, 33, dtype=torch.float64)
    whole = model(x)
    set_tiles(model, 2)
    torch.testing.assert_close(model(x), whole, rtol=0, atol=1e-12)


@pytest.mark.full
@pytest.mark.parametrize(("card", "precision"), [("8GB", "fp32"), ("8GB", "bf16"), ("12GB", "bf16")])
@pytest.mark.parametrize(
    ("preset", "shapes"),
    [("psmnet_1gpu", {"left": (3, 3008, 3008), "right": (3, 3008, 3008)}), ("dim_1gpu", {"input": (4, 4000, 6000)})],
)
def test_very_large_images_fit_with_their_workspace(preset, shapes, card, precision):
    task = task_for(preset)
    model, inputs = task.build_model(), {key: torch.empty(1, *shape) for key, shape in shapes.items()}
    set_rewrites(model, True)
    budget = card_budget(card, torch.device("cpu"))
    plan = InferenceRunner(model, task.infer, Precision(precision), budget, weight_bytes(model)).plan(inputs)
    assert plan.tiles > 1 or card == "12GB"
    assert plan.peak <= budget.card
    assert plan.peak < plan.reserved <= budget.reserved


@pytest.mark.full
@pytest.mark.parametrize(("purpose", "cut"), [("predict", True), ("eval", False)])
def test_tiles_that_change_the_result_serve_predict_alone_and_with_a_notice(caplog, purpose, cut):
    words = ["model.pretrained=false", "data.name=sample"]
    torch.save(task_for("gscnn_resnet50_1gpu", *words).build_model().state_dict(), "weights.pt")
    setup = prepare("gscnn_resnet50_1gpu", [*words, "weights=weights.pt", "memory.card=0.5GB"], purpose)
    evaluator = evaluator_for(setup, torch.device("cpu"), World())
    image = torch.randn(1, 3, 600, 16)
    inputs = {"image0": image, "canny0": torch.zeros_like(image[:, :1]), "photo": [image[0].permute(1, 2, 0).numpy()]}
    labels, _ = evaluator.infer(inputs)
    assert labels.shape == (1, 600, 16)
    assert ("logits" in vars(evaluator.model)) == ("changes the result" in caplog.text) == cut
