import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional as F

import onecard
from onecard.data.images import normalise, read_rgb, resize_image
from onecard.data.seeds import Seeds
from onecard.data.segmentation.classes import CITYSCAPES
from onecard.data.segmentation.streets import Street
from onecard.messages import UserError
from onecard.models import pretrained
from onecard.models.gscnn.network import GatedSCNN
from onecard.trainer.setup import prepare
from tests.gscnn.files import write_cityscapes, write_folder
from tests.helpers import checkpoint, logged, reference, task_for

SMALL = ("--config", "gscnn_1gpu", "model.backbone=resnet18")


@pytest.fixture(scope="module")
def small_network():
    torch.manual_seed(0)
    model = GatedSCNN(backbone="resnet18")
    with torch.no_grad():
        for _ in range(20):  # running statistics under which the labels vary from pixel to pixel
            model(torch.randn(4, 3, 16, 16))
    return model.eval()


@pytest.fixture
def small_weights(small_network):
    torch.save(small_network.state_dict(), "small.pth")
    return "weights=small.pth"


def save_as_the_authors_do(name, shapes, **more):
    """Every tensor is a view of one number, which keeps the file small. Returns the numbers."""
    numbers = {key: index + 1 for index, key in enumerate(shapes)}
    state = {f"module.{key}": torch.tensor(float(numbers[key])).expand(shape) for key, shape in shapes.items()}
    Path(name).parent.mkdir(exist_ok=True)
    torch.save({"state_dict": state, **more}, name, _use_new_zipfile_serialization=False)
    return numbers


def test_the_authors_checkpoint_loads_and_brings_its_backbone():
    shapes = reference("gscnn")["shapes"] | {"criterion.nll_loss.weight": [19]}
    numbers = save_as_the_authors_do("best.pth", shapes, epoch=3, mean_iu=np.float64(0.8), command="train.py")
    model = onecard.load_model("gscnn_resnet50_1gpu", "best.pth")
    assert {key: value.flatten()[-1] for key, value in model.state_dict().items()} == {
        key: numbers[key] for key in reference("gscnn")["shapes"]
    }


def test_the_imagenet_backbone_file(caplog):
    task = task_for("gscnn_1gpu")
    model = task.build_model()
    task.initialise(model)
    assert "starts from random weights" in caplog.text

    backbone = {key: shape for key, shape in reference("gscnn")["shapes"].items() if key.startswith("mod")}
    heads = {"bn_out.0.weight": [4096], "classifier.fc.weight": [1000, 4096]}
    numbers = save_as_the_authors_do("datasets/wider_resnet38.pth.tar", backbone | heads)
    fuse = model.fuse.weight.clone()
    task.initialise(model)
    assert all(model.state_dict()[key].flatten()[0] == numbers[key] for key in backbone)
    assert torch.equal(model.fuse.weight, fuse)

    for shapes, message in [
        ({key.replace(".0.", "."): shape for key, shape in backbone.items()}, "inplace_abn"),
        ({key: shape for key, shape in backbone.items() if "mod7" not in key}, "Missing from the file: mod7"),
        (heads, "no weights of this backbone"),
    ]:
        save_as_the_authors_do("other.pth", shapes)
        with pytest.raises(UserError, match=message):
            task_for("gscnn_1gpu", "model.pretrained=other.pth").initialise(model)


@pytest.mark.parametrize("backbone", ["resnet50", "resnet101"])
def test_a_resnet_backbone_is_timms_with_its_weights(monkeypatch, backbone):
    source, asked = timm.create_model(backbone, output_stride=8, zero_init_last=False).eval(), []

    def fetch(name, _):
        asked.append(name)
        return pretrained.Weights(Path(name), source.state_dict(), None)

    monkeypatch.setattr("onecard.models.gscnn.checkpoints.backbone_weights", fetch)
    model = prepare("gscnn_resnet50_1gpu", [f"model.backbone={backbone}"], "plan").build_model().eval()
    image = torch.randn(1, 3, 33, 47)
    with torch.no_grad():
        assert torch.equal(list(model.regular_stream(image))[-1], source.forward_features(image))
        assert [list(each.shape) for each in model(image)] == [[1, 19, 33, 47], [1, 1, 33, 47]]
    assert asked == [f"{backbone}.a1_in1k"]


def test_a_backbone_alone_serves_training_but_not_prediction(caplog):
    backbone = timm.create_model("resnet18")
    torch.save(backbone.state_dict(), "backbone.pth")
    settings = ["model.backbone=resnet18", "weights=backbone.pth"]
    assert torch.equal(prepare("gscnn_1gpu", settings, "train").build_model().conv1.weight, backbone.conv1.weight)
    assert "the rest starts anew" in caplog.text
    with pytest.raises(UserError, match="holds a backbone"):
        prepare("gscnn_1gpu", settings, "predict").build_model()


