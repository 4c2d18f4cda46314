"""What a run ran on. Each start adds a line to the run's environment.jsonl."""

import json
import os
import platform
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from onecard import __version__
from onecard.trainer.device import device_name
from onecard.trainer.plan import RunPlan
from onecard.trainer.world import World

_PACKAGES = ("torch", "torchvision", "timm", "numpy", "pillow", "opencv-python-headless", "scipy")


def environment(device: torch.device) -> dict[str, Any]:
    """Return the time, the command, the packages' versions and the hardware, as plain values."""
    entry = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "versions": {"onecard": __version__, "python": platform.python_version()}
        | {name: next((each.version for each in metadata.distributions(name=name)), None) for name in _PACKAGES},
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "ram_bytes": psutil.virtual_memory().total,
        "device": device_name(device),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        entry |= {"card_bytes": card.total_memory, "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return entry


def record_environment(folder: Path, step: int, device: torch.device, world: World, plan: RunPlan) -> None:
    """Add a line to the run's environment.jsonl, with its plan and the step that it starts from."""
    entry = environment(device) | {"step": step, "processes": world.size, "plan": plan.as_json()}
    with (folder / "environment.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
