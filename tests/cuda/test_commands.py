"""The commands on a card: each family's step, half precision, stopping and resuming, and the use of the weights."""

import gc

import numpy as np
import pytest
import torch
from PIL import Image

import onecard
from tests.dim import files as dim
from tests.helpers import (
    ROOT,
    assert_same_run,
    assert_same_tensors,
    checkpoint,
    finish,
    logged,
    on_a_stand_in,
    quick_only,
    relative_error,
    start,
)
from tests.standin import CONFIG
from tests.test_families import RECIPES
from tests.trainer.test_stopping import steps_logged, wait_for

pytestmark = pytest.mark.cuda
SAVINGS = ("memory.chunk=1", "memory.offload=all", "memory.host=2GB", "memory.recompute_ops=700")
NO_SAVINGS = ("memory.rewrites=false", "memory.recompute=none")
TINY = ("train", "--config", CONFIG, "device=cuda", "memory.card=rtx3060", *SAVINGS, "memory.self_check=false")
TO_PREDICT = {
    "psmnet": ["mine/left/0.png", "mine/right/0.png"],
    "dim": ["mine/image/0.jpg", "trimap.png"],
    "fdgan": ["mine/0", "mine/poses/0/a.txt"],
}


def moments(folder):
    """What the optimisers have kept of the gradients."""
    states = enumerate(each["state"] for each in checkpoint(folder)["optimizers"])
    return {
        (update, index): state.get("exp_avg", state.get("momentum_buffer"))
        for update, own in states
        for index, state in own.items()
    }


@pytest.mark.parametrize("name", quick_only(RECIPES, "reid"))
def test_a_family_s_scheduled_step_is_the_plain_one_and_its_weights_serve_as_on_the_cpu(cli, name):
    recipe = RECIPES[name]
    recipe.write("mine", 3)
    dim.save("trimap.png", dim.trimap(dim.SIZE))
    words = (*recipe.words("mine"), "batch.size=2", "batch.replicas=1", "batch.norm=replica", "memory.precision=fp64")
    if name == "dim":  # a padded crop has ties in max pooling, which rounding breaks and unpooling then shows
        words += ("data.crop=[32,32]",)
    train = ("train", *words, "device=cuda", "train.max_steps=1", "train.validate=false", "memory.self_check=false")
    train += ("optim.schedule=step",)  # which needs no scores
    assert "scheduled in" in cli(*train, *SAVINGS, "out=ours").out
    assert "scheduled in" not in cli(*train, *NO_SAVINGS, "out=plain").out
    assert logged("ours", "train") == [pytest.approx(line, rel=1e-9) for line in logged("plain", "train")]
    assert relative_error(moments("ours"), moments("plain")) < 1e-9
    assert relative_error(*(checkpoint(each)["model"] for each in ("ours", "plain"))) < 1e-7

    cli("export", "weights=ours", "out=ours.safetensors", "device=cuda")
    onecard.Predictor("ours.safetensors", overrides=["memory.cudnn_benchmark=true"])
    assert torch.backends.cudnn.benchmark
    scores, files = {}, {}
    for device in ("cuda", "cpu"):
        using = (*words, "weights=ours.safetensors", f"device={device}", "--json")
        scores[device] = cli("eval", *using, f"out=scores_{device}").json | {"published": 0}
        files[device] = cli("predict", *using, f"out={device}", *TO_PREDICT.get(name, ["mine"])).json["files"]
    assert scores["cuda"] == pytest.approx(scores["cpu"], rel=1e-6, nan_ok=True)
    pictures = [pair for pair in zip(files["cuda"], files["cpu"], strict=True) if pair[0].endswith((".png", ".jpg"))]
    assert pictures
    for pair in pictures:
        np.testing.assert_allclose(*(np.asarray(Image.open(each), dtype=float) for each in pair), atol=1)