def test_predict_writes_labels_pictures_and_a_submission_that_eval_scores_in_full(cli, small_network, small_weights):
    (truth,) = write_cityscapes("root", {"val": 1}, size=(25, 37))
    written = cli("predict", *SMALL, small_weights, "out=out", "root", "--json").json["files"]

    name = "ulm_val0_000019_leftImg8bit"
    photo = read_rgb(Path(f"root/leftImg8bit/val/ulm/{name}.png"))
    with torch.no_grad():
        logits, edges = small_network(torch.from_numpy(normalise(photo))[None])
    labels = np.array(Image.open(f"out/{name}_labels.png"))
    assert len(written) == 5
    assert len(np.unique(labels)) > 1
    assert np.array_equal(labels, logits[0].argmax(0))
    assert np.abs(np.array(Image.open(f"out/{name}_edges.png")) - 255 * edges[0, 0].numpy()).max() < 0.51
    assert np.abs(read_rgb(Path(f"out/{name}_overlay.png")) - (photo / 2 + CITYSCAPES.paint(labels) / 2)).max() <= 1
    with zipfile.ZipFile("out/submission.zip") as archive:
        truth.write_bytes(archive.read(f"{name}.png"))
    scores = cli("eval", *SMALL, small_weights, "data.root=root", "--json").json
    assert {"miou", "category_miou", "boundary_f_3", "boundary_f_12"} < scores.keys()
    assert scores.pop("published") is None
    assert set(scores.values()) == {100}


def test_predict_keeps_images_of_one_name_apart(cli, small_weights):
    write_folder("a", 1)
    write_folder("b", 1)
    cli("predict", *SMALL, small_weights, "a/images", "b/images/0.jpg", "a/images/0.jpg")
    assert sorted(path.name for path in Path("predictions").glob("*_labels.png")) == [
        "1_0_labels.png",
        "2_0_labels.png",
    ]
    Path("empty").mkdir()
    assert "no image in empty" in cli("predict", *SMALL, small_weights, "empty", status=2).err
    assert "tells 19 classes apart" in cli("predict", *SMALL, small_weights, "data.name=camvid", "a", status=2).err


def test_scales_and_flips_average_probabilities_and_results_return_to_full_size(small_network):
    task = task_for("gscnn_1gpu", "data.name=sample", "data.resize=0.5", "eval.scales=[0.5,1]", "eval.flip=true")
    photo, _ = Street("val street 0").read()

    def resized(x, size):
        return F.interpolate(x, size, mode="bilinear")

    probabilities = edges = 0
    with torch.no_grad():
        for size in [(16, 24), (32, 48)]:
            for axes in [(), (3,)]:
                logits, edge = small_network(torch.from_numpy(normalise(resize_image(photo, size)))[None].flip(axes))
                probabilities += resized(logits, (32, 48)).softmax(1).flip(axes)
                edges += resized(edge, (32, 48)).flip(axes) / 4
        ours = task.infer(small_network, task.collate([task.eval_set("val").sample(0, Seeds(0))]))
    assert len(ours[0].unique()) > 1
    assert torch.equal(ours[0].long(), resized(probabilities, (64, 96)).argmax(1))
    torch.testing.assert_close(ours[1], resized(edges, (64, 96))[0])


@pytest.mark.full
def test_fine_tuning_on_a_folder_gives_a_checkpoint_that_knows_its_classes(cli, small_weights):
    write_folder("root", 3)
    Path("root/classes.txt").write_text("soil\ncrop\nweed\n")
    data = "data.name=folder", "data.root=root", "data.workers=0"
    run = "batch.size=2", "data.crop=[16,16]", "train.max_steps=1", "model.canny=plain", "out=run"
    assert "final_seg.6 of this network's size" in cli("train", *SMALL, small_weights, *data, *run).err
    assert checkpoint("run")["config"]["model"]["classes"] == ["soil", "crop", "weed"]

    scores = cli("eval", "--config", "gscnn_1gpu", "weights=run", *data, "--json").json
    assert scores["iou_weed"] == logged("run", "val")[-1]["iou_weed"]
    assert (
        len(cli("predict", "--config", "gscnn_1gpu", "weights=run", "root/images/0.jpg", "--json").json["files"]) == 3
    )
    assert onecard.load_model("gscnn_1gpu", "run").canny == "plain"
    write_cityscapes("city", {"val": 1})
    assert "the network has 3" in cli("eval", "--config", "gscnn_1gpu", "weights=run", "data.root=city", status=2).err


@pytest.mark.full
def test_the_sample_run_learns(cli):
    cli("train", "--config", "gscnn_1gpu")
    first, *_, last = logged("runs/gscnn_1gpu_sample", "val")
    assert first["miou"] < 10
    assert last["miou"] > 30
