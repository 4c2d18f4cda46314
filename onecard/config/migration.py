"""Bring a config that an earlier release stored, in a checkpoint, an export or a run's folder, up to date."""

from collections.abc import Container

from onecard.config.files import Settings

RENAMED_KEYS = {
    "model.trunk": "model.backbone",
    "optim.trunk_lr": "optim.resnet_lr",
    "memory.park": "memory.offload",
    "memory.redo": "memory.recompute_ops",
}
# What a release did before it had the key, where that is not today's default. A run keeps these for good.
EARLIER_BEHAVIOUR: Settings = {
    "data.split_by": "position",
    "model.normalisation": "imagenet",
    "train.ema_warmup": False,
    "seed_setup": False,
}


def migrate(stored: Settings, known_keys: Container[str]) -> Settings:
    """Return `stored` with today's keys, set so that the run computes what it did.

    Args:
        known_keys: Those of the task's schema. A task of one's own may have a key that ours have lost.
    """
    earlier = {key: value for key, value in EARLIER_BEHAVIOUR.items() if key in known_keys}
    if stored.get("train.ema") is None:  # it had no average, so it departs from nothing
        earlier.pop("train.ema_warmup", None)
    return earlier | rename_keys(stored, known_keys)


def rename_keys(stored: Settings, known_keys: Container[str]) -> Settings:
    return {new_name(key, known_keys) or key: value for key, value in stored.items()}


def new_name(key: str, known_keys: Container[str]) -> str | None:
    """Return the key that has replaced `key`, if any."""
    return RENAMED_KEYS[key] if key not in known_keys and RENAMED_KEYS.get(key) in known_keys else None