@pytest.mark.stand_in
def test_a_card_without_bf16_trains_in_fp16_and_lowers_its_scale(cli):
    words = (
        *TINY,
        "model.dropout=0",
        "batch.size=2",
        "batch.replicas=1",
        "data.crop=[2,4]",
        "train.max_steps=1",
        "memory.card=rtx2060",
        "memory.self_check=true",
    )
    output = on_a_stand_in("-m", "onecard", *words, "memory.precision=auto", "out=half", capability=75)
    assert "Plan in fp16" in output
    assert "agrees with the plain step" in output
    assert "Triton needs an RTX 30" in output
    assert checkpoint("half")["scalers"][0]["scale"] < 2**16  # it overflowed, and the batch was taken again
    cli(*words, "memory.self_check=false", "out=exact")
    assert relative_error(moments("half"), moments("exact")) < 0.05


@pytest.mark.parametrize("precision", quick_only(["fp64", "fp16"], "fp16"))
def test_a_run_that_is_killed_resumes_as_an_unbroken_one(cli, precision):
    words = (*TINY, f"memory.precision={precision}", "train.save_every=1", "train.max_steps=5", "--resume")
    process = start("-m", "onecard", *words, "out=broken")
    wait_for(lambda: steps_logged("broken") >= 2, process)
    process.kill()
    process.communicate()
    assert steps_logged("broken") < 5
    for folder in ("broken", "straight"):
        cli(*words, f"out={folder}")
    assert_same_run("broken", "straight")


@pytest.mark.full
def test_a_run_moves_between_the_card_and_the_cpu(cli):
    words = (*TINY, "model.dropout=0", "--resume")  # whose masks differ between the two
    cli(*words, "train.max_steps=3", "out=straight")
    for steps, device in enumerate(("cuda", "cpu", "cuda"), start=1):
        cli(*words, f"train.max_steps={steps}", f"device={device}", "out=moved")
    assert_same_tensors(checkpoint("moved")["model"], checkpoint("straight")["model"])


@pytest.mark.stand_in
def test_the_loader_goes_on_when_no_ram_can_be_pinned(cli, stand_in):
    while gc.collect():  # or earlier runs' pinned tensors would be freed meanwhile, and make room
        pass
    torch._C._host_emptyCache()
    stand_in.most_pinned = stand_in.pinned + 1024  # enough for `.item()`
    assert "would pin no more" in cli("train", "--config", CONFIG, "device=cuda", "train.max_steps=1", "out=run").err
    assert checkpoint("run")["step"] == 1


@pytest.mark.full
def test_the_trained_psmnet_is_fine_tuned_scheduled_offloading_and_fused_as_by_the_plain_step(cli, samples, stand_in):
    (weights,) = (samples / "psmnet" / "weights").glob("*.tar")
    words = ("--config", "psmnet_kitti2015_1gpu", f"data.root={samples / 'psmnet'}", f"weights={weights}")
    words += ("device=cuda", "memory.card=rtx3060", "memory.precision=fp32")
    assert cli("eval", *words, "data.split=all", "--json").json["epe"] == pytest.approx(0.266, abs=5e-4)

    words += ("data.val_fraction=0", "train.validate=false", "train.max_steps=1")
    cli("train", *words, *NO_SAVINGS, "out=plain")
    savings = "memory.offload=all", "memory.host=8GB", "memory.compile=true", "memory.self_check=false"
    command = ROOT / "train.py", *words, *savings, "out=ours"
    output = on_a_stand_in(*command, mode="parts") if stand_in else finish(start(*command))
    assert all(each in output for each in ("scheduled in", "offloaded in RAM", "fused kernels", "Compiling"))
    assert logged("ours", "train") == [pytest.approx(line, rel=1e-3) for line in logged("plain", "train")]
    errors = [relative_error(*map(part, ("ours", "plain"))) for part in (moments, lambda run: checkpoint(run)["model"])]
    print(output, errors)
    assert errors[0] < 1e-2
    assert errors[1] < 1e-4
