"""A stranger's run executes nothing, and an export tells nothing of this machine."""

import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import safetensors
import torch
from torch import nn

import onecard
from onecard.config.schema import Config, ModelConfig
from tests.helpers import ROOT
from tests.points import Points, config_for

MARK = Path("it_ran")
SOURCE = f"from tests.points import Points\nopen('{MARK}', 'w').close()\nclass Theirs(Points): pass\n"


@pytest.fixture(params=["theirs.py:Theirs", "theirs:Theirs"])
def new_process(request, cli, monkeypatch):
    """Train `run` on a task that leaves a mark when it is imported. The result forgets that import."""

    def forget():
        sys.modules.pop("theirs", None)
        MARK.unlink(missing_ok=True)

    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("theirs.py").write_text(SOURCE)
    cli("train", *config_for(request.param), "train.max_steps=1", "data.root=gone", "out=run")
    forget()
    yield forget
    sys.modules.pop("theirs", None)


def test_a_stranger_s_run_is_imported_only_once_the_user_names_its_file(cli, new_process, monkeypatch):
    cli("export", "--config", "run", "out=run.safetensors")
    new_process()
    monkeypatch.setenv("XDG_STATE_HOME", "somebody_else")
    Path("on_top.yaml").write_text("base: run\n")
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("last.pt", "*.jsonl"))
    shutil.copytree("run", "indirect")
    Path("indirect/config.yaml").write_text("base: ../points.yaml\n")
    shutil.copytree("run", "points")  # `--config points` finds points.yaml first
    for config in ("run", "run/config.yaml", "on_top.yaml", "bare", "bare/config", "indirect", "points"):
        for command in ("train", "eval", "export", "plan", "verify", "bench", "prepare"):
            assert "add task=FILE.py:CLASS" in cli(command, "--config", config, status=2).err
    for weights in ("run", "run/best.pt", "run.safetensors"):
        assert "--config" not in cli("eval", f"weights={weights}", status=2).err
    for use in (lambda: onecard.load_model("run"), lambda: onecard.Predictor("run", "run")):
        with pytest.raises(onecard.UserError, match="would run its Python"):
            use()
    assert not MARK.exists()

    for words in (("--config", "run"), ("weights=run.safetensors",)):
        assert "accuracy" in cli("eval", *words, "task=theirs.py:Theirs", "--json").json
    assert MARK.exists()


def test_one_s_own_run_needs_no_naming_and_a_moved_one_needs_it_once(cli, new_process):
    cli("eval", "--config", "run")
    new_process()
    Path("run").rename("moved")
    cli("eval", "--config", "moved", status=2)
    cli("train", "--config", "moved", "--resume", "train.max_steps=2", "task=theirs.py:Theirs")
    new_process()
    cli("eval", "--config", "moved")


@dataclass
class Files(ModelConfig):
    table: str = ""
    tables: list[str] = field(default_factory=list)
    near: str = ""
    hub: str = ""


@dataclass
class FilesConfig(Config):
    model: Files = field(default_factory=Files)


class WithFiles(Points):
    schema = FilesConfig


@pytest.mark.parametrize("path", ["/home/secret/a.txt", "~/secret", r"C:\secret\a", "local-dir:/secret", "../secret"])
def test_an_export_holds_no_local_path(cli, path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "my_task", None)
    del sys.modules["my_task"]
    Path("secret").mkdir()
    Path("secret/my_task.py").write_text(f"from {__name__} import WithFiles\n")
    paths = (f"model.table={path}", f"model.tables=[a,'{path}']", "model.near=secret/my_task.py", "data.root=secret")
    words = (*paths, "model.hub=hf_hub:timm/resnet", "train.max_steps=1", "out=run")
    cli("train", *config_for("secret/my_task.py:WithFiles"), *words)
    cli("export", "--config", "run", "out=run.safetensors")
    assert b"secret" not in Path("run.safetensors").read_bytes()
    with safetensors.safe_open("run.safetensors", "pt") as file:
        config = json.loads(file.metadata()["onecard"])["config"]
    assert (config["task"], config["model"]) == ("my_task.py:WithFiles", {"hub": "hf_hub:timm/resnet"})


class Counting(nn.Tanh):
    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        assert state == {"version": 2}


class Tied(Points):
    def layer(self):
        first, second = nn.Linear(8, 8), nn.Linear(8, 8)
        second.weight = first.weight
        return nn.Sequential(first, Counting(), second, first)


def test_tied_weights_and_extra_state_are_exported(cli):
    cli("train", *config_for(Tied), "train.ema=0.5", "out=run")
    cli("export", "--config", "run", "out=run.safetensors")
    ours, exported = (cli("eval", "--config", "run", f"weights={w}", "--json").json for w in ("run", "run.safetensors"))
    assert ours == exported


def test_an_onnx_file_holds_no_local_path(cli):
    runtime = pytest.importorskip("onnxruntime")
    cli("train", *config_for(Tied), "train.max_steps=1", "out=run")
    cli("export", "--config", "run", "out=net.onnx")
    content = Path("net.onnx").read_bytes()
    assert [word for word in (b".py", ROOT.name.encode() + b"/", b"site-packages") if word in content] == []
    points = torch.randn(5, 4)
    (found,) = runtime.InferenceSession("net.onnx").run(["output"], {"input": points.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), onecard.load_model("run").float()(points).detach())
