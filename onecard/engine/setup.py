"""From a config's name and overrides to a task and its network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

import onecard.rewrites  # noqa: F401 (it registers them)
from onecard.config.files import Settings
from onecard.config.layers import Layers, load_layers, stored_layers
from onecard.config.schema import SAMPLE, Config
from onecard.config.typed import renamed, settings_of
from onecard.memory.layout import lay_out
from onecard.messages import UserError, log
from onecard.tasks import find_task, is_kind_of
from onecard.tasks.base import Task
from onecard.weights import Weights, load_into, read_weights

Purpose = Literal["train", "eval", "predict", "plan", "data"]


@dataclass(frozen=True)
class Setup:
    task: Task[Any]
    layers: Layers
    weights: Weights | None
    purpose: Purpose
    missing_data: str = ""  # why the built-in sample stands in, and how to get the real data

    @property
    def config(self) -> Config:
        return self.task.config

    def changed(self, settings: Settings) -> "Setup":
        """With these settings on top of all others."""
        layers = replace(self.layers, explicit=self.layers.explicit | renamed(self.layers.schema, settings))
        return replace(self, task=type(self.task)(layers.config()), layers=layers)

    def build_model(self, initialise: bool = True) -> nn.Module:
        """The network on the CPU, with its starting weights unless the caller has others."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            model = self.task.build_model()
            if self.config.memory.precision == "fp64":
                model.double()  # before loading, which would round the weights
            if initialise and self.weights:
                tensors = self.task.adapt_weights(model, self.weights, training=self.purpose == "train")
                load_into(model, tensors, self.weights.path)
            elif initialise:
                self.task.initialise(model)
        if self.config.memory.channels_last is True:  # `auto` is settled with the precision
            lay_out(model, channels_last=True)
        return model


def prepare(config_name: str | None, overrides: Sequence[str], purpose: Purpose) -> Setup:
    """Without `config_name`, the config is the one stored with `weights=`."""
    weights = None
    if config_name is None:
        weights, stored = _weights_with_a_config(overrides)
        layers = stored_layers(weights.path, stored, overrides, _schema_of)
    else:
        layers = load_layers(config_name, overrides, _schema_of)
    if layers.run:
        layers = _for_its_run(layers, layers.run, purpose)
    config = layers.config()
    config.check()
    task_type = find_task(config.task)

    missing_data = ""
    if task_type.has_a_dataset():  # it finds its own data, and has no built-in sample
        layers = replace(layers, published=layers.published | {"data.name": "own"})
        config = layers.config()
    elif not config.data.is_sample and purpose != "predict" and not config.data.folder.is_dir():
        how = f"{task_type(config).data_help()} Unpack it in {config.data.folder}, or give data.root=FOLDER."
        if config.data.root is not None:
            raise UserError(f"data.root={config.data.root} is not a folder. Correct the path.")
        if purpose in ("train", "eval") and "data.name" not in layers.explicit:
            missing_data = f"There is no {config.data.name} data in {config.data.folder}. {how}"
        elif purpose != "plan":
            raise UserError(f"There is no {config.data.name} data in {config.data.folder}. {how}")
    if config.data.is_sample and config.data.root is not None:
        raise UserError("data.name=sample reads no folder. Leave data.root out, or name the data set that it holds.")
    if missing_data or config.data.is_sample:
        layers = replace(layers, name=f"{layers.name}_{SAMPLE}")
        layers = layers.implying({"data.name": SAMPLE, **task_type.sample_settings}, "the sample's settings")

    if config.weights:
        weights = weights or read_weights(config.weights, task_type.weights_in)
        weights = replace(weights, settings=weights.settings and renamed(layers.schema, weights.settings))
        log.info(f"Weights: {weights.path}")
        layers = _with_settings_of(weights, layers, task_type, training=purpose in ("train", "plan"))
    task = task_type(layers.config())
    task.config.check()
    if purpose in ("train", "plan"):
        task.check_training()
    return Setup(task, layers, weights, purpose, missing_data)


def _schema_of(task: str) -> type[Config]:
    return find_task(task).schema


def _weights_with_a_config(overrides: Sequence[str]) -> tuple[Weights, Settings]:
    named = [word.removeprefix("weights=") for word in overrides if word.startswith("weights=")]
    if not named or not named[-1]:
        raise UserError("Give weights=FILE: a run's folder, a checkpoint or an export. Any other needs --config too.")
    weights = read_weights(named[-1])
    if weights.settings is None:
        raise UserError(f"{weights.path} is not onecard's, so it carries no config. Add --config and a preset's name.")
    return weights, weights.settings


def _for_its_run(layers: Layers, run: Path, purpose: Purpose) -> Layers:
    """A run's config records where that run started and was written. It is now to be continued, or used."""
    wanted: Settings = {"out": str(run)} if purpose == "train" else {"out": None, "weights": None}
    if purpose in ("eval", "predict") and any((run / file).exists() for file in ("best.pt", "last.pt")):
        wanted["weights"] = str(run)
    return replace(layers, explicit=layers.explicit | {key: wanted[key] for key in wanted.keys() - layers.given})


def _with_settings_of(weights: Weights, layers: Layers, task_type: type[Task[Any]], training: bool) -> Layers:
    """A network is scored as it was trained. Fine-tuning keeps only what the weights depend on."""
    present = settings_of(layers.config())
    settings: Settings
    if weights.settings is None:
        settings = task_type.settings_for(weights, layers.explicit)
    elif not (
        is_kind_of(task_type, other := weights.settings.get("task")) or (training and other in task_type.earlier_tasks)
    ):
        raise UserError(f"{weights.path} was trained for {other}, but the config is for {present['task']}. Change one.")
    else:
        keys = task_type.weight_keys if training else [key for key in present if key.startswith("model.")]
        settings = {key: weights.settings[key] for key in keys if key in weights.settings}
    if taken := [f"{key}={new}" for key, new in settings.items() if new != present[key] and key not in layers.explicit]:
        log.info(f"From {weights.path}: {', '.join(taken)}")
    return layers.implying(settings, str(weights.path))
