"""Having Inductor write and build the code for a function of tensors. No other module calls into it.

Dynamo and AOTAutograd are left out. The function is pure and its shapes are known, and their guards and wrappers would
cost more at each call than a small kernel takes. Importing Inductor takes seconds, so that waits until it is needed.
"""

import os
import shutil
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock
from torch import Tensor

from onecard._torch import FakeTensorMode, compiler_module, is_alias
from onecard.capture.specs import TensorSpec
from onecard.device import cache

Built = Callable[[list[Tensor]], Sequence[Tensor]]  # it empties the list
_SETTINGS = {
    "emulate_precision_casts": True,  # round after each operation as the unfused step does, wherever it is computed
    "triton.autotune_pointwise": False,  # trials would wait for the card, and take memory that no plan has counted
    "deterministic": True,  # likewise for sums, whose order such trials would choose
    # The planner has chosen what is stored, and what shares a kernel.
    **dict.fromkeys(("realize_reads_threshold", "realize_acc_reads_threshold", "realize_opcount_threshold"), 1000),
    "aggressive_fusion": True,
    "comprehensive_padding": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "cpp.dynamic_threads": True,
    "compile_threads": 1,  # or it would start a process for each core, in RAM that offloading needs
}
_MOST_BINARIES = 4096  # beyond which all go. Those that are still used are then built again from their sources.
_BINARIES = (".so", ".pyd", ".cubin", ".hsaco")


def why_not(device: torch.device) -> str | None:
    """Return what Inductor lacks on this machine, as far as that can be told without trying."""
    if device.type == "cpu":
        name = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
        if not shutil.which(name):
            return f"the C++ compiler {name} was not found"
    elif not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs an RTX 30 card or a later one"
    elif not find_spec("triton"):
        return f"the package {'triton-windows' if sys.platform == 'win32' else 'triton'} is not installed"
    elif sys.platform != "win32" and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        return "no C compiler was found (gcc or clang)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed (python3-dev)"
    return None


def target_of(device: torch.device) -> object:
    """Return all that generated code depends on beside its function."""
    if device.type == "cpu":
        return _SETTINGS, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    import triton  # type: ignore[import-untyped]

    card = torch.cuda.get_device_properties(device)
    return _SETTINGS, device.index, card.name, card.multi_processor_count, triton.__version__


def settings() -> AbstractContextManager[Any]:
    """Apply ours. In some versions of torch that holds for one thread, and in others for all, so every thread does."""
    return compiler_module("inductor.config").patch(_SETTINGS)


def source_of(
    function: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> str:
    """Return a Python module whose `call` computes the function, with results of the strides of `outputs`."""
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    debug, decomposition, graph, virtualized = (
        compiler_module(f"inductor.{name}") for name in ("debug", "decomposition", "graph", "virtualized")
    )

    def in_new_memory(*tensors: Tensor) -> tuple[Tensor, ...]:
        found = [*tensors]
        for result in pure(*tensors):
            found.append(result.clone() if any(is_alias(result, each) for each in found) else result)
        return tuple(found[len(tensors) :])

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with settings():
        with mode:
            memories = (torch.empty(each.offset + each.span, dtype=each.dtype, device=each.device) for each in inputs)
            fakes = [
                x.as_strided(each.shape, each.stride, each.offset) for x, each in zip(memories, inputs, strict=True)
            ]
            pure = make_fx(torch.func.functionalize(lambda *tensors: function(list(tensors))))(*fakes)
            module = make_fx(in_new_memory, decomposition.select_decomp_table())(*fakes)
        module.graph.eliminate_dead_code()
        module.graph.output_node().meta |= {
            "user_visible_output_idxs": list(range(len(outputs))),
            "original_output_strides": [each.stride for each in outputs],
        }
        with virtualized.V.set_fake_mode(mode), debug.DebugContext():
            lowering = graph.GraphLowering(module, fakes, mode.shape_env, is_inference=True, layout_opt=False)
            with virtualized.V.set_graph_handler(lowering):
                lowering.run(*fakes)
                return lowering.codegen()[0].value


def built(source: str) -> Built:
    """Compile a module's kernels, or load them from disk. Threads may do so at once."""
    with settings():
        return compiler_module("inductor.codecache").PyCodeCache.load(source).call


@contextmanager
def own_folder(afresh: bool = False) -> Iterator[None]:
    """Keep what is built meanwhile in our cache, since Inductor's own is in a folder that a restart empties."""
    with suppress(OSError):
        cache.folder().mkdir(parents=True, exist_ok=True)
    if " " in str(cache.folder()) or not os.access(cache.folder(), os.W_OK):  # it gives compilers unquoted paths
        yield
        return
    with FileLock(cache.folder() / "inductor.lock"):  # another process may be writing what this one checks
        yield from _in_own_folder(afresh)


def _in_own_folder(afresh: bool) -> Iterator[None]:
    folder, listing = cache.folder() / "inductor", cache.Entry("inductor", "binaries")
    listed = [line.split(" ", 1) for line in (listing.read() or b"").decode().splitlines()]
    afresh |= len(listed) > _MOST_BINARIES or (listing.path.exists() and not listed)
    # Loading a library that has been cut short would end the process.
    if afresh or any(_checksum(folder / name) not in (checksum, None) for checksum, name in listed):
        shutil.rmtree(folder, ignore_errors=True)
        _checksums.clear()
    with patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton")):
        yield
    files = (file for file in folder.rglob("*") if file.suffix in _BINARIES)
    listing.write("\n".join(f"{_checksum(file)} {file.relative_to(folder)}" for file in files).encode())


_checksums: dict[Any, str] = {}


def _checksum(file: Path) -> str | None:
    try:
        key = file, (status := file.stat()).st_size, status.st_mtime_ns
        return _checksums.get(key) or _checksums.setdefault(key, str(zlib.crc32(file.read_bytes())))
    except OSError:
        return None
