"""From a config's name and overrides to a task and its network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from onecard.config.files import Settings, flatten
from onecard.config.layers import Layers, load_layers, stored_layers, stored_settings
from onecard.config.migration import EARLIER_BEHAVIOUR, STORED_ONLY, migrate, with_todays_keys
from onecard.config.schema import SAMPLE, Config, Kind, kinds_of
from onecard.config.typed import key_types, settings_of, split_overrides
from onecard.messages import UserError, log, notice, user_path
from onecard.models.loading import load_into, unwrapped
from onecard.models.weights import Weights, read_weights
from onecard.step.layout import lay_out
from onecard.trainer.buffers import load_buffers, remember_buffers
from onecard.trainer.recipe import freeze_backbone
from onecard.trainer.run_folder import kept_table
from onecard.trainer.task import Task
from onecard.trainer.task.datasets import seeded_setup
from onecard.trainer.task.finding import families, find_task, is_kind_of
from onecard.trainer.task.types import State

Purpose = Literal["train", "eval", "predict", "plan", "data"]
_SPLIT_KEYS = ["data.val_fraction", "data.split_by", "data.tabled"]
# What train.smoke and train.overfit set, unless the command line does.
_HABITS: dict[str, Settings] = {
    "smoke": {"train.max_steps": 3, "train.max_hours": 1 / 120, "data.val_limit": 4, "out": None},
    "overfit": {
        "train.max_steps": 100,
        "train.validate": False,
        "optim.schedule": "step",
        "optim.milestones": [],
        "out": None,
    },
}


@dataclass(frozen=True)
class Setup:
    """A task, with the layers of settings and the weights that it was made from."""

    task: Task[Any]
    layers: Layers
    weights: Weights | None
    purpose: Purpose
    missing_data: str = ""  # why the built-in sample stands in, and how to get the real data

    @property
    def config(self) -> Config:
        """Return the task's config."""
        return self.task.config

    @property
    def uses_built_in_sample(self) -> bool:
        """Return whether the data is a family's built-in sample."""
        return self.config.data.is_sample and SAMPLE in type(self.task).data_sets

    def changed(self, settings: Settings) -> "Setup":
        """Return a new set-up with these settings on top of all others."""
        found = {key: settings_of(self.config)[key] for key in self.task.found_keys}  # so the data are not read again
        layers = replace(self.layers, explicit=self.layers.explicit | found | settings)
        return replace(self, task=_build_task(type(self.task), layers.config()), layers=layers)

    def build_model(self, initialise: bool = True) -> nn.Module:
        """Return the network on the CPU. With `initialise`, it has its starting weights."""
        with torch.random.fork_rng(devices=[]), seeded_setup(self.config, self.config.seed):
            torch.default_generator.manual_seed(self.config.seed)
            model = self.task.build_model()
            if self.config.memory.precision == "fp64":
                model.double()  # before loading, which would round the weights
            remember_buffers(model)
            if initialise and self.weights:
                tensors = self.task.adapt_weights(
                    model, unwrapped(model, self.weights), training=self.purpose == "train"
                )
                load_into(model, tensors, self.weights.path)
                load_buffers(model, self.weights.buffers, may_resize=self.purpose != "train")
            elif initialise:
                self.task.initialise(model)
        if self.purpose in ("train", "plan"):
            freeze_backbone(self.task, model)
        if self.config.memory.channels_last is True:  # `auto` is settled with the precision
            lay_out(model, channels_last=True)
        return model


def prepare(config_name: str | None, overrides: Sequence[str], purpose: Purpose) -> Setup:
    """Read a config and set its task up. Without `config_name`, the config is the one stored with `weights=`."""
    weights = _weights_with_a_config(overrides) if config_name is None else None
    layers, missing_data = read_config(config_name or weights or "", overrides, purpose)
    return set_up(layers, purpose, missing_data, weights)


