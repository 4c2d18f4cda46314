"""Getting a plan's fused kernels. Equal instructions share one, which is compiled once, checked, and kept on disk."""

import functools
import gc
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from tqdm import tqdm

from onecard._torch import no_modes, whole_dispatcher
from onecard.device import cache
from onecard.messages import UserError, log
from onecard.planner.rates import COMPILE_SECONDS, LOAD_SECONDS
from onecard.runtime import inductor
from onecard.runtime.fused import FusedFunction, Numbers

_MOST_THREADS = 8  # each may start a compiler of some hundred MB
_COMPARED, _TOLERANCE, _MOST_WRONG = 2**16, 0.03, 0.02  # elements, a relative error, and a share of those elements
_BIAS_IN_EPS, _LEAST_BIAS, _STANDARD_ERRORS = 1 / 32, 1e-5, 6  # what a mean relative error may be
_ENOUGH_FOR_A_MEAN = 32  # elements. A single sum of noise may be off by far more, since its terms cancel.
_APART = 16 * 37  # elements, which keeps their alignment and is no multiple of a usual number of channels
_built: dict[str, inductor.Built] = {}


class CannotCompile(UserError):
    """Inductor is missing something, has failed, or has made a wrong kernel."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"memory.compile=true cannot be met: {reason}. With memory.compile=auto it runs unfused.")
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.reason,)


class Compilation:
    """The kernels that some fused functions, all on one device, still need."""

    def __init__(self, functions: Sequence[FusedFunction], numbers: Numbers) -> None:
        target = repr(inductor.target_of(functions[0].device)) if functions else ""
        self._keys = {function: target + function.key(numbers) for function in functions}
        self.numbers = {entry: numbers[entry] for function in functions for entry in function.entries if numbers[entry]}
        self._missing = {key: function for function, key in self._keys.items() if key not in _built}
        self._entries = {key: cache.Entry("kernels", key) for key in self._missing}
        self._stored = {key: entry.read() for key, entry in self._entries.items()}
        self.seconds = sum(LOAD_SECONDS if source else COMPILE_SECONDS for source in self._stored.values())  # estimated

    def run(self) -> None:
        """Give each function its kernel.

        Raises:
            CannotCompile: Inductor failed, or a kernel gave wrong results.
        """
        # Tracing must not be seen by the user's modes, nor by autocast or autograd. It may begin inside a join.
        with no_modes(), whole_dispatcher(), torch.inference_mode(False), torch.no_grad():
            for afresh in (False, True) if self._missing else ():
                was_there = (cache.folder() / "inductor").exists()
                try:
                    with inductor.own_folder(afresh), inductor.settings():
                        self._build({} if afresh else self._stored)
                    break
                except Exception as error:
                    if afresh or not was_there:  # otherwise damaged files may be the cause
                        raise CannotCompile(_reason(error)) from error
        for function, key in self._keys.items():
            function.built = _built[key]

    def _build(self, stored: dict[str, bytes | None]) -> None:
        """Make the missing kernels.

        This thread writes the code, since Inductor is not made for several, while others wait for the compilers.
        """
        began = time.monotonic()
        new = [key for key in self._missing if not stored.get(key)]
        if new:
            log.info(f"Compiling {len(new)} fused kernel(s), which are then kept in {cache.folder()}.")
        is_shown = bool(new) and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        sources, jobs = {}, {}
        with (
            _without_automatic_collection(),
            tqdm(desc="Compiling", total=len(self._missing), leave=False, disable=not is_shown) as bar,
            ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads,
        ):
            try:
                for key, function in self._missing.items():
                    sources[key] = (stored.get(key) or b"").decode() or function.source()
                    jobs[key] = job = threads.submit(inductor.built, sources[key])
                    job.add_done_callback(lambda _: bar.update())
                    gc.collect(1)
                    if len(jobs) == 1:  # it sets up what all share, and fails at once if no compiler works
                        job.result()
                kernels = {key: job.result() for key, job in jobs.items()}
            finally:
                threads.shutdown(cancel_futures=True)
        for key in new:
            with suppress(torch.OutOfMemoryError):  # it is then checked at the next start
                if (function := self._missing[key]).device.type == "cuda":  # the tests run the CPU's kernels
                    function.built = kernels[key]
                    _check(function)
                self._entries[key].write(sources[key].encode())
        _built.update(kernels)
        if new:
            log.info(f"Compiled in {time.monotonic() - began:.0f} s.")


def _reason(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    line = next((each for each in lines if "error: " in each), "".join(lines[:1]))  # a compiler's own, if it has one
    return f"Inductor failed with {type(error).__name__}: {line[-200:].rstrip('.')}"


@contextmanager
def _without_automatic_collection() -> Iterator[None]:
    """Turn the garbage collector off meanwhile.

    Python 3.11's `ast.parse`, which Triton calls, fails if a collection lets another thread parse meanwhile.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check(function: FusedFunction) -> None:
    """Compare a new kernel with its parts on noise."""
    generator = torch.Generator(function.device).manual_seed(0)

    @functools.cache
    def memory(dtype: torch.dtype) -> Tensor:
        """All inputs lie in it, each a little further on, since the card may be nearly full."""
        length = max(each.offset + each.span for each in function.inputs if each.dtype == dtype)
        made = torch.empty(length + _APART * len(function.inputs), dtype=dtype, device=function.device)
        return made.normal_(generator=generator) if dtype.is_floating_point else made.bernoulli_(generator=generator)

    def some_of(result: Tensor) -> Tensor:
        if result.numel() <= _COMPARED:
            return result.flatten().double()
        places = torch.randint(result.numel(), [_COMPARED], generator=generator.manual_seed(0), device=result.device)
        return result.take(places).double()

    inputs = [
        memory(like.dtype).as_strided(like.shape, like.stride, like.offset + _APART * place)
        for place, like in enumerate(function.inputs)
    ]
    specs = *function.inputs, *function.outputs
    eps = max((torch.finfo(each.dtype).eps for each in specs if each.dtype.is_floating_point), default=0)
    actual = list(map(some_of, function.launch(list(inputs))))
    for ours, expected in zip(actual, map(some_of, function.unfused(inputs, function.operands)), strict=True):
        if differs(ours, expected, eps):
            raise ArithmeticError(
                f"its kernel for {', '.join(part.name for part in function.instruction.parts)} is wrong"
            )


def differs(actual: Tensor, expected: Tensor, eps: float) -> bool:
    """Return whether two vectors differ by more than rounding to a precision of `eps` explains.

    Rounding may tip a few elements over a threshold. But it errs both ways, so even a small error that keeps its sign
    is a fault, such as a factor that was itself rounded.
    """
    typical = expected.abs().nan_to_num(0, 0).quantile(0.75).item()
    is_wrong = ~actual.isclose(expected, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)
    errors = (actual / expected - 1).nan_to_num(0, 0, 0).clamp(-_TOLERANCE, _TOLERANCE)
    by_chance = (_STANDARD_ERRORS * errors.std(correction=0) + eps) / len(errors) ** 0.5
    is_biased = errors.mean().abs() > max(_BIAS_IN_EPS * eps, _LEAST_BIAS) + by_chance
    is_biased &= len(errors) >= _ENOUGH_FOR_A_MEAN
    return bool(is_biased | (is_wrong.double().mean() > _MOST_WRONG))
