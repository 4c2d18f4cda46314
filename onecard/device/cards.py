"""What `memory.card` names: a size, and for the usual cards their number formats and rates too."""

import difflib
import platform
import re
from dataclasses import astuple, dataclass, replace

import torch

from onecard.device import host
from onecard.device.cache import kept
from onecard.device.measuring import measured_rates
from onecard.device.precision import Precision
from onecard.messages import UserError, notice
from onecard.planner.rates import A_CARD, Rates

GIB = 2**30
_LARGEST_SIZE = 512  # GB. More is a model's number without its letters, as in 3060.
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([gm])(?:i?b)?)?", re.IGNORECASE)
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX ?\d|\bT\d{3,4}\b")  # among cards of capability 7.5: not the T4
_AMD_WITH_BF16 = re.compile(r"gfx(908|90a|9[45]\w|1[1-9]\w\w)\b")  # CDNA, and RDNA 3 and later
_LANE_RATE = 0.75e9  # bytes a second that a PCIe 3.0 lane carries in practice. Each generation doubles it.

# The makers' figures: GB, CUDA cores, boost MHz, GB/s, PCIe generation and lanes. A series gives
# its precision, and how many times faster than fp32 its tensor cores are when they sum in fp32.
_SERIES = {
    ("fp32", 1): {
        "gtx1050ti": (4, 768, 1392, 112, 3, 16),
        "gtx1060": (6, 1280, 1708, 192, 3, 16),
        "gtx1060-3gb": (3, 1152, 1708, 192, 3, 16),
        "gtx1070": (8, 1920, 1683, 256, 3, 16),
        "gtx1070ti": (8, 2432, 1683, 256, 3, 16),
        "gtx1080": (8, 2560, 1733, 320, 3, 16),
        "gtx1080ti": (11, 3584, 1582, 484, 3, 16),
        "titanxp": (12, 3840, 1582, 548, 3, 16),
        "gtx1650": (4, 896, 1665, 128, 3, 16),
        "gtx1650super": (4, 1280, 1725, 192, 3, 16),
        "gtx1660": (6, 1408, 1785, 192, 3, 16),
        "gtx1660super": (6, 1408, 1785, 336, 3, 16),
        "gtx1660ti": (6, 1536, 1770, 288, 3, 16),
    },
    ("fp16", 4): {
        "rtx2060": (6, 1920, 1680, 336, 3, 16),
        "rtx2060-12gb": (12, 2176, 1650, 336, 3, 16),
        "rtx2060super": (8, 2176, 1650, 448, 3, 16),
        "rtx2070": (8, 2304, 1620, 448, 3, 16),
        "rtx2070super": (8, 2560, 1770, 448, 3, 16),
        "rtx2080": (8, 2944, 1710, 448, 3, 16),
        "rtx2080super": (8, 3072, 1815, 496, 3, 16),
        "rtx2080ti": (11, 4352, 1545, 616, 3, 16),
    },
    # Error correction takes one of its 16 GB. Its 70 W sustain about 24 TFLOP/s in half precision, not the maker's 65.
    ("fp16", 3): {"t4": (15, 2560, 1590, 320, 3, 16)},
    ("bf16", 2): {
        "rtx3050": (8, 2560, 1777, 224, 4, 8),
        "rtx3050-6gb": (6, 2304, 1470, 168, 4, 8),
        "rtx3050laptop": (4, 2048, 1343, 192, 4, 8),
        "rtx3060": (12, 3584, 1777, 360, 4, 16),
        "rtx3060-8gb": (8, 3584, 1777, 240, 4, 16),
        "rtx3060laptop": (6, 3840, 1425, 336, 4, 16),
        "rtx3060ti": (8, 4864, 1665, 448, 4, 16),
        "rtx3070": (8, 5888, 1725, 448, 4, 16),
        "rtx3070ti": (8, 6144, 1770, 608, 4, 16),
        "rtx3080": (10, 8704, 1710, 760, 4, 16),
        "rtx3080-12gb": (12, 8960, 1710, 912, 4, 16),
        "rtx3080ti": (12, 10240, 1665, 912, 4, 16),
        "rtx3090": (24, 10496, 1695, 936, 4, 16),
        "rtx3090ti": (24, 10752, 1860, 1008, 4, 16),
        "rtx4060": (8, 3072, 2460, 272, 4, 8),
        "rtx4060laptop": (8, 3072, 1890, 256, 4, 8),
        "rtx4060ti": (8, 4352, 2535, 288, 4, 8),
        "rtx4060ti-16gb": (16, 4352, 2535, 288, 4, 8),
        "rtx4070": (12, 5888, 2475, 504, 4, 16),
        "rtx4070super": (12, 7168, 2475, 504, 4, 16),
        "rtx4070ti": (12, 7680, 2610, 504, 4, 16),
        "rtx4070tisuper": (16, 8448, 2610, 672, 4, 16),
        "rtx4080": (16, 9728, 2505, 717, 4, 16),
        "rtx4080super": (16, 10240, 2550, 736, 4, 16),
        "rtx4090": (24, 16384, 2520, 1008, 4, 16),
        "rtx5050": (8, 2560, 2572, 320, 5, 8),
        "rtx5060": (8, 3840, 2497, 448, 5, 8),
        "rtx5060ti": (8, 4608, 2572, 448, 5, 8),
        "rtx5060ti-16gb": (16, 4608, 2572, 448, 5, 8),
        "rtx5070": (12, 6144, 2512, 672, 5, 16),
        "rtx5070ti": (16, 8960, 2452, 896, 5, 16),
        "rtx5080": (16, 10752, 2617, 960, 5, 16),
        "rtx5090": (32, 21760, 2407, 1792, 5, 16),
    },
}


