"""A whole detector: a list of images and their boxes go in, proposals are sampled inside, and the losses come out.

python -m examples.faster_rcnn
"""

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

import onecard
from examples.triplet_loop import largest_difference


def detector() -> nn.Module:
    """Small and in float64, so that the two runs can be seen to agree. `fasterrcnn_resnet50_fpn` is wrapped alike."""
    torch.manual_seed(0)
    backbone = nn.Sequential(Conv2dNormActivation(3, 8, stride=2), Conv2dNormActivation(8, 16, stride=2))
    backbone.out_channels = 16
    return detection.FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(sizes=((16, 32),), aspect_ratios=((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=2, sampling_ratio=1),
        box_batch_size_per_image=8,
    ).double()


def batch() -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Each image has its own size and number of boxes.

    None needs padding, where an untrained network gives equal scores and so rounding would choose the proposals.
    """
    images, targets = [], []
    for count in range(1, 5):
        corners = 20 * torch.rand(count, 2, dtype=torch.float64)
        images.append(torch.rand(3, 48 + 4 * count, 48 + 4 * count, dtype=torch.float64))
        targets.append({"boxes": torch.cat([corners, corners + 20], 1), "labels": torch.randint(1, 3, (count,))})
    return images, targets


def train(wrapped: bool) -> dict[str, Tensor]:
    model = detector()
    if wrapped:
        onecard.wrap(model, chunk=2)  # with a network of real size: card="8GB"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(2):
        sum(model(*batch()).values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


if __name__ == "__main__":
    print(f"The wrapped and the plain run end {largest_difference(train(True), train(False)):.0e} apart.")
