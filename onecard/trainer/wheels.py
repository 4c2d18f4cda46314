"""Noticing a card that the installed torch cannot use, and naming the build that can."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from onecard.messages import UserError, notice
from onecard.versions import INSTALL

_INSTALL = f"{INSTALL} --index-url https://download.pytorch.org/whl/"
_OLDEST_CARD = (5, 0)  # that the cu126 build serves
_CU130_CARD = (7, 5)
_CU130_DRIVER = 580
_CU126_DRIVER = 528
_AMD_COMPUTE_DEVICE = Path("/dev/kfd")


@dataclass(frozen=True)
class InstalledCard:
    """A GPU in this machine, as its driver or torch describes it."""

    name: str
    capability: tuple[int, int] | None  # old drivers do not report it
    driver: int | None = None


def require_no_idle_card() -> None:
    """Raise a UserError if the machine has an NVIDIA card. Call this when torch sees no CUDA device."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (card := _ask_driver()):
        return
    if torch.version.cuda is None:
        cause = "is built for the CPU only"
    else:
        cause = f"is built for CUDA {torch.version.cuda}, which does not start with driver {card.driver}"
    raise UserError(_advice(card, cause))


def notice_idle_amd_card() -> None:
    """Print a notice if the machine has an AMD GPU that torch cannot use.

    That is no error, since the graphics inside a Ryzen processor look the same.
    """
    if torch.version.hip is None and _AMD_COMPUTE_DEVICE.exists():
        notice(
            f"This machine has an AMD GPU, which torch {torch.__version__} cannot use, so this runs on the CPU. "
            "Install the ROCm build from pytorch.org/get-started, or add device=cpu."
        )


def require_kernels_for(device: torch.device) -> None:
    """Raise a UserError if torch has no code for the card, as with the default build on Pascal and Volta."""
    if torch.version.cuda is None:  # a ROCm build, whose architectures have other names
        return
    capability = torch.cuda.get_device_capability(device)
    if not any(_runs_on(architecture, capability) for architecture in torch.cuda.get_arch_list()):
        card = InstalledCard(torch.cuda.get_device_name(device), capability)
        raise UserError(_advice(card, "has no code for compute capability {}.{}".format(*capability)))


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code that was built for `architecture` runs on a card.

    Binary code (sm_) serves later cards of its generation, and PTX (compute_) serves every later card.
    """
    match = re.match(r"(sm|compute)_(\d+)(\d)", architecture)
    if not match:
        return False
    built = int(match[2]), int(match[3])
    return built <= capability and (match[1] == "compute" or built[0] == capability[0])


def _advice(card: InstalledCard, cause: str) -> str:
    capability = card.capability or _OLDEST_CARD
    driver = card.driver or _CU130_DRIVER
    # cu126 has no code for capability 10 and later, so those cards need cu130 whatever their driver.
    modern = capability >= (10, 0) or (capability >= _CU130_CARD and driver >= _CU130_DRIVER)
    remedy = f"Install the build that can:\n\n    {_INSTALL}{'cu130' if modern else 'cu126'}\n\n"
    if "P100" in card.name:
        remedy = f"On Kaggle, choose the T4 as the accelerator instead. Elsewhere: {remedy}"
    if capability < _OLDEST_CARD:
        remedy = "No build that onecard runs on supports so old a card. "
    elif driver < (needed := _CU130_DRIVER if modern else _CU126_DRIVER):
        remedy = f"Update the NVIDIA driver to {needed} or later. {remedy}"
    return (
        f"This machine's {card.name} cannot be used: torch {torch.__version__} {cause}. {remedy}"
        "To run on the CPU all the same, add device=cpu."
    )


def _ask_driver() -> InstalledCard | None:
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        try:
            command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
            answer = subprocess.run(command, capture_output=True, timeout=20, check=True).stdout.decode(
                errors="replace"
            )
        except (OSError, subprocess.SubprocessError):
            continue
        if match := re.match(r"(.+?), (\d+)\.[\d.]+(?:, (\d+)\.(\d+))?", answer):
            return InstalledCard(match[1], (int(match[3]), int(match[4])) if match[3] else None, int(match[2]))
    return None
