"""DistributedDataParallel: wrap the model first. This trains with and without, and saves both runs' weights.

torchrun --standalone --nproc-per-node=2 -m examples.ddp weights.pt
"""

import sys

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

import onecard
from examples.triplet_loop import batch_hard_triplet, batches, largest_difference, network


def train(wrapped: bool) -> dict[str, Tensor]:
    model = DistributedDataParallel(onecard.wrap(network(), chunk=4) if wrapped else network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for images, labels in batches(seed=dist.get_rank()):
        batch_hard_triplet(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.module.state_dict()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    weights = {"wrapped": train(True), "plain": train(False)}
    if dist.get_rank() == 0:
        torch.save(weights, sys.argv[1])
        print(f"The wrapped and the plain run end {largest_difference(*weights.values()):.0e} apart.")
    dist.destroy_process_group()
