"""The shape of the source tree, and of what it installs."""

import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, checkpoint

ABOVE_THE_RUNTIME = "cli commands bench compare trainer tasks"
MAY_NOT_IMPORT = {
    "models": f"{ABOVE_THE_RUNTIME} capture planner runtime rewrites config data",
    "data": f"{ABOVE_THE_RUNTIME} capture planner runtime models",
    "onecard/capture": f"{ABOVE_THE_RUNTIME} planner runtime config data models rewrites",
    "onecard/planner": f"{ABOVE_THE_RUNTIME} runtime config data models rewrites",
    "onecard/runtime": f"{ABOVE_THE_RUNTIME} config data models rewrites",
    "onecard/tasks": "cli commands bench compare trainer capture planner runtime",
    "onecard/trainer": "cli commands bench compare",
}


def sources(folder):
    return {path: path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("*.py")}


@pytest.mark.parametrize("folder", MAY_NOT_IMPORT)
def test_imports_run_one_way(folder):
    pattern = rf"^\s*(from|import) onecard\.({MAY_NOT_IMPORT[folder].replace(' ', '|')})\b"
    assert [path for path, text in sources(folder).items() if re.search(pattern, text, re.MULTILINE)] == []


@pytest.mark.parametrize("folder", ["trainer", "capture", "planner", "runtime", "commands", "compare", "bench"])
def test_the_engine_names_no_family(folder):
    families = "|".join(path.parent.name for path in ROOT.glob("onecard/tasks/*/__init__.py"))
    pattern = rf"(models|tasks)\.({families})\b|psmnet|matting|reid\b|scnn|\bdmm|fd-?gan"
    assert [
        path for path, text in sources(f"onecard/{folder}").items() if re.search(pattern, text, re.IGNORECASE)
    ] == []


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains(tmp_path, source):
    def run(*words):
        subprocess.run([str(word) for word in words], check=True)

    if not (ROOT / ".git").exists():
        pytest.skip("installs the last commit, so it needs a git checkout")
    venv.create("env", with_pip=True)
    place = {"base": str(tmp_path / "env"), "platbase": str(tmp_path / "env")}
    scripts, packages = (Path(sysconfig.get_path(name, "venv", place)) for name in ("scripts", "purelib"))
    run(scripts / "python", "-m", "pip", "uninstall", "--yes", "setuptools")  # Python 3.11's would hide the locked one
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # spares a second copy of torch

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "clone")  # by way of the sdist
        (target,) = Path("dist").glob("*.whl")
        with zipfile.ZipFile(target) as wheel:
            assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"onecard"}
    run(scripts / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", target)

    for name in ("models", "data"):  # a user's own packages of these names must not matter
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise ImportError")
    run(scripts / "onecard", "train", "--config", "psmnet_1gpu", "train.max_steps=1", "device=cpu")
    assert checkpoint("runs/psmnet_1gpu_sample")["step"] == 1
