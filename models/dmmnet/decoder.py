"""The ConvLSTM decoder of RVOS, which is recurrent over a frame's objects and, for each object, over time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onecard.models import at_least_fp32, bilinear, block, is_channels_last
from onecard.models.dmmnet.encoder import SKIP_WIDTHS

HIDDEN_WIDTHS = (128, 64, 32, 16)

Levels = Sequence[Tensor]  # a map for each, from stride 32 to stride 4


class Cell(nn.Module):
    """Runs once for each of three masks, with the same weights and states, and averages the results."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.Gates = nn.Conv2d(inputs + 1 + 2 * hidden, 4 * hidden, 3, padding=1)

    def forward(
        self, x: Tensor, masks: Tensor, hidden: Tensor, cell: Tensor, temporal: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next hidden and cell states.

        `hidden` and `cell` are the previous object's. `temporal` is this object's hidden state in the previous frame.
        """
        gates = self.gates(x, masks.to(x.dtype), hidden, temporal)
        axis = 4 if is_channels_last(x) else 2  # a mean, and the gradient of `chunk`, keep only the order of the axes
        i, f, o, g = gates.movedim(2, axis).chunk(4, axis)  # each is [B, 3, hidden, H, W], but for that
        cells = f.sigmoid() * cell[:, None].movedim(2, axis) + i.sigmoid() * g.tanh()
        return (o.sigmoid() * cells.tanh()).mean(1).movedim(axis - 1, 1), cells.mean(1).movedim(axis - 1, 1)

    def gates(self, x: Tensor, masks: Tensor, hidden: Tensor, temporal: Tensor) -> Tensor:
        return torch.stack([self.Gates(torch.cat([x, mask, hidden, temporal], 1)) for mask in masks.split(1, 1)], 1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = zip((0, *HIDDEN_WIDTHS[:-1]), reversed(SKIP_WIDTHS.values()), HIDDEN_WIDTHS, strict=True)
        self.clstm_list = nn.ModuleList(block(Cell(below + skip, hidden)) for below, skip, hidden in widths)
        self.conv_out = nn.Conv2d(HIDDEN_WIDTHS[-1], 1, 3, padding=1)

    def forward(
        self, skips: Levels, masks: Levels, hidden: Levels = (), cell: Levels = (), temporal: Levels = ()
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """One object of each clip -> its logits at stride 2, and its hidden and cell states. Absent states are zero.

        `masks` has three channels: the object's previous mask, its first one, and the matched one.
        """
        hiddens: list[Tensor] = []
        cells = []
        for level, (layer, skip) in enumerate(zip(self.clstm_list, skips, strict=True)):
            x = torch.cat([bilinear(hiddens[-1], skip.shape[-2:], align_corners=True), skip], 1) if level else skip
            like = x[:, : HIDDEN_WIDTHS[level]]  # for its shape and layout
            states = (each[level].to(x.dtype) if each else torch.zeros_like(like) for each in (hidden, cell, temporal))
            h, c = layer(x, masks[level], *states)
            hiddens.append(h)
            cells.append(c)
        doubled = bilinear(hiddens[-1], [2 * side for side in hiddens[-1].shape[-2:]], align_corners=True)
        return at_least_fp32(self.conv_out(doubled)), hiddens, cells

    def refine(self, skips: Levels, masks: Sequence[Tensor], temporal: Sequence[Levels]) -> tuple[Tensor, list[Levels]]:
        """Return probabilities, [B, K, H, W], and each object's hidden states, from three kinds of such masks.

        An object beyond the end of `temporal` is new. The authors enlarge the logits differently in training.
        """
        size = masks[0].shape[-2:]
        pyramid = [torch.stack(level, 2) for level in zip(*map(_pyramid, masks), strict=True)]
        hidden: Levels = ()
        cell: Levels = ()
        all_logits, states = [], []
        for slot in range(masks[0].shape[1]):
            before = temporal[slot] if slot < len(temporal) else ()
            logits, hidden, cell = self(skips, [level[:, slot] for level in pyramid], hidden, cell, before)
            all_logits.append(logits)
            states.append(hidden)
        joined = torch.cat(all_logits, 1)
        enlarged = F.interpolate(joined, size) if self.training else bilinear(joined, size, align_corners=True)
        return enlarged.sigmoid(), states


def _pyramid(masks: Tensor) -> list[Tensor]:
    levels = [masks]
    for _ in range(5):
        levels.append(F.max_pool2d(levels[-1], 2, ceil_mode=True))
    return levels[:1:-1]