@dataclass(frozen=True)
class Card:
    """What a plan needs to know of a card."""

    name: str
    gigabytes: float
    precision: Precision  # what `memory.precision=auto` means on it
    rates: Rates
    is_assumed: bool = False  # because there is neither a name nor a GPU


CARDS = {
    name: Card(
        name.partition("-")[0],
        size,
        Precision(precision),
        Rates(
            2e6 * cores * clock, 2e6 * cores * clock * speedup, 1e9 * bandwidth, _LANE_RATE * lanes * 2 ** (pcie - 3)
        ),
    )
    for (precision, speedup), series in _SERIES.items()
    for name, (size, cores, clock, bandwidth, pcie, lanes) in series.items()
}
TYPICAL = replace(CARDS["rtx3060"], rates=A_CARD, is_assumed=True)


def parse_gigabytes(text: str, key: str, words: str) -> float:
    """Read `8GB`, `8 gb`, `8G`, `8GiB`, `8` or `8192MB`. Memory is sold in powers of two, so GB means GiB."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UserError(f"{key}={text} is not valid: it must be {words} or a size such as 8GB.")
    return float(match[1]) / (1024 if (match[2] or "").lower() == "m" else 1)


def named_card(setting: str) -> Card | None:
    """Read `rtx3060`, `GeForce RTX 3060 Ti` or, for another size of one, `rtx4060ti-16GB`. None if it is no name."""
    text = setting.strip().lower()
    if text in ("auto", "min"):
        return None
    if (size := _SIZE.fullmatch(text)) and (size[2] or float(size[1]) <= _LARGEST_SIZE):
        return None
    name, gigabytes = re.fullmatch(r"(.*?)(?:[\s_-]+(\d+)\s*gb)?", text, re.DOTALL).groups()  # type: ignore[union-attr]
    form = "laptop" if re.search("laptop|mobile", name) else ""
    name = re.sub(r"nvidia|geforce|tesla|laptop|mobile|gpu|[\s_,-]", "", name) + form
    if name not in CARDS:
        close = difflib.get_close_matches(name, CARDS, n=1)
        hint = f"The nearest name is {close[0]}." if close else f"The names are {', '.join(CARDS)}."
        raise UserError(
            f"memory.card={setting} is not valid: it must be auto, min, a size such as 8GB, or a card. {hint}"
        )
    # Another size is mostly another chip or bus, and some sizes exist only in laptops.
    for card in (CARDS.get(key) for key in (name, f"{name}-{gigabytes}gb", f"{name}laptop")):
        if card and (not gigabytes or card.gigabytes == float(gigabytes)):
            return card
    notice(f"No {name} of {gigabytes} GB is known, so times are those of the one with {CARDS[name].gigabytes} GB.")
    return replace(CARDS[name], gigabytes=float(gigabytes))


def native_precision(device: torch.device) -> Precision:
    """Return what `memory.precision=auto` means on a device: half only where it is quick and sound.

    `torch.cuda.is_bf16_supported()` is no guide, since it counts emulation. Nor is the capability alone: GTX 16, MX
    and T400 to T2000 cards report 7.5 without tensor cores, and their owners see NaNs in fp16.
    AMD's cards report capabilities of another meaning, so their architecture is asked for.
    """
    if device.type == "cuda" and torch.version.hip:
        has_bf16 = _AMD_WITH_BF16.match(torch.cuda.get_device_properties(device).gcnArchName)
        return Precision("bf16" if has_bf16 else "fp32")
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if capability >= (8, 0):
        return Precision("bf16")
    has_tensor_cores = capability >= (7, 0) and not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device))
    return Precision("fp16" if has_tensor_cores else "fp32")


def card_for(setting: str, device: torch.device) -> Card:
    """Return the card to plan for, in this host: the named one, or else the GPU at hand, or else a typical one."""
    card = named_card(setting) or (_measured_card(device) if device.type == "cuda" else TYPICAL)
    return replace(card, rates=replace(card.rates, recording=host.recording_seconds()))


def _measured_card(device: torch.device) -> Card:
    name, precision = torch.cuda.get_device_name(device), native_precision(device)
    size = torch.cuda.get_device_properties(device).total_memory / GIB

    def measure() -> tuple[float, ...]:
        rates = measured_rates(device, precision.half)
        torch.cuda.empty_cache()
        return astuple(rates)

    # Rates that differed a little at each start would lead to other plans, and those to compiling again.
    return Card(name, size, precision, Rates(*kept("cards", (name, size, device.index, platform.node()), measure)))


def precision_for(setting: str, device: torch.device, native: Precision) -> Precision:
    """Return what `memory.precision` means, with a notice if the device is poor at it. `auto` means `native`."""
    if setting == "auto":
        return native
    if device.type == "cpu" and setting == "fp16":
        notice("fp16 convolutions are very slow on most CPUs. memory.precision=auto would use fp32.")
    elif device.type == "cuda" and setting == "bf16" and native.name != "bf16":
        notice(f"This card only emulates bf16, which is slow. memory.precision=auto would use {native.name}.")
    elif device.type == "cuda" and setting == "fp16" and not native.is_half:
        notice(
            "This card has no tensor cores, so fp16 is slow and may give NaNs. memory.precision=auto would use fp32."
        )
    return Precision(setting)
