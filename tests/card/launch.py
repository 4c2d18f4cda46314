"""Building the stand-in driver, and the environment in which a process finds it. It does not import torch."""

import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from filelock import FileLock

MODES = "values", "parts", "races", "dry"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = [PACKAGES / each / "include" for each in ("nvidia/cu13", "nvidia/cudnn", "triton/backends/nvidia")]
SOURCES = [HERE / "driver.cpp", HERE / "cudnn.cpp"]
LIBRARY = "libcuda.so.1"
# The real libraries answer these without a card.
REAL = re.compile(r"cudaGetError|cudnnGet(Version|Property|CudartVersion|(Last)?ErrorString)|cublasLtGetVersion")
KERNELS = re.compile(
    r"cublas\w*(gemm|Gemm|gemv|dot|Dot|LtMatmul$)|cudnn(BackendExecute|BatchNormalization|RNN|SpatialTf|CTCLoss)"
)


def why_not():
    """Return what this machine lacks, or None."""
    if sys.platform != "linux":
        return "needs Linux"
    if missing := [tool for tool in ("g++", "gcc", "nm") if not shutil.which(tool)]:
        return f"needs {missing[0]}"
    # The headers stay behind when pip replaces torch with another build.
    if not all(folder.is_dir() for folder in HEADERS) or not _cuda_of_torch().startswith("13."):
        return "needs the default build of torch, which is for CUDA 13"
    return None


def _cuda_of_torch():
    return runpy.run_path(str(PACKAGES / "torch/version.py"))["cuda"] or ""


def environment(mode="values", mib=12288, capability=86):
    """Return the variables that put a new process on the stand-in."""
    folder = built()

    def ahead(name, *paths):
        return os.pathsep.join(dict.fromkeys(filter(None, [*map(str, paths), *os.getenv(name, "").split(os.pathsep)])))

    return {
        "LD_PRELOAD": ahead("LD_PRELOAD", LIBRARY),  # by its name, since this list cannot hold a path with spaces
        "LD_LIBRARY_PATH": ahead("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": ahead("PYTHONPATH", HERE / "site", ROOT),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": str(int(mode == "values")),
        "STANDIN_MODE": mode,
        "STANDIN_MIB": str(mib),
        "STANDIN_CAPABILITY": str(capability),
        "STANDIN_VALUES": str(int(mode in ("values", "parts"))),
        "STANDIN_RACES": str(int(mode != "dry")),
        # What is found here must not be taken for a real card's, or for another mode's.
        "ONECARD_CACHE": str(Path(os.getenv("ONECARD_CACHE", folder), f"stand-in-{mode}")),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / f"inductor-{mode}"),
    }


@cache
def built():
    """Return the folder with the driver, which is built once for each version of it and of torch."""
    libraries = sorted((PACKAGES / "torch/lib").glob("lib*cuda*.so"))
    inputs = [file.read_bytes() for file in (*SOURCES, Path(__file__), PACKAGES / "torch/version.py")]
    folder = ROOT / ".stand-in" / hashlib.sha256(b"".join(inputs)).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so").exists():
            (folder / "stubs.c").write_text(_stubs(libraries), encoding="utf-8")
            _output("gcc", "-O1", "-fPIC", "-c", folder / "stubs.c", "-o", folder / "stubs.o")
            flags = "-O2", "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *(f"-I{x}" for x in HEADERS)
            _output("g++", *flags, *SOURCES, folder / "stubs.o", "-o", folder / LIBRARY)
            for name in ("libnvidia-ml.so.1", "libcuda.so"):
                (folder / name).unlink(missing_ok=True)
                (folder / name).symlink_to(LIBRARY)
    return folder


def _stubs(libraries):
    """Return C source with an empty function for each that torch may call and that our sources leave out."""
    wanted = _output("nm", "-D", "--undefined-only", *libraries)
    for header in (HEADERS[0] / "cuda.h", PACKAGES / "torch/include/c10/cuda/driver_api.h"):
        wanted += header.read_text(encoding="utf-8")
    names = set(re.findall(r"(?: U |CUDAAPI |_\(|#define \w+ +)((?:__cuda|cuda|cudnn|cublas|cu|nvml)[A-Z]\w+)", wanted))
    names |= {"nvmlInit", "nvmlShutdown"}
    names -= set(re.findall(r"^API\((\w+)", "".join(file.read_text(encoding="utf-8") for file in SOURCES), re.M))
    bodies = {name: "standin_launch()" if KERNELS.match(name) else "0" for name in names if not REAL.match(name)}
    return "\n".join(["int standin_launch();", *(f"int {name}() {{ return {bodies[name]}; }}" for name in bodies)])


def _output(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
