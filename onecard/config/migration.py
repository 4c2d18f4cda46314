"""Bring a config that an earlier release stored, in a checkpoint, an export or a run's folder, up to date."""

from collections.abc import Container

from onecard.config.files import Settings, plain
from onecard.messages import UserError

RENAMED_KEYS = {
    "model.trunk": "model.backbone",
    "optim.trunk_lr": "optim.resnet_lr",
    "memory.park": "memory.offload",
    "memory.redo": "memory.recompute_ops",
}
# What a release did before it had the key, where that is not today's default. A run keeps these for good.
EARLIER_BEHAVIOUR: Settings = {
    "data.split_by": "position",
    "data.tabled": False,
    "data.edges_at_padding": True,
    "model.normalisation": "imagenet",
    "train.ema_warmup": False,
    "seed_setup": False,
}
_AS_BEFORE = "To split as an earlier run did, give `--config THAT_RUN out=NEW_FOLDER`."
# Those of them that only a stored run may set: the value that every new run has, and what to do in place of typing one.
STORED_ONLY = {
    "data.split_by": ("source", _AS_BEFORE),
    "data.tabled": (True, _AS_BEFORE),
    "seed_setup": (True, "A task that draws its own split or network can seed a generator of its own."),
}


def migrate(stored: Settings, known_keys: Container[str]) -> Settings:
    """Return `stored` with today's keys, set so that the run computes what it did.

    Args:
        known_keys: Those of the task's schema. A task of one's own may have a key that ours have lost.
    """
    earlier = {key: value for key, value in EARLIER_BEHAVIOUR.items() if key in known_keys}
    if stored.get("train.ema") is None:  # it had no average, so it departs from nothing
        earlier.pop("train.ema_warmup", None)
    return earlier | with_todays_keys(stored, known_keys)


def with_todays_keys(stored: Settings, known_keys: Container[str]) -> Settings:
    """Return `stored` with its keys renamed, and with memory settings that are still allowed together."""
    renamed = {new_name(key, known_keys) or key: value for key, value in stored.items()}
    # memory.step=eager once recorded the step where another key needed that.
    recomputes = any(
        renamed.get(key, "auto") not in ("auto", "none") for key in ("memory.recompute", "memory.recompute_ops")
    )
    if renamed.get("memory.step") == "eager" and (recomputes or plain(renamed.get("memory.compile")) is True):
        renamed["memory.step"] = "auto"
    return renamed


def refuse_stored_keys(typed: Settings, source: str, in_a_file: bool = False) -> None:
    """Raise a UserError if the user has set a key that only stored runs have.

    A file may be a copy of a new run's config, so there the key is accepted with the value that it has in any new run.
    """
    for key, (usual, remedy) in STORED_ONLY.items():
        if key in typed and not (in_a_file and plain(typed[key]) == usual):
            raise UserError(f"{key} in {source} can no longer be set. Remove it: a stored run keeps its own. {remedy}")


def new_name(key: str, known_keys: Container[str]) -> str | None:
    """Return the key that has replaced `key`, if any."""
    return RENAMED_KEYS[key] if key not in known_keys and RENAMED_KEYS.get(key) in known_keys else None
