"""Matching and refining, frame by frame: on training clips, and on a video of any length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onecard.models.dmmnet.decoder import Decoder, Levels
from onecard.models.dmmnet.encoder import Encoder, box_features
from onecard.models.dmmnet.matching import Match, match

Maps = tuple[list[Tensor], list[Tensor]]  # the encoder's


@dataclass(frozen=True)
class Clips:
    """B training clips of T frames, with S slots for objects. The lists are by clip, and then by frame."""

    images: Tensor  # [B, T, 3, H, W], normalised
    truth: Tensor  # [B, T, S, H, W], boolean
    first_boxes: Tensor  # [B, S, 4]
    present: Sequence[Sequence[bool]]  # [B][S]: which slots the first frame shows. Shapes depend on it.
    boxes: Sequence[Sequence[Tensor]]  # [P, 4], with another P in each
    proposals: Sequence[Sequence[Tensor]]  # [P, H, W]
    own_previous: Tensor  # a boolean: whether a frame's previous mask is the prediction rather than the truth


@dataclass(frozen=True)
class Frame:
    matches: list[Match]  # by clip
    matched: Tensor  # [B, S, H, W]
    refined: Tensor  # [B, K, H, W], for the K slots that any clip has a template for


class DMMNet(nn.Module):
    def __init__(self, backbone: str = "resnet101") -> None:
        super().__init__()
        self.encoder = Encoder(backbone)
        self.decoder = Decoder()

    def forward(
        self,
        image: Tensor,
        boxes: Tensor,
        proposals: Tensor,
        first_boxes: Tensor,
        first_masks: Tensor,
        previous: Tensor,
        templates: Tensor | None = None,
        hidden: Sequence[Levels] = (),
    ) -> tuple[Tensor, Tensor, list[Levels]]:
        """Follow N objects into one more frame, a normalised [3, H, W] image with P proposals.

        Args:
            boxes, proposals: [P, 4] and [P, H, W].
            first_boxes: [n, 4], of the objects that start in this frame. They come last among the N.
            first_masks, previous: [N, H, W]. A starting object's previous mask is its first.
            templates, hidden: As the last call returned them.

        Returns:
            The probabilities, [N, H, W], and the templates and hidden states for the next call.
        """
        matching, skips = self.encoder(image[None])
        features, started = box_features(matching, [torch.cat([boxes, first_boxes])])[0].tensor_split([len(boxes)])
        templates = started if templates is None else torch.cat([templates, started])
        (found,) = match([templates], [previous], [features], [proposals], training=False)
        refined, hidden = self.decoder.refine(skips, [previous[None], first_masks[None], found.masks[None]], hidden)
        return refined[0], templates, hidden

    def encode_first(self, images: Tensor) -> tuple[Maps, Maps]:
        """Encode a clip's first frame twice, as the authors do: for the templates, and as a frame like the others."""
        return self.encoder(images), self.encoder(images)

    def unroll(self, clips: Clips) -> Iterator[Frame]:
        """Run the training pass, and yield each frame's results.

        As in the authors' code, a clip with N templates matches its first N slots, and K templates in the replica
        decode the first K, even where an empty slot lies among them.
        """
        counts = [sum(each) for each in clips.present]
        decoded = max(1, sum(map(any, zip(*clips.present, strict=True))))
        present, slots = clips.truth[:, 0].flatten(2).any(2), clips.truth.shape[2]

        for_templates, maps = self.encode_first(clips.images[:, 0])
        starts = box_features(for_templates[0], list(clips.first_boxes))
        templates = [(each * shown[:, None])[:n] for each, shown, n in zip(starts, present, counts, strict=True)]

        previous = first = clips.truth[:, 0].to(clips.images.dtype)
        hidden: list[Levels] = []
        for time in range(clips.images.shape[1]):
            if time:
                maps = self.encoder(clips.images[:, time])
            features = box_features(maps[0], [each[time] for each in clips.boxes])
            before = [each[:n] for each, n in zip(previous, counts, strict=True)]
            matches = match(templates, before, features, [each[time] for each in clips.proposals], training=True)
            matched = torch.stack([_filled(each.masks, slots) for each in matches]) * present[..., None, None]
            masks = [each[:, :decoded] for each in (previous, first, matched)]
            refined, hidden = self.decoder.refine(maps[1], masks, hidden)
            yield Frame(matches, matched, refined)
            if time:
                previous = torch.where(clips.own_previous, _filled(refined, slots), clips.truth[:, time])


def _filled(masks: Tensor, slots: int) -> Tensor:
    """Pad [..., n, H, W] to [..., slots, H, W] with empty masks."""
    return F.pad(masks, (0, 0, 0, 0, 0, slots - masks.shape[-3]))
