"""Choosing the device and the precision."""

import os
import platform
import re
import sys

import psutil
import torch

from onecard.config.schema import require
from onecard.engine.wheels import require_kernels_for, require_no_idle_card
from onecard.engine.world import World
from onecard.memory.precision import Precision, native_precision
from onecard.messages import UserError, notice


def open_device(setting: str, world: World) -> torch.device:
    """The device that `device=` means for this process, checked and made current."""
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", setting) is not None, "device", setting, "auto, cpu, cuda or cuda:N")
    if setting == "cpu":
        return torch.device("cpu")
    _curb_fragmentation()
    if not torch.cuda.is_available():
        require_no_idle_card()
        require(setting == "auto", "device", setting, "cpu or auto, since no NVIDIA card was found")
        return torch.device("cpu")

    named = setting.partition(":")[2]
    require(
        not named or world.local_size == 1, "device", setting, "auto or cuda, since each process takes its own card"
    )
    index, cards = int(named or world.local_rank), torch.cuda.device_count()
    if max(index + 1, world.local_size) > cards:
        raise UserError(f"This machine has {cards} CUDA device(s). Lower device=cuda:N or torchrun's --nproc-per-node.")
    device = torch.device("cuda", index)
    require_kernels_for(device)
    torch.cuda.set_device(device)
    # TF32 would make fp32 convolutions coarser on RTX 30 and later than they were in the published runs.
    torch.backends.cudnn.allow_tf32 = False
    return device


def _curb_fragmentation() -> None:
    """Must precede CUDA's first allocation. The setting is ignored on Windows and has crashed under WSL."""
    native_linux = sys.platform == "linux" and "microsoft" not in platform.release().lower()
    if native_linux and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def choose_precision(setting: str, device: torch.device, world: World) -> Precision:
    """With unlike cards, the oldest decides for all."""
    capability = min(world.gather(torch.cuda.get_device_capability(device))) if device.type == "cuda" else None
    native = native_precision(capability)
    if setting == "auto":
        return native
    if setting == "bf16" and capability and native.name != "bf16":
        notice(f"This card only emulates bf16, which is slow. memory.precision=auto would use {native.name}.")
    if setting == "fp16" and not capability:
        notice("fp16 convolutions are very slow on most CPUs. memory.precision=auto would use fp32.")
    return Precision(setting)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def peak_memory(device: torch.device) -> int:
    """Measured bytes: the card's tensors, or on the CPU the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
