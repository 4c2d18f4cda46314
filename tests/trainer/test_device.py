"""Starting on cards, builds of torch and systems that the stand-in card cannot be, against mocks."""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

import onecard
from onecard.device.budgets import card_budget, host_budget, host_memory
from onecard.device.reserving import use_expandable_segments
from onecard.messages import UserError
from onecard.trainer.device import choose_precision, open_device
from onecard.trainer.wheels import InstalledCard, _advice
from onecard.trainer.world import World
from onecard.versions import SUPPORTED
from tests.helpers import ROOT

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    def build(capability=None, architectures=CU130, cuda="13.0", smi=None, name="GeForce"):
        def run(command, **_):
            if smi is None:
                raise FileNotFoundError(command[0])
            return subprocess.CompletedProcess(command, 0, smi.encode())

        monkeypatch.setattr("os.environ", {})
        monkeypatch.setattr(subprocess, "run", run)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        answers = {
            "is_available": capability is not None,
            "device_count": 2,
            "get_device_capability": capability,
            "get_device_name": name,
            "get_arch_list": architectures,
            "set_device": None,
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        for function in ("cap_allocator", "start_cublas"):
            monkeypatch.setattr(f"onecard.trainer.device.{function}", lambda device: None)

    return build


@pytest.mark.parametrize(
    ("capability", "architectures", "precision"),
    [
        ((6, 1), CU126, "fp32"),
        ((7, 0), CU126, "fp16"),
        ((7, 5), CU130, "fp16"),
        ((8, 9), CU130, "bf16"),
        ((12, 0), ["compute_90"], "bf16"),
    ],
)
def test_each_generation_gets_its_precision(machine, capability, architectures, precision):
    machine(capability, architectures)
    device = open_device("auto", World(local_rank=1))
    assert device == torch.device("cuda", 1)
    assert choose_precision("auto", device, World()).name == precision


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("NVIDIA GeForce GTX 1650", "fp32"),
        ("NVIDIA GeForce GTX 1660 Ti with Max-Q Design", "fp32"),
        ("NVIDIA GeForce MX450", "fp32"),
        ("NVIDIA T400 4GB", "fp32"),
        ("Quadro T2000", "fp32"),
        ("NVIDIA T1200 Laptop GPU", "fp32"),
        ("Tesla T4", "fp16"),
        ("Quadro RTX 4000", "fp16"),
        ("NVIDIA GeForce RTX 2060", "fp16"),
    ],
)
def test_only_cards_with_tensor_cores_get_half_precision(machine, caplog, name, precision):
    machine((7, 5), name=name)
    device = open_device("auto", World())
    assert choose_precision("auto", device, World()).name == precision
    assert choose_precision("fp16", device, World()).name == "fp16"
    assert ("no tensor cores" in caplog.text) == (precision == "fp32")


@pytest.mark.parametrize(
    ("system", "release", "setting", "gib"),
    [
        ("linux", "6.8.0-generic", "auto", 12),
        ("win32", "11", "auto", 7),
        ("linux", "5.15.167.4-microsoft-standard-WSL2", "auto", 7),
        ("win32", "11", "12GB", 7),
        ("win32", "11", "5GB", 5),
    ],
)
def test_windows_pins_half_of_the_ram_at_most(monkeypatch, system, release, setting, gib):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("onecard.device.budgets.sys", SimpleNamespace(platform=system))
    monkeypatch.setattr("platform.release", lambda: release)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * 2**30, available=14 * 2**30))
    monkeypatch.setattr("onecard.device.budgets._OWN_CGROUPS", Path("none"))
    assert host_budget(setting) == gib * 2**30
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    use_expandable_segments()
    assert ("PYTORCH_ALLOC_CONF" in os.environ) == (gib == 12)


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ({"capability": (6, 1)}, r"no code for compute capability 6\.1(.|\n)*pip install .*whl/cu126"),
        ({"capability": (7, 0)}, "whl/cu126"),
        ({"capability": (6, 0), "name": "Tesla P100-PCIE-16GB"}, "On Kaggle, choose the T4"),
        ({"capability": (12, 0), "architectures": CU126}, "whl/cu130"),
        ({"cuda": None, "smi": "RTX 3060, 581.15, 8.6\r\n"}, r"RTX 3060(.|\n)*CPU only(.|\n)*whl/cu130"),
        ({"cuda": None, "smi": "GTX 1080 Ti, 581.15, 6.1\r\n"}, "whl/cu126"),
        ({"smi": "RTX 2080 Ti, 550.54.14, 7.5\n"}, r"driver 550(.|\n)*whl/cu126"),
        ({"smi": "TITAN Xp, 470.82\n"}, "Update the NVIDIA driver to 528"),
    ],
)
def test_an_unusable_card_gets_the_right_pip_command(machine, setup, words):
    machine(**setup)
    with pytest.raises(UserError, match=words):
        open_device("auto", World())
    assert open_device("cpu", World()).type == "cpu"


