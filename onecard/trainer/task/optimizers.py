"""The optimiser that an `optim` section describes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from onecard.config.schema import OptimConfig
from onecard.step.optimizers import device_for_new_state

_OPTIMIZERS = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD}


def build_optimizer(
    config: OptimConfig, parameters: Iterable[nn.Parameter] | Iterable[dict[str, Any]]
) -> optim.Optimizer:
    """Build a fused optimiser. `parameters` may be groups with rates of their own; the schedule scales all alike."""
    own = {"momentum": config.momentum} if config.name == "sgd" else {"betas": tuple(config.betas)}
    optimizer = _OPTIMIZERS[config.name](parameters, lr=config.lr, weight_decay=config.weight_decay, fused=True, **own)
    optimizer.register_step_pre_hook(_suit_the_fused_kernel)
    optimizer.register_load_state_dict_pre_hook(_stay_fused)
    return optimizer


def _suit_the_fused_kernel(optimizer: optim.Optimizer, *_: Any) -> None:
    """Give each gradient and state the layout of its parameter.

    The fused kernel walks them all as flat memory, and a checkpoint may be in another layout.
    """
    for group in optimizer.param_groups:
        for parameter in (each for each in group["params"] if each.grad is not None):
            state = optimizer.state[parameter]
            if group.get("momentum") and state.get("momentum_buffer") is None:  # it takes all of them or none
                state["momentum_buffer"] = torch.zeros_like(
                    parameter, device=device_for_new_state(optimizer, parameter)
                )
            parameter.grad = _laid_out_as(parameter, parameter.grad)
            state.update({name: _laid_out_as(parameter, each) for name, each in state.items() if name != "step"})


def _laid_out_as(parameter: Tensor, tensor: Tensor) -> Tensor:
    is_alike = tensor.stride() == parameter.stride()
    return tensor if is_alike else torch.empty_like(parameter, device=tensor.device).copy_(tensor)


def _stay_fused(optimizer: optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Keep the fused kernel when loading a state that was trained with another.

    The kernel does not change what is computed.
    """
    return state | {"param_groups": [group | {"fused": True, "foreach": None} for group in state["param_groups"]]}
