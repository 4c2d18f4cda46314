"""A memory trick of your own, as a row of the benchmark: the optimiser's state waits in RAM between its steps.

onecard bench --config reid_1gpu --steps 0 --only amp,onecard-4GB --trick examples/own_trick.py:StateOnHost
"""

import torch
from torch.optim import Optimizer

import onecard


class StateOnHost(onecard.Trick):
    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        def move(device: torch.device) -> None:
            for state in optimizer.state.values():
                state.update({key: value.to(device) for key, value in state.items() if value.ndim})

        card = optimizer.param_groups[0]["params"][0].device
        optimizer.register_step_pre_hook(lambda *_: move(card))
        optimizer.register_step_post_hook(lambda *_: move(torch.device("cpu")))
        return optimizer