def read_config(source: str | Weights, overrides: Sequence[str], purpose: Purpose) -> tuple[Layers, str]:
    """Return the config's layers and, if the built-in sample stands in for missing data, a message that says so."""
    if isinstance(source, Weights):
        layers = stored_layers(source.path, source.settings or {}, overrides, schema_of)
    else:
        layers = load_layers(source, overrides, schema_of)
    if layers.run:
        layers = _for_its_run(layers, layers.run, purpose)
    config, missing_data = layers.config(), ""
    task_type, data = find_task(config.task), config.data
    config.check()

    reads_its_own_folder = data.is_sample and data.root is not None and not task_type.data_sets
    if task_type.has_a_dataset() or reads_its_own_folder:  # it has no built-in sample
        layers = replace(layers, published=layers.published | {"data.name": "own"})
    elif data.table and purpose not in ("predict", "plan") and (data.is_sample or not data.folder.is_dir()):
        raise UserError(f"The paths in {data.table} start at data.root. Give that folder, and data.name=folder.")
    elif data.is_sample and data.root is not None:
        raise UserError("data.name=sample reads no folder. Leave data.root out, or name the data set that it holds.")
    elif not data.is_sample and purpose != "predict" and not data.folder.is_dir():
        source = task_type.data_set_of(config).help
        how = f"{source} Give the archives to `onecard prepare`, or an unpacked copy as data.root=FOLDER.".strip()
        if data.root is not None:
            raise UserError(
                f"data.root={data.root} is not a folder. Correct the path, or fill it with `onecard prepare`."
            )
        if purpose != "plan":
            missing_data = f"There is no {data.name} data in {data.folder}. {how}"
        if missing_data and (purpose == "data" or "data.name" in layers.explicit):
            raise UserError(missing_data)
    if missing_data or layers.config().data.is_sample:
        layers = replace(layers, name=f"{layers.name}_{SAMPLE}")
        layers = layers.implying({"data.name": SAMPLE, **task_type.sample_settings}, "the sample's settings")
    for habit, settings in _HABITS.items():
        if getattr(config.train, habit) and purpose in ("train", "plan"):
            own = {} if layers.run else {key: settings[key] for key in settings.keys() - layers.given}
            layers = replace(layers, name=f"{layers.name}_{habit}", explicit=layers.explicit | own)
    return layers, missing_data


def set_up(
    layers: Layers,
    purpose: Purpose,
    missing_data: str = "",
    weights: Weights | None = None,
    checkpoint: State | None = None,
    table: tuple[Path, str] | None = None,
) -> Setup:
    """Build the task, with the settings that its weights or its checkpoint imply.

    A run that resumes from `checkpoint` and `table` no longer needs the weights that it started from.
    """
    config, held_out, trained = layers.config(), None, None
    task_type, training = find_task(config.task), purpose in ("train", "plan")
    if checkpoint:
        stored = with_todays_keys(flatten(checkpoint["config"]), key_types(layers.schema))
        then = stored_settings(layers.schema, stored)
        kept = (then.keys() & EARLIER_BEHAVIOUR) | (then.keys() - stored.keys())
        kept |= set(task_type.found_keys)
        kept |= set(task_type.weight_keys) if then["weights"] else set()
        kept |= task_type.sample_settings.keys() if config.data.is_sample else set()  # a release may change them
        layers = layers.implying({key: then[key] for key in kept}, "the checkpoint")
        held_out = checkpoint.get("held_out")
    elif config.weights:
        weights = weights or read_weights(config.weights, task_type.weights_in)
        weights = replace(weights, settings=weights.settings and migrate(weights.settings, key_types(layers.schema)))
        log.info(f"Weights: {weights.path}")
        layers = _with_settings_of(weights, layers, task_type, training)
        if purpose == "eval" and _splits_as_trained(weights, layers):
            held_out, then = weights.held_out, weights.settings or {}
            here = layers.config().data.folder
            root = user_path(then.get("data.root") or str(here))
            if then.get("data.tabled") and (not root.exists() or root.resolve() == here.resolve()):
                trained = kept_table(weights.path.parent) if weights.path.suffix == ".pt" else None
    task = _build_task(task_type, layers.config())
    task.config.check()
    task.kept_table, task.trained_table = table, trained
    if held_out is not None:
        task.hold_out.names = held_out
    if training:
        task.check_training()
    return Setup(task, layers, weights, purpose, missing_data)


