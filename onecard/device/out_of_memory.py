"""Telling that a card ran out of memory, which PyTorch and its libraries say in several ways."""

import re

from onecard.messages import UserError

_SPELLINGS = re.compile(
    r"out of memory"  # the allocator, and the driver through AcceleratorError
    r"|_ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN, cuFFT and cuSOLVER, for their own handles
    r"|(CUBLAS|CUDNN)_STATUS_NOT_INITIALIZED"  # the first two again, when a full card cannot load them
    r"|unable to find an engine to execute this computation"  # cuDNN, when no engine's workspace fits
    r"|unable to find a valid cuDNN algorithm",  # likewise through its older interface
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that the card ran out of memory.

    This module does without torch, so that the command line need not wait for it.
    """
    is_named_so = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, RuntimeError) and (is_named_so or _SPELLINGS.search(str(error)) is not None)


class OutOfMemory(UserError):
    """No tighter plan is left to try."""

    def __init__(self, message: str) -> None:
        first_line = message.strip().partition("\n")[0]
        super().__init__(
            f"The card ran out of memory. {first_line}\nClose what else is using it, name a smaller memory.card for "
            "training, or scale large images down with data.resize."
        )
