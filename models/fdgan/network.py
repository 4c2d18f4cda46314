"""The four networks together. In training, a tensor's first two axes are the pair and its branch."""

import torch
from torch import Tensor, nn

from onecard.models import counted_as
from onecard.models.fdgan.layers import Fusion, Generator, PoseDiscriminator
from onecard.models.reid.network import SiameseNet


class FDGAN(nn.Module):
    """The encoder E, the generator G, and the identity and pose discriminators.

    With `branches_apart`, BatchNorm in G and D_pd sees one branch at a time and only the first moves its running
    statistics. That is what an even number of GPUs does, since the authors stack all of branch 1 before branch 2.
    """

    def __init__(
        self,
        backbone: str,
        width: int = 64,
        dropout: float = 0.2,
        skips: int = 0,
        fusion: Fusion = "cat",
        branches_apart: bool = True,
    ) -> None:
        super().__init__()
        self.branches_apart = branches_apart
        self.net_E = SiameseNet(backbone)
        self.net_G = Generator(self.net_E.base_model.width, width, dropout, skips, fusion)
        self.net_Di = SiameseNet(backbone, classes=1)
        self.net_Dp = PoseDiscriminator(width)

    def embed(self, images: Tensor) -> Tensor:
        """Return E's features of normalised [N, 3, H, W] images."""
        return self.net_E.embed(images)

    def forward(self, images: Tensor, poses: Tensor, noise: Tensor) -> Tensor:
        """Draw the people of `images` in `poses`, [N, 18, 256, 128], given [N, 256] noise.

        All images are normalised.
        """
        return self.net_G(poses, self.embed(images), noise)

    def redraw(self, origins: Tensor, poses: Tensor, noise: Tensor, counted: bool) -> tuple[Tensor, Tensor]:
        """Return E's features and G's images, for pairs that share their [N, 256] noise.

        The authors draw once a step and keep the graph. Here each update draws again, and one of them is `counted`.
        """
        features = embedded(self.net_E, origins)
        both = noise[:, None].expand(-1, 2, -1)
        return features, self._by_branch(self.net_G, counted, poses, features, both)

    def judge_pose(self, poses: Tensor, images: Tensor) -> Tensor:
        """Return [N, 2, 1, 30, 14] logits that the images are real ones of those poses."""
        return self._by_branch(self.net_Dp, True, poses, images)

    def judge_identity(self, origins: Tensor, *candidates: Tensor) -> list[Tensor]:
        """Return, for each set of images, [N, 2, 1] logits that they are real ones of the origins' people."""
        return [self.compare(embedded(self.net_Di, origins), embedded(self.net_Di, each)) for each in candidates]

    def compare(self, known: Tensor, candidate: Tensor) -> Tensor:
        """Return D_id's logits, given its features."""
        return self.net_Di.embed_model(known.flatten(0, 1), candidate.flatten(0, 1)).unflatten(0, (-1, 2))

    def _by_branch(self, network: nn.Module, counted: bool, *inputs: Tensor) -> Tensor:
        if not self.branches_apart:
            with counted_as(network, int(counted)):
                return network(*(each.flatten(0, 1) for each in inputs)).unflatten(0, (-1, 2))
        outputs = []
        for branch in range(2):
            with counted_as(network, int(counted and branch == 0)):
                outputs.append(network(*(each[:, branch] for each in inputs)))
        return torch.stack(outputs, 1)


def embedded(network: SiameseNet, images: Tensor) -> Tensor:
    """Return the features of [N, K, 3, H, W] images. BatchNorm is frozen, so they can all go in one call."""
    return network.embed(images.flatten(0, 1)).unflatten(0, images.shape[:2])
