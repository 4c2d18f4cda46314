import re
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from onecard.messages import UserError
from onecard.models.pretrained import backbone_weights, load_backbone
from onecard.trainer.setup import prepare
from tests.helpers import assert_same_tensors
from tests.reid.files import write_market


@pytest.fixture
def no_hub(monkeypatch):
    """Every download fails. Returns the repositories that were asked for."""
    asked = []

    def refuse(repository, *args, **kwargs):
        asked.append(repository)
        raise OSError("no route to host\nand a long explanation")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", refuse)
    return asked


def without_classifier(state):
    return {key: value for key, value in state.items() if not key.startswith("fc.")}


def test_false_asks_for_nothing(no_hub):
    assert (backbone_weights("resnet50.tv_in1k", False), no_hub) == (None, [])


def test_a_failed_download_stops_training_and_names_the_ways_out(cli, no_hub):
    write_market("root")
    message = cli("train", "--config", "reid_1gpu", "data.root=root", "out=run", status=2).err
    assert no_hub == ["timm/resnet50.tv_in1k"]
    for words in ("(no route to host)", "model.pretrained=FILE", "weights=FILE", "model.pretrained=false"):
        assert words in message
    assert not Path("run").exists()


def test_a_name_without_a_tag_points_to_the_repository_that_was_tried(no_hub):
    with pytest.raises(UserError, match=re.escape("huggingface.co/timm/resnet18.a1_in1k ")):
        backbone_weights("resnet18", True)
    assert no_hub == ["timm/resnet18.a1_in1k"]


@pytest.mark.parametrize("backbone", ["resnet51", "resnet18.mine", "resnet200"])
def test_a_backbone_without_weights_is_an_error(no_hub, backbone):
    with pytest.raises(UserError, match=f"no weights for model.backbone={backbone}"):
        backbone_weights(backbone, True)


@pytest.mark.parametrize(("name", "classes"), [("r.pth", 1000), ("r.safetensors", 7), ("r.pth", None)])
def test_torchvisions_file_loads_with_any_classifier_or_none(no_hub, name, classes):
    state = torchvision.models.resnet18(num_classes=classes or 1).state_dict()
    state = state if classes else without_classifier(state)
    (torch.save if name.endswith(".pth") else safetensors.torch.save_file)(state, name)
    network = timm.create_model("resnet18")
    load_backbone(network, "resnet18", name)
    assert_same_tensors(without_classifier(network.state_dict()), without_classifier(state), 0)


def test_a_wrong_file_is_explained():
    network = timm.create_model("resnet10t")
    with pytest.raises(UserError, match=r"model\.pretrained=absent\.pth is not a file"):
        load_backbone(network, "resnet10t", "absent.pth")
    torch.save({"features.0.weight": torch.zeros(1)}, "vgg.pth")
    with pytest.raises(UserError, match=r"(?s)vgg\.pth does not fit model\.backbone=resnet10t.*Missing from the file"):
        load_backbone(network, "resnet10t", "vgg.pth")


@pytest.mark.full
def test_real_weights_come_from_the_hub_and_give_timms_own_features():
    write_market("root")
    model = prepare("reid_1gpu", ["data.root=root", "model.backbone=resnet50.a1_in1k"], "train").build_model().eval()
    theirs, images = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0), torch.randn(1, 3, 64, 32)
    with torch.no_grad():
        torch.testing.assert_close(model.embed(images), theirs.eval()(images))