def _build_task(task_type: type[Task[Any]], config: Config) -> Task[Any]:
    task_type.data_set_of(config)  # which checks data.name and data.split
    with seeded_setup(config, 0):  # not with `seed`: it may draw a split, which runs of any seed must share
        return task_type(config)


def schema_of(task: str) -> type[Config]:
    """Import a task, and return its schema."""
    return find_task(task).schema


def built_in_schema(task: Any) -> type[Config]:
    """Return a family's schema, and the general one for any other task. A stored file may not name code to import."""
    return schema_of(task) if task in families() else Config


def _weights_with_a_config(overrides: Sequence[str]) -> Weights:
    if not (named := split_overrides(overrides).get("weights")):
        raise UserError("Give weights=FILE: a run's folder, a checkpoint or an export. Any other needs --config too.")
    weights = read_weights(named)
    if weights.settings is None:
        raise UserError(f"{weights.path} is not onecard's, so it carries no config. Add --config and a preset's name.")
    root, last = weights.settings.get("data.root"), weights.path.with_name("last.pt")
    if root and not user_path(root).is_dir() and weights.path.name == "best.pt" and last.is_file():
        # The run may have been told where its data moved after its best score.
        latest = read_weights(str(last)).settings or {}
        kinds = kinds_of(built_in_schema(weights.settings.get("task")))
        moved = {key: value for key, value in latest.items() if key == "data.root" or kinds.get(key) is Kind.PATH}
        return replace(weights, settings=weights.settings | moved)
    return weights


def _for_its_run(layers: Layers, run: Path, purpose: Purpose) -> Layers:
    """Point `out` and `weights` in a run's own config at that run, so that it is continued or used."""
    wanted: Settings = {"out": str(run)} if purpose == "train" else {"out": None, "weights": None}
    if purpose in ("eval", "predict") and any((run / file).exists() for file in ("best.pt", "last.pt")):
        wanted["weights"] = str(run)
    return replace(layers, explicit=layers.explicit | {key: wanted[key] for key in wanted.keys() - layers.given})


def _with_settings_of(weights: Weights, layers: Layers, task_type: type[Task[Any]], training: bool) -> Layers:
    """Add the settings that the weights were trained with. Fine-tuning takes only those that they depend on."""
    present = settings_of(layers.config())
    settings: Settings
    if weights.settings is None:
        settings = task_type.settings_for(weights, layers.explicit)
    elif not (
        is_kind_of(task_type, other := weights.settings.get("task")) or (training and other in task_type.earlier_tasks)
    ):
        raise UserError(f"{weights.path} was trained for {other}, but the config is for {present['task']}. Change one.")
    else:
        seen = [key for key in present if key.startswith("model.")] + ["data.resize", "data.crop", "seed", "seed_setup"]
        is_its_data = weights.settings.get("data.name") == present["data.name"]
        keys = task_type.weight_keys if training else seen + (_SPLIT_KEYS if is_its_data else [])
        settings = {key: weights.settings[key] for key in keys if key in weights.settings and key in present}
    taken = {key: new for key, new in settings.items() if new != present[key] and key not in layers.explicit}
    if listed := [f"{key}={new}" for key, new in taken.items() if key not in STORED_ONLY]:
        log.info(f"From {weights.path}: {', '.join(listed)}")
    return layers.implying(settings, str(weights.path))


def _splits_as_trained(weights: Weights, layers: Layers) -> bool:
    """Return whether the settings allow a score of the samples that the run never saw."""
    then, now = weights.settings or {}, settings_of(layers.config())
    if then.get("data.name") != now["data.name"]:
        return False
    if changed := [f"{key}={then[key]}" for key in _SPLIT_KEYS if key in then and then[key] != now[key]]:
        notice(
            f"{weights.path} was trained with {changed[0]}, so on the same files this may score samples that it saw."
        )
    return not changed
