"""onecard's savings on a torchvision network, beside a memory trick of one's own.

    python -m examples.own_model

The trick can also join the benchmark as a row:

    python -m onecard bench --config reid_1gpu --steps 0 --only amp,onecard-4GB --trick examples.own_model:saved_in_bf16
"""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F

import onecard


def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(images), labels, reduction="none")


def saved_in_bf16(model: nn.Module) -> AbstractContextManager[Any]:
    """A trick is a context for one forward and backward pass. This one keeps feature maps at lower precision."""

    def pack(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        is_map = tensor.ndim == 4 and tensor.is_floating_point() and not isinstance(tensor, nn.Parameter)
        return tensor.detach().bfloat16() if is_map else tensor.detach(), tensor.dtype

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))


def gradient(model: nn.Module) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def main() -> None:
    torch.manual_seed(0)
    # float64, so that an exact saving shows as one.
    plain = torchvision.models.resnet18(num_classes=10).double()
    ours, tricked = copy.deepcopy(plain), copy.deepcopy(plain)
    images, labels = torch.randn(8, 3, 64, 64, dtype=torch.float64), torch.randint(10, (8,))

    optimizer = torch.optim.SGD(ours.parameters(), lr=0.1, momentum=0.9)
    backward = onecard.Backward(ours, loss, (images, labels), optimizer, ["memory.chunk=2", "memory.offload=all"])
    backward(images, labels)  # in a training loop, optimizer.step() and optimizer.zero_grad() come next
    print(backward.plan)  # which the first call has made

    for model, trick in ((plain, nullcontext()), (tricked, saved_in_bf16(tricked))):
        with trick:
            loss(model, images, labels).mean().backward()
    for name, model in (("onecard", ours), ("saved_in_bf16", tricked)):
        print(f"{name}: gradient error {(gradient(model) - gradient(plain)).norm() / gradient(plain).norm():.1e}")


if __name__ == "__main__":
    main()
