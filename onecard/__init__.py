"""Train the published multi-GPU step of classic vision papers on one small card.

The names in `__all__` are the public Python interface. A task may also use what docs/extending.md names.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onecard.messages import UserError
from onecard.versions import require_supported_torch

if TYPE_CHECKING:
    from torch import nn

    from onecard.bench.trick import Trick
    from onecard.predictor import Predictor
    from onecard.step.backward import Backward
    from onecard.step.wrapping import explain, report, unwrap, wrap
    from onecard.trainer.task import Task

__all__ = ["Backward", "Predictor", "Task", "Trick", "UserError", "explain", "load_model", "report", "unwrap", "wrap"]
__version__ = "0.1.0"
_MODULES = {
    "Backward": "step.backward",
    "Predictor": "predictor",
    "Task": "trainer.task.base",
    "Trick": "bench.trick",
    "explain": "step.wrapping",
    "report": "step.wrapping",
    "wrap": "step.wrapping",
    "unwrap": "step.wrapping",
}

# In a checkout train.py, models/, data/ and configs/ lie beside this package; the wheel puts them inside it.
if not (Path(__file__).parent / "models").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """On first use, so that `onecard --help` does not wait for torch."""
    if module := _MODULES.get(name):
        require_supported_torch()
        return getattr(importlib.import_module(f"onecard.{module}"), name)
    raise AttributeError(f"module 'onecard' has no attribute '{name}'")


def load_model(
    config: str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
) -> nn.Module:
    """Return a config's network in eval mode, on the CPU.

    Args:
        config: A preset's name, or the path of a YAML file. By default, the one that `weights` carries.
        weights: One of our checkpoints or exports, or the authors' file as downloaded.
        overrides: `key=value` settings, as on the command line.

    Raises:
        UserError: The config or the weights are at fault; the message says how.
    """
    require_supported_torch()
    # Imported here so that `onecard --help` does not wait for torch.
    from onecard.trainer.setup import prepare

    given = [] if weights is None else [f"weights={os.fspath(weights)}"]
    name = None if config is None else os.fspath(config)
    return prepare(name, [*overrides, *given], purpose="predict").build_model().eval()
