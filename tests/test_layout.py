"""The shape of the source tree, and of what it installs."""

import ast
import graphlib
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from tests.helpers import ROOT, checkpoint, finish, start

LIBRARY = ["capture", "planner", "device", "runtime", "step"]
LAYERS = [*LIBRARY, "config", "trainer", "tasks", "bench", "commands"]
FOR_ALL = {"_torch", "messages", "versions", "__version__"}


def sources(folder):
    return {path: path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("*.py")}


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "onecard" else ("onecard", *parts)).removesuffix(".__init__")


SOURCES = {module_of(path): text for folder in ("onecard", "models", "data") for path, text in sources(folder).items()}


def imports_of(module):
    """Wherever in the file they stand. `from a import b` counts as `a.b` if that is a module."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
            found |= {name if name in SOURCES or node.module == "onecard" else node.module for name in names}
    return found


def folders_imported_by(folder):
    own = [module for module in SOURCES if module.split(".")[1:2] == [folder]]
    assert own
    return {name.split(".")[1] for module in own for name in imports_of(module) if name.startswith("onecard.")}


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    outside = set() if folder in LIBRARY else {"models", "data", "configs"}
    assert folders_imported_by(folder) <= {*LAYERS[: LAYERS.index(folder) + 1], *FOR_ALL, *outside}


@pytest.mark.parametrize(("folder", "others"), [("models", {"data", "config"}), ("data", set())])
def test_networks_and_data_know_nothing_of_the_library(folder, others):
    assert folders_imported_by(folder) <= {folder, *others, *FOR_ALL}


def test_no_files_import_each_other():
    graph = {module: imports_of(module) & SOURCES.keys() - {module} for module in SOURCES if module != "onecard"}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 200


def test_one_name_means_one_class():
    pattern = re.compile(r"^class ([A-Z]\w+)|^([A-Z][a-z]\w+) = ", re.MULTILINE)
    names = Counter("".join(found) for text in SOURCES.values() for found in pattern.findall(text))
    assert {name for name, count in names.items() if count > 1} == {"Encoder", "Decoder"}  # as each paper calls its own


def test_the_planner_touches_no_device():
    assert [path for path, text in sources("onecard/planner").items() if "torch.cuda" in text] == []


WRAPPING = """
import sys, torch, onecard
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to(sys.argv[1])
onecard.wrap(model, card="rtx3060", chunk=2)(x := torch.ones(4, 3, 8, 8, device=sys.argv[1])).sum().backward()
optimizer = torch.optim.SGD(onecard.unwrap(model).parameters())
onecard.Backward(model, lambda f, x: f(x).mean(), [x], optimizer, ["memory.card=rtx3060"])(x)
print("loaded:", *sys.modules)
"""


def test_wrap_loads_nothing_of_the_trainer_s(device):
    """On a card that includes the check on the card."""
    loaded = finish(start("-c", WRAPPING, device)).partition("loaded:")[2].split()
    assert {name.split(".")[1] for name in loaded if name.startswith("onecard.")} <= {*LIBRARY, *FOR_ALL}
    assert "onecard.step.driver" in loaded
    assert not {"cv2", "PIL", "omegaconf", "timm", "scipy"} & set(loaded)


@pytest.mark.parametrize("folder", [folder for folder in LAYERS if folder not in ("config", "tasks")])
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
