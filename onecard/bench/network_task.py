"""A network from `--model` as a task, so that the commands can treat it as they do a preset."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from onecard.bench.networks import Network, outputs_in
from onecard.capture.modes import recording
from onecard.capture.placeholder import running_session
from onecard.config.layers import Layers
from onecard.config.schema import Config, ModelConfig, default
from onecard.config.typed import parse_overrides, settings_of
from onecard.device.cards import card_for
from onecard.device.precision import Precision
from onecard.messages import UserError
from onecard.models.numerics import at_least_fp32
from onecard.step.guest import FOR_THE_OPTIMISER
from onecard.step.rehearsal import end_forward_pass
from onecard.step.replicas import by_replica
from onecard.trainer.plan import RunPlan
from onecard.trainer.planning import RunPlanner, budget_for
from onecard.trainer.setup import Setup, prepare
from onecard.trainer.task import Inputs, Sample, Task, Totals
from onecard.trainer.workload import workload_of
from onecard.trainer.world import World

Subject = str | Network  # what --config or --model names
_KEYS = ("memory.", "batch.size", "batch.replicas", "device", "out")


@dataclass
class NetworkModel(ModelConfig):
    """The network's name, and one sample's shapes."""

    spec: str = ""
    inputs: list[list[int]] = default([])  # one sample's shapes


@dataclass
class NetworkConfig(Config):
    """The config that `--model` and `--input` stand for."""

    model: NetworkModel = default(NetworkModel())


class NetworkTask(Task[NetworkConfig]):
    """Trains any network with Adam, on the mean square of its outputs."""

    schema = NetworkConfig
    loss_adds_over_samples = True

    @property
    def network(self) -> Network:
        """The network, with the shapes of a whole batch."""
        model = self.config.model
        return Network(model.spec, tuple((self.config.batch.size, *each) for each in model.inputs))

    def build_model(self) -> nn.Module:
        return self.network.build()

    @classmethod
    def has_a_dataset(cls) -> bool:
        return False

    def example(self) -> Sample:
        return {str(index): torch.zeros(shape) for index, shape in enumerate(self.config.model.inputs)}

    def loss(self, model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        return _mean_square(model(*inputs.values()), totals)


def _mean_square(result: Any, totals: Totals) -> dict[str, Tensor]:
    squares = [at_least_fp32(each).square().reshape(len(each), -1) for each in outputs_in(result) if each.requires_grad]
    return {"loss": torch.stack([each.mean(1).sum() for each in squares]).sum() / totals["samples"]}


def source_of(args: Namespace) -> Subject:
    """Return what `--config` or `--model` names."""
    if args.model is None and args.input:
        raise UserError("--input goes with --model. A config's shapes are batch.size and data.crop.")
    return args.config if args.model is None else Network.parse(args.model, args.input)


def setup_for(source: Subject, overrides: Sequence[str]) -> Setup:
    """Return the task of a config or of a network, set up for planning."""
    if isinstance(source, str):
        return prepare(source, overrides, "plan")
    given = parse_overrides(NetworkConfig, overrides)
    if others := [key for key in given if not key.startswith(_KEYS)]:
        raise UserError(f"{others[0]} does not apply to --model, which takes memory.*, {', '.join(_KEYS[1:])}.")
    own = {"model.spec": source.spec, "model.inputs": [list(each[1:]) for each in source.shapes]}
    defaults = settings_of(NetworkConfig()) | own | {"batch.size": source.shapes[0][0], "train.validate": False}
    layers = Layers(source.spec.rpartition(":")[2], NetworkConfig, defaults, {}, given)
    task = NetworkTask(layers.config())  # type: ignore[arg-type]
    task.config.check()
    return Setup(task, layers, None, "plan")


def plan_call(
    setup: Setup, precision: Precision, device: torch.device, is_elsewhere: bool = False, explain: bool = False
) -> RunPlan:
    """Plan what `wrap` would do with this batch under that autocast: a call, and then a backward pass."""
    config, workload = setup.config, workload_of(setup)
    memory = replace(config.memory, channels_last=config.memory.channels_last is True)
    network = cast(NetworkTask, setup.task).network
    batch = [torch.zeros(shape, dtype=precision.dtype, device=device) for shape in network.shapes]

    def loss(model: nn.Module, inputs: Inputs, totals: Totals) -> dict[str, Tensor]:
        with recording(None, by_replica(config.batch.replicas, config.batch.size)):
            outputs = model(*batch)
        end_forward_pass(running_session())
        return _mean_square(outputs, totals)

    trainable = sum(each.numel() for each in workload.model.parameters() if each.requires_grad)
    workload = replace(
        workload,
        updates=lambda model: [replace(each, loss=loss) for each in setup.task.updates(model)],
        inputs=lambda size: {},
        group=[config.batch.size],
        has_gradients=False,
        reserve=FOR_THE_OPTIMISER * trainable * precision.dtype.itemsize + sum(each.nbytes for each in batch),
    )
    card, budget = card_for(memory.card, device), budget_for(memory, device, World())
    try:
        return RunPlanner(workload, memory, precision, budget, card, device, is_elsewhere).plan(explain)
    except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(
            f"--model {network.spec} does not run on this --input ({reason}). Correct its shape."
        ) from error
