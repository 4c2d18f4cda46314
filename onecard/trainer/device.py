"""Choosing the device and the precision."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from onecard.device.budgets import cap_allocator
from onecard.device.cards import named_card, native_precision, precision_for
from onecard.device.precision import Precision
from onecard.device.reserving import start_cublas, use_expandable_segments
from onecard.messages import UserError, require
from onecard.step.settings import MemoryConfig
from onecard.trainer.wheels import notice_idle_amd_card, require_kernels_for, require_no_idle_card
from onecard.trainer.world import SINGLE_PROCESS, World


def open_device(setting: str, world: World = SINGLE_PROCESS, cudnn_benchmark: bool = False) -> torch.device:
    """Return the device that `device=` means for this process: checked, made current, and capped at what is free."""
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", setting) is not None, "device", setting, "auto, cpu, cuda or cuda:N")
    if setting == "cpu":
        return torch.device("cpu")
    use_expandable_segments()
    if not torch.cuda.is_available():
        require_no_idle_card()
        notice_idle_amd_card()
        require(setting == "auto", "device", setting, "cpu or auto, since no NVIDIA card was found")
        return torch.device("cpu")

    named = setting.partition(":")[2]
    require(
        not named or world.local_size == 1, "device", setting, "auto or cuda, since each process takes its own card"
    )
    index = int(named or world.local_rank)
    cards = torch.cuda.device_count()
    if max(index + 1, world.local_size) > cards:
        raise UserError(f"This machine has {cards} CUDA device(s). Lower device=cuda:N or torchrun's --nproc-per-node.")
    device = torch.device("cuda", index)
    require_kernels_for(device)
    torch.cuda.set_device(device)
    # TF32 would make fp32 convolutions coarser on RTX 30 and later than they were in the published runs.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = cudnn_benchmark
    cap_allocator(device)
    start_cublas(device)
    return device


def choose_precision(setting: str, device: torch.device, world: World) -> Precision:
    """Resolve `memory.precision`. With unlike cards, the oldest decides for all."""
    native = min(world.gather(native_precision(device)), key=lambda each: ("fp32", "fp16", "bf16").index(each.name))
    return precision_for(setting, device, native)


def planned_precision(memory: MemoryConfig, device: torch.device) -> Precision:
    """Resolve `memory.precision` for a command that only plans. A named card has its own."""
    if card := named_card(memory.card):
        return card.precision if memory.precision == "auto" else Precision(memory.precision)
    return choose_precision(memory.precision, device, SINGLE_PROCESS)


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Hide what exists by now from the garbage collector, which would go through all of it every few steps."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def device_name(device: torch.device) -> str:
    """Return a device's name for messages."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def peak_memory(device: torch.device) -> int:
    """Return the measured peak in bytes: of the card's tensors, or on the CPU of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
