"""Trying again, under a tighter plan, when the card runs out of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from onecard.runtime.out_of_memory import OutOfMemory, is_out_of_memory

T = TypeVar("T")


def retried(attempt: Callable[[], T], tighten: Callable[[], bool] | None) -> T:
    """Call `attempt` until it has the memory.

    `tighten` takes back what a failed attempt did, and returns whether the next needs less. If not, there is still one
    more, since emptying the cache or another program's leaving may be enough. Without it, the first failure stands.
    """
    spare_attempts = 1
    while True:
        try:
            return attempt()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            message = str(error)  # the error itself holds the failed attempt's tensors
        gc.collect()
        if tighten is None or (not tighten() and (spare_attempts := spare_attempts - 1) < 0):
            raise OutOfMemory(message)
        torch.cuda.empty_cache()  # libraries that allocate by themselves cannot take from it
