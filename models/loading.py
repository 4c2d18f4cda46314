"""Fitting the tensors of a weight file to a network."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onecard.messages import UserError, notice, some
from onecard.models.weights import StateDict, Weights, bare_key


def unwrapped(model: nn.Module, weights: Weights) -> Weights:
    """Return the weights without the prefix of a module that was wrapped round `model`, and without its other parts."""
    own = {bare_key(key): key for key in model.state_dict()}
    ends = ((key, dot.end()) for key in weights.tensors for dot in re.finditer(r"^|\.", key))
    counts = Counter(key[:end] for key, end in ends if key[end:] in own)
    prefixes = [each for each, count in counts.items() if 2 * count > len(own)]
    if weights.settings or len(prefixes) != 1:  # of two networks in one file, neither is taken unasked
        return weights
    inside = {
        key.removeprefix(prefixes[0]): value for key, value in weights.tensors.items() if key.startswith(prefixes[0])
    }
    return replace(weights, tensors={own.get(key, key): value for key, value in inside.items()})


def split_by_prefix(tensors: StateDict, *prefixes: str) -> tuple[StateDict, StateDict]:
    """Return the tensors whose keys start with one of the prefixes, and the others."""
    chosen = {key: value for key, value in tensors.items() if key.startswith(prefixes)}
    return chosen, {key: value for key, value in tensors.items() if key not in chosen}


def with_new_parts(model: nn.Module, tensors: StateDict, path: Path, *prefixes: str) -> StateDict:
    """Return a file's tensors for fine-tuning. A part in `prefixes` that is missing or of another size starts anew."""
    for prefix in prefixes:
        own, _ = split_by_prefix(model.state_dict(), prefix)
        if any(key not in tensors or tensors[key].shape != own[key].shape for key in own if own[key].ndim):
            notice(f"{path} has no {prefix.rstrip('.')} of this network's size, so that part starts anew.")
            tensors = tensors | own
    return tensors


def unused_parts(model: nn.Module) -> StateDict:
    """Return the frozen parameters, such as an ImageNet classifier. They never run, so a file need not match them."""
    return {key: each.detach() for key, each in model.named_parameters() if not each.requires_grad}


def load_into(model: nn.Module, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Load every tensor, or explain how the file and the network differ."""
    own = model.state_dict()
    # Files from before torch 0.4.1 have no batch counters.
    state = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")} | dict(tensors)
    faults = {
        "Missing from the file": [key for key in own if key not in state],
        "Not in the network": [key for key in state if key not in own],
        "Of another shape": [
            f"{key} ({list(state[key].shape)} in the file, {list(value.shape)} here)"
            for key, value in own.items()
            if isinstance(value, Tensor) and key in state and state[key].shape != value.shape
        ],
    }
    if any(faults.values()):
        details = "".join(f"\n  {fault}: {some(keys, 3)}" for fault, keys in faults.items() if keys)
        raise UserError(f"{path} holds the weights of another network. Check --config and the model.* keys.{details}")
    if broken := [key for key, value in own.items() if _has_nan(state[key]) and not _has_nan(value)]:
        raise UserError(f"{path} has NaN in {some(broken, 3)}. Use weights from before its training diverged.")
    model.load_state_dict(state)


def _has_nan(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(value.isnan().any())