def test_without_a_card_auto_is_the_cpu_in_fp32(machine):
    machine()
    device = open_device("auto", World())
    assert (device.type, choose_precision("auto", device, World()).name) == ("cpu", "fp32")
    with pytest.raises(UserError, match="no NVIDIA card"):
        open_device("cuda", World())


def test_more_processes_than_cards_are_refused(machine):
    machine((8, 6))
    with pytest.raises(UserError, match="nproc-per-node"):
        open_device("auto", World(size=3, local_size=3))


@pytest.mark.parametrize(
    ("card", "capability"), [("GTX 10", (6, 1)), ("V100", (7, 0)), ("GTX 16", (7, 5)), ("RTX 30 and later", (12, 0))]
)
def test_the_readme_the_install_page_and_the_message_name_the_same_build(card, capability):
    page, readme = (
        " ".join((ROOT / name).read_text(encoding="utf-8").split()) for name in ("docs/install.md", "README.md")
    )
    build = re.search(r"whl/(cu\d+)", _advice(InstalledCard(card, capability), ""))[1]
    assert re.search(rf"\| {card}[^|]*\| [^|]+ \| `(cu\d+)`", page)[1] == build
    old_cards = re.search(r"`cu126` for (.*?), and on Windows `cu130` for all later ones", readme)[1]
    assert (card in old_cards) == (build == "cu126")


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("gfx1010:xnack-", "fp32"), ("gfx1030", "fp32"), ("gfx906", "fp32"), ("gfx1100", "bf16"), ("gfx90a:ecc+", "bf16")],
)
def test_an_amd_card_gets_bf16_only_if_it_has_it(machine, monkeypatch, architecture, precision):
    machine((10, 3), cuda=None)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture))
    assert choose_precision("auto", open_device("auto", World()), World()).name == precision


@pytest.mark.parametrize("present", [True, False])
def test_an_amd_card_that_torch_cannot_use_is_noticed(machine, monkeypatch, caplog, present):
    machine()
    monkeypatch.setattr("onecard.trainer.wheels._AMD_COMPUTE_DEVICE", Path("." if present else "none"))
    assert open_device("auto", World()).type == "cpu"
    assert ("ROCm build" in caplog.text) == present


@pytest.mark.parametrize(
    ("own", "limited", "files", "prefix"),
    [
        ("0::/", "", ("memory.max", "memory.current"), ""),
        ("0::/slurm/job/step", "slurm/job", ("memory.max", "memory.current"), ""),
        ("4:memory:/docker/unseen\n0::/", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_a_container_s_or_a_job_s_limit_on_ram_counts(monkeypatch, own, limited, files, prefix):
    gib, folder = 2**30, Path("cgroup", limited)
    Path("cgroup/slurm/job/step").mkdir(parents=True)
    Path("cgroup/slurm/job/step/memory.max").write_text("max\n")
    Path("own").write_text(own)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * gib, available=50 * gib))
    monkeypatch.setattr("onecard.device.budgets._OWN_CGROUPS", Path("own"))
    monkeypatch.setattr("onecard.device.budgets._CGROUPS", Path("cgroup"))
    assert host_memory() == (64 * gib, 50 * gib)
    folder.mkdir(exist_ok=True)
    for file, size in zip(files, (12, 5), strict=True):
        (folder / file).write_text(f"{size * gib}\n")
    (folder / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file {2 * gib}\n")
    assert host_memory() == (12 * gib, 9 * gib)
    assert card_budget("auto", torch.device("cpu")).card == pytest.approx(0.9 * 9 * gib)


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.15.0", "2.16.0.dev20261201", "2.1.2"])
def test_an_untested_torch_is_refused_by_name(cli, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert f"torch {version} is not supported" in cli("plan", "--config", "psmnet_1gpu", status=2).err
    with pytest.raises(UserError, match=r"2\.11 to 2\.14.*pip install"):
        onecard.wrap(torch.nn.Linear(2, 2))
    with pytest.raises(UserError, match="is not supported"):
        onecard.load_model("reid_1gpu")


def test_the_package_allows_the_supported_versions_and_no_others():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    (allowed,) = (each.specifier for each in map(Requirement, wanted) if each.name == "torch")
    assert tuple(allowed.filter(f"{major}.{minor}" for major in (2, 3) for minor in range(40))) == SUPPORTED
