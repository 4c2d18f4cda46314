"""Fused kernels at sizes for which Triton's interpreter is too slow.

Each is compiled and launched, and its values are then computed from its parts. So this tries all that surrounds a
kernel, and not its code.
"""

from tests.card.driver import library as driver
from tests.card.values import VALUES, report_access


def install():
    from onecard.runtime.fused import FusedFunction

    launch = FusedFunction.launch

    def launch_and_compute(function, tensors):
        driver.standin_wrapped(True)
        results = launch(function, list(tensors))
        driver.standin_wrapped(False)
        report_access("a fused kernel", tensors, results)
        if VALUES:
            for result, value in zip(results, function.unfused(tensors, function.operands), strict=True):
                result.copy_(value)
        return results

    FusedFunction.launch = launch_and_compute
