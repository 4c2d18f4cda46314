"""The time model: a card's rates, and the seconds that counted work takes at them.

    card's time = arithmetic / its rate + traffic / bandwidth + a gap for each kernel + copies / the link's rate

unless the host takes longer to launch the kernels. docs/time.md gives the fit and its error.
"""

from dataclasses import dataclass

from onecard.planner.work import Work

# The shares of a card's peak rates that training reaches, as `tools/fit_time_model.py` finds them.
ARITHMETIC_SHARE = 0.97
BANDWIDTH_SHARE = 0.95
# Assumed, since the published timings are of batches too large to show them.
KERNEL_GAP = 5e-6  # seconds in which a kernel starts and drains
COMPILE_SECONDS, LOAD_SECONDS = 1.0, 0.05  # for a fused step: the first time, and from the disk
_LAUNCHES_IN_A_RECORDING = 4  # that the host makes in the time in which it records one, as measured on the stand-in
COPY_DRAG = 0.1  # the share of a copy's time that overlapping does not hide


@dataclass(frozen=True)
class Rates:
    """A card's peaks, each second, as its maker states them."""

    fp32: float  # FLOPs
    half: float  # FLOPs, summed in fp32
    bandwidth: float  # bytes
    link: float  # bytes to or from pinned RAM
    recording: float = 100e-6  # the host's seconds for each operation that it records. `device/host.py` times it.

    @property
    def launch(self) -> float:
        """The host's seconds for each kernel. They hide behind the kernels if those take longer."""
        return self.recording / _LAUNCHES_IN_A_RECORDING

    def seconds(self, work: Work) -> float:
        """Return the time that some work takes on the card, or on the host if launching it takes longer."""
        arithmetic = work.half_flops / self.half + work.full_flops / self.fp32
        on_card = arithmetic / ARITHMETIC_SHARE + work.traffic / self.bandwidth / BANDWIDTH_SHARE
        return max(on_card + work.launches * KERNEL_GAP + work.copied / self.link, work.launches * self.launch)


A_CARD = Rates(12.737536e12, 25.475072e12, 360e9, 12e9)  # an RTX 3060 on a PCIe 3.0 board
A_CPU = Rates(1e11, 1e11, 2e10, 1e10)  # assumed. Beside its arithmetic, copying is far cheaper than on a card.
