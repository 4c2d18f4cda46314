"""The recipes of docs/trainers.md, each against its unwrapped self. `make test-trainers` installs what they need."""

from pathlib import Path

import pytest
import torch

import onecard
from tests.helpers import relative_error
from tests.recipes import trainers

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
# What each needs, a card on which its plain step does not fit, and the error that its precision explains.
RECIPES = {
    trainers.ultralytics: ("ultralytics", "0.635GB", 1e-3),  # it trains in float32, and saves in float16
    trainers.timm: ("timm", "0.68GB", 1e-7),
    trainers.monai: ("ignite", "0.6GB", 1e-7),
    trainers.peft: ("peft", "0.6GB", 1e-6),  # its loss is in float32
    trainers.sentence_transformers: ("sentence_transformers", "0.6GB", 1e-6),
    trainers.diffusers: ("diffusers", "0.6GB", 1e-6),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "true"}
    for name, value in (variables | {"YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    deterministic = torch.are_deterministic_algorithms_enabled()
    yield
    torch.use_deterministic_algorithms(deterministic)


def run(recipe, name, **settings):
    models = []

    def wrap(model, **given):
        if settings:
            models.append(onecard.wrap(model, **given | settings))

    (folder := Path(name)).mkdir()
    found = recipe(wrap, folder)
    return {key: each for key, each in found.items() if each.is_floating_point()}, [
        each for model in models for each in onecard.report(model)
    ]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda each: each.__name__)
def test_a_whole_run_equals_its_unwrapped_self(recipe):
    package, card, tolerance = RECIPES[recipe]
    pytest.importorskip(package)
    expected, _ = run(recipe, "plain")
    for name, settings in (("chunks", {"chunk": 2}), ("card", {"card": card, "host": "2GB"})):
        actual, reports = run(recipe, name, **settings)
        print(name, relative_error(actual, expected), *reports, sep="\n")
        assert relative_error(actual, expected) < tolerance
        assert any("chunks of 2" in each.savings if name == "chunks" else each.offloading for each in reports)
        assert (files := trainers.stored_files(name))
        assert not [file for file in files if b"onecard." in file.read_bytes()]


def test_wrapping_the_model_that_ultralytics_throws_away_gets_a_notice(caplog):
    model = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")
    onecard.wrap(model.model, card="4GB")
    data = trainers.draw_boxes(Path("data"), 4, 64)
    model.train(data=data, imgsz=64, batch=4, nbs=4, epochs=1, workers=0, plots=False, project=Path.cwd())
    assert "the wrapped DetectionModel has not been called" in caplog.text
