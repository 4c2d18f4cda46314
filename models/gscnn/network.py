"""The regular stream, the shape stream, and their fusion."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from onecard.models import BiasedBatchNorm2d, at_least_fp32, bilinear, block
from onecard.models.backbones import renormaliser
from onecard.models.gscnn.backbones import WIDER_RESNET, build_backbone
from onecard.models.gscnn.canny import CannyMode, canny_map
from onecard.models.gscnn.layers import ASPP, CONTEXT, FINE, BasicBlock, Decoder, GatedConv, Norm, conv, enlarge

CLASSIFIER = "final_seg.6."  # the only weights that depend on the number of classes


class GatedSCNN(nn.Module):
    """Semantic segmentation of images of any size.

    Args:
        classes: How many there are.
        backbone: `wider_resnet38`, or the name of a network in timm.
        canny: The kind of Canny map that the weights were trained with.
        dropout: The rates in WiderResNet's last two modules.
        norm: The BatchNorm layer. The authors' keeps a biased running variance.
    """

    def __init__(
        self,
        classes: int = 19,
        backbone: str = WIDER_RESNET,
        canny: CannyMode = "released",
        dropout: Sequence[float] = (0.3, 0.5),
        norm: Norm = BiasedBatchNorm2d,
    ) -> None:
        super().__init__()
        self.canny = canny

        stages, taps = build_backbone(backbone, norm, dropout)
        self.renormalise = nn.Identity() if backbone == WIDER_RESNET else renormaliser(backbone)
        self.stages, self.taps = tuple(stages), tuple(taps)
        for name, stage in stages.items():
            self.add_module(name, stage)
        first, fine, *sides = taps.values()

        self.dsn1 = nn.Conv2d(first, 1, 1)  # never used, but part of the authors' checkpoint
        self.dsn3, self.dsn4, self.dsn7 = (nn.Conv2d(width, 1, 1) for width in sides)
        self.res1, self.res2, self.res3 = (block(BasicBlock(width, norm)) for width in (64, 32, 16))
        self.d1, self.d2, self.d3 = (nn.Conv2d(width, width // 2, 1) for width in (64, 32, 16))
        self.gate1, self.gate2, self.gate3 = (block(GatedConv(width, norm)) for width in (32, 16, 8))
        self.fuse = conv(8, 1, 1)
        self.cw = conv(2, 1, 1)

        self.aspp = block(ASPP(sides[-1], norm))
        self.bot_fine = conv(fine, FINE, 1)
        self.bot_aspp = conv(ASPP.OUTPUTS, CONTEXT, 1)
        self.final_seg = block(Decoder(classes, norm))

    def forward(self, image: Tensor, canny: Tensor | None = None, as_logits: bool = False) -> tuple[Tensor, Tensor]:
        """A normalised [N, 3, H, W] image -> class logits, [N, K, H, W], and the edge probability, [N, 1, H, W].

        Without `canny`, the images' `canny_map`s are computed here, which takes a round trip to the host.
        `as_logits` leaves the edges' sigmoid out.
        """
        if canny is None:
            canny = torch.stack([canny_map(each, self.canny) for each in image]).to(image.device)
        fine, context, edge_logits = self.encode(image, canny)
        # Of all the authors' resizes, this one alone does not align the corners.
        logits = bilinear(at_least_fp32(self.final_seg(fine, context)), image.shape[-2:], align_corners=False)
        return logits, edge_logits if as_logits else edge_logits.sigmoid()

    def encode(self, image: Tensor, canny: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run all that comes before the decoder, so that the streams' wide maps are freed before it runs.

        The two streams advance side by side. The shape stream makes many bytes for little arithmetic, so what it
        keeps for backward can be offloaded while the regular stream computes.
        """
        regular = self.regular_stream(image)
        shape = enlarge(next(regular), image.shape[-2:])
        fine = self.bot_fine(next(regular))
        side = self.dsn3(next(regular))
        shape = self.gate1(self.d1(self.res1(shape)), side)
        side = self.dsn4(next(regular))
        shape = self.d3(self.res3(self.gate2(self.d2(self.res2(shape)), side)))
        last = next(regular)
        edge_logits = at_least_fp32(self.fuse(self.gate3(shape, self.dsn7(last))))
        boundaries = self.cw(torch.cat([edge_logits.sigmoid(), canny.to(edge_logits.dtype)], 1)).sigmoid()
        return fine, self.bot_aspp(self.aspp(last, boundaries)), edge_logits

    def regular_stream(self, x: Tensor) -> Iterator[Tensor]:
        """Yield the backbone's five taps, each computed when it is asked for."""
        x = self.renormalise(x)
        for name in self.stages:
            x = self.get_submodule(name)(x)
            yield from x if isinstance(x, list) else [x] * (name in self.taps)
