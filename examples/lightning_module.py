"""A Lightning module, whose network is wrapped.

pip install ".[examples]"
python -m examples.lightning_module
"""

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import onecard
from examples.triplet_loop import batch_hard_triplet, batches, largest_difference, network


class Embedder(lightning.LightningModule):
    def __init__(self, wrapped: bool) -> None:
        super().__init__()
        self.network = onecard.wrap(network(), chunk=4) if wrapped else network()

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        images, labels = batch
        return batch_hard_triplet(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def train(wrapped: bool) -> dict[str, Tensor]:
    module = Embedder(wrapped)
    trainer = lightning.Trainer(
        max_epochs=2, devices=1, precision="64-true", gradient_clip_val=1, accumulate_grad_batches=2, barebones=True
    )
    trainer.fit(module, DataLoader(batches(), batch_size=None))
    return module.state_dict()


if __name__ == "__main__":
    print(f"The wrapped and the plain run end {largest_difference(train(True), train(False)):.0e} apart.")
