"""The CUDA start-up path, against stand-ins for torch.cuda and nvidia-smi."""

import subprocess

import pytest
import torch

from onecard.engine.device import choose_precision, open_device
from onecard.engine.world import World
from onecard.messages import UserError

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    def build(capability=None, architectures=CU130, cuda="13.0", smi=None):
        def run(command, **_):
            if smi is None:
                raise FileNotFoundError(command[0])
            return subprocess.CompletedProcess(command, 0, smi.encode())

        monkeypatch.setattr("os.environ", {})
        monkeypatch.setattr(subprocess, "run", run)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        answers = {
            "is_available": capability is not None,
            "device_count": 2,
            "get_device_capability": capability,
            "get_device_name": "GeForce",
            "get_arch_list": architectures,
            "mem_get_info": (7 * 2**30, 8 * 2**30),
            "set_device": None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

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
    assert tensor_budget("auto", device) == pytest.approx(6.3 * 2**30)


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ({"capability": (6, 1)}, r"no code for compute capability 6\.1(.|\n)*pip install .*whl/cu126"),
        ({"capability": (7, 0)}, "whl/cu126"),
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
