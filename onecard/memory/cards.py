"""How many bytes of tensors a card can hold, and how many may be parked in RAM."""

import re

import numpy as np
import psutil
import torch

from onecard.messages import UserError

GIB = 2**30
# The size on the box in GB -> GiB for tensors: the lowest total that such cards report, less 0.5 GiB for
# the CUDA context, less a tenth for cuDNN's workspace and fragmentation.
_BUDGETS = {0: -0.45, 4: 2.8, 6: 4.6, 8: 6.4, 11: 9.0, 12: 10.0}
USABLE = 0.9  # of what the allocator may have, for tensors
_HOST_RESERVE = 2 * GIB  # for each process's batches and loader workers
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([gm])(?:i?b)?)?", re.IGNORECASE)


def parse_gigabytes(text: str, key: str, words: str) -> float:
    """Read `8GB`, `8 gb`, `8G`, `8GiB`, `8` or `8192MB`. Memory is sold in powers of two, so GB means GiB."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UserError(f"{key}={text} is not valid: it must be {words} or a size such as 8GB.")
    return float(match[1]) / (1024 if (match[2] or "").lower() == "m" else 1)


def tensor_budget(card: str, device: torch.device, sharers: int = 1) -> int | None:
    """The bytes that `memory.card` allows, or None for `min`. What is free is split among `sharers` processes."""
    word = card.strip().lower()
    if word == "min":
        return None
    if word == "auto":
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        return int(USABLE * free / sharers)
    size = parse_gigabytes(card, "memory.card", "auto, min")
    largest = max(_BUDGETS)
    if size > largest:
        return int(size * _BUDGETS[largest] / largest * GIB)
    return max(0, int(np.interp(size, list(_BUDGETS), list(_BUDGETS.values())) * GIB))


def host_budget(host: str, sharers: int = 1) -> int:
    """The bytes that each of this machine's `sharers` processes may park in RAM."""
    if host.strip().lower() == "auto":
        return max(0, psutil.virtual_memory().available // sharers - _HOST_RESERVE)
    return int(parse_gigabytes(host, "memory.host", "auto") * GIB / sharers)
