"""The paper's two networks."""

import math

from torch import Tensor, nn

from onecard.models import at_least_fp32, block
from onecard.models.psmnet.aggregation import Hourglass, Residual3d, VolumeEntry, head
from onecard.models.psmnet.features import LARGEST_POOL, FeatureExtraction
from onecard.models.psmnet.regression import DisparityRegression

SIZE_MULTIPLE = 16
SMALLEST_SIDE = 4 * LARGEST_POOL


class PSMNet(nn.Module):
    """What both networks share: features, the cost volume and regression.

    Args:
        max_disparity: Disparities 0 .. max_disparity - 1 are considered. No weight depends on it.
        align_corners: For every resize. The authors' 2018 weights were trained with True.
        spp_padding: Of the pyramid's 1x1 convolutions. The authors' code had 1 until April 2018.
        disparity_scale: Multiplies the output in eval mode. One released file needs it.
    """

    def __init__(
        self, max_disparity: int = 192, align_corners: bool = False, spp_padding: int = 0, disparity_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.max_disparity = max_disparity
        self.disparity_scale = disparity_scale
        self.feature_extraction = FeatureExtraction(align_corners, spp_padding)
        self.dres0 = block(VolumeEntry())
        self.dres1 = block(Residual3d())
        self.add_aggregation()
        self.regression = DisparityRegression(max_disparity, align_corners)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d):  # transposed convolutions keep PyTorch's default
                nn.init.normal_(module.weight, std=math.sqrt(2 / (math.prod(module.kernel_size) * module.out_channels)))

    def add_aggregation(self) -> None:
        """Add the layers that `aggregate` runs."""
        raise NotImplementedError

    def aggregate(self, cost: Tensor) -> list[Tensor]:
        """Return each head's logits, [N, 1, D/4, H/4, W/4], from a volume of 32 channels."""
        raise NotImplementedError

    def forward(self, left: Tensor, right: Tensor) -> Tensor | list[Tensor]:
        """Two normalised [N, 3, H, W] views -> the left view's disparity, [N, 1, H, W].

        In training the result is a list, with one map for each head.
        """
        height, width = left.shape[-2:]
        if left.shape != right.shape or any(side % SIZE_MULTIPLE or side < SMALLEST_SIDE for side in (height, width)):
            raise ValueError(
                f"PSMNet takes two views of one size, each side a multiple of {SIZE_MULTIPLE} and at least "
                f"{SMALLEST_SIDE}; got {list(left.shape)} and {list(right.shape)}. Pad them at the top and right."
            )
        # Two calls, so that BatchNorm sees the left and the right views apart.
        features = self.feature_extraction(left), self.feature_extraction(right)
        logits = self.aggregate(self.dres1(self.dres0(*features, self.max_disparity // 4)))
        if self.training:
            return [self.regression(each, height, width) for each in logits]
        return self.regression(logits[-1], height, width) * self.disparity_scale


class Basic(PSMNet):
    def add_aggregation(self) -> None:
        self.dres2, self.dres3, self.dres4 = (block(Residual3d()) for _ in range(3))
        self.classify = block(head())

    def aggregate(self, cost: Tensor) -> list[Tensor]:
        return [self.classify(self.dres4(self.dres3(self.dres2(cost))))]


class StackedHourglass(PSMNet):
    def add_aggregation(self) -> None:
        self.dres2, self.dres3, self.dres4 = (block(Hourglass()) for _ in range(3))
        self.classif1, self.classif2, self.classif3 = (block(head()) for _ in range(3))

    def aggregate(self, cost: Tensor) -> list[Tensor]:
        out, pre1, post = self.dres2(cost, cost)
        logits1 = at_least_fp32(self.classif1(out))
        out, _, post = self.dres3(out, cost, pre1, post)
        logits2 = self.classif2(out) + logits1
        out, _, _ = self.dres4(out, cost, pre1, post)  # pre1 again, as in the authors' code and weights
        return [logits1, logits2, self.classif3(out) + logits2]
