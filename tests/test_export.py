"""Taking results away: exports, and using weights without a config."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import onecard
from tests.helpers import assert_same_tensors, checkpoint, logged
from tests.reid.files import TINY, write_market
from tests.standin import CONFIG


def test_an_export_serves_wherever_its_checkpoint_does(cli):
    write_market("private")
    words = ("data.root=private", "batch.size=4", "batch.replicas=1", "train.max_steps=1", "memory.card=4GB")
    cli("train", "--config", "reid_1gpu", *TINY, *words, "out=run")
    path = cli("export", "weights=run", "out=shared", "--json").json["file"]

    assert Path(path) == Path("shared/reid_1gpu.safetensors")
    assert b"private" not in Path(path).read_bytes()[:99_999]
    state = checkpoint("run", "best.pt")["model"]
    assert_same_tensors(safetensors.torch.load_file(path), state, 0)
    for model in (onecard.load_model(weights=path), onecard.load_model("reid_1gpu", path)):
        assert_same_tensors(model.state_dict(), state, 0)
    for given in (["weights=run/last.pt"], [f"weights={path}", "data.root=private"]):
        assert cli("eval", *given, "data.split=val", "--json").json["map"] == logged("run", "val")[-1]["map"]
    assert cli("predict", f"weights={path}", "private/query", "--json").json["files"]
    assert "exists already" in cli("export", "weights=run", f"out={path}", status=2).err


def test_weights_that_carry_no_config_ask_for_one(cli):
    torch.save(torch.nn.Linear(2, 2).state_dict(), "theirs.pth")
    assert "Add --config" in cli("eval", "weights=theirs.pth", status=2).err
    assert "Give weights=FILE" in cli("export", status=2).err
    with pytest.raises(onecard.UserError, match="Give it as weights="):
        onecard.load_model("theirs.pth")


def test_a_checkpoint_cannot_name_code_to_import(cli):
    cli("train", "--config", CONFIG, "train.max_steps=1", "out=run")
    assert "not onecard's" in cli("eval", "weights=run", status=2).err
    cli("export", "--config", "run", "out=mine.safetensors")
    assert cli("eval", "--config", CONFIG, "weights=mine.safetensors", "--json").json["count"] == 7
