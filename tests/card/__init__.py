"""A stand-in for a CUDA card, under the real CUDA build of PyTorch. docs/stand-in.md says how to use it.

`launch` builds `driver.cpp` and `cudnn.cpp`, and starts a process with them in place of NVIDIA's libraries. In that
process `site/sitecustomize.py` installs `values`, which computes each kernel's result on the CPU. Fused kernels get
theirs from `interpreter` or from `parts`. `driver` reads the counters, and `timeline` simulates a step's time.
"""

import os

MODE = os.environ.get("STANDIN_MODE")  # None unless this process runs on the stand-in
