"""The stand-in driver's own interface. It can only be imported in a process that runs on the stand-in."""

import ctypes

from tests.card.launch import LIBRARY


class Counters(ctypes.Structure):
    """What the driver has counted since the process began, and its two limits. Sizes are in bytes."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            *("launches", "waits", "to_card", "to_host", "used", "pinned", "races"),
            "uncomputed",  # launches whose results nobody has computed
            *("total", "most_pinned"),
        )
    )


library = ctypes.CDLL(LIBRARY)
library.standin_counters.restype = ctypes.POINTER(Counters)
library.standin_access.argtypes = ctypes.c_long, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_char_p
library.standin_timeline.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_double
counters = library.standin_counters().contents  # live, and writable
