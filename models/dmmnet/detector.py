"""torchvision's Mask R-CNN as the source of proposals. It is never trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

MOST_DETECTIONS = 50


class Detector(nn.Module):
    """`weights` is torchvision's state dict, or None for random weights."""

    def __init__(self, weights: Mapping[str, Tensor] | None, short_side: int) -> None:
        from torchvision.models.detection import maskrcnn_resnet50_fpn  # slow to import

        super().__init__()
        self.network: Any = maskrcnn_resnet50_fpn(
            weights_backbone=None,
            min_size=short_side,
            max_size=round(short_side * 1333 / 800),
            box_score_thresh=0.0,
            box_detections_per_img=MOST_DETECTIONS,
        )
        if weights is not None:
            self.network.load_state_dict(weights)
            for layer in self.network.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eps = 1e-12  # the COCO weights were trained with none
        self.eval()

    @torch.no_grad()
    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
        """[3, H, W] RGB from 0 to 1 -> boxes, scores, [P, 28, 28] masks, and the (width, height) of the boxes' frame.

        The last stage, which would paste each mask at full size, is left out.
        """
        images, _ = self.network.transform([image])
        features = self.network.backbone(images.tensors)
        regions, _ = self.network.rpn(images, features)
        (found,), _ = self.network.roi_heads(features, regions, images.image_sizes)
        return found["boxes"], found["scores"], found["masks"][:, 0], images.image_sizes[0][::-1]


def coco_weights() -> Mapping[str, Tensor]:
    """Return Mask R-CNN's COCO weights. They are downloaded once, into torch's cache."""
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

    return MaskRCNN_ResNet50_FPN_Weights.COCO_V1.get_state_dict(progress=True, check_hash=True, weights_only=True)
