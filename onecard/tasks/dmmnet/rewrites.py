"""DMM-Net without its repeated work."""

import torch
from torch import Tensor
from torch.nn import functional as F

from onecard._torch import BatchNorm
from onecard.models import CountedBatchNorm2d, counted_as
from onecard.models.dmmnet.decoder import Cell
from onecard.models.dmmnet.network import DMMNet, Maps
from onecard.trainer.task import is_repeatable, rewrite


@rewrite(Cell, "gates", "94301cac1dd5", bypassed=lambda cell: [cell.Gates])
def _sharing_all_but_the_mask(cell: Cell, x: Tensor, masks: Tensor, hidden: Tensor, temporal: Tensor) -> Tensor:
    """Convolve once what the three masks share, and add each mask's own part."""
    of_x, of_mask, of_states = cell.Gates.weight.tensor_split([x.shape[1], x.shape[1] + 1], 1)
    shared = F.conv2d(torch.cat([x, hidden, temporal], 1), torch.cat([of_x, of_states], 1), cell.Gates.bias, padding=1)
    return shared[:, None] + F.conv2d(masks.flatten(0, 1)[:, None], of_mask, padding=1).unflatten(0, (-1, 3))


@rewrite(DMMNet, "encode_first", "02337b250fdc", bypassed=lambda network: [network.encoder])
def _once(network: DMMNet, images: Tensor) -> tuple[Maps, Maps]:
    """Encode a clip's first frame once, and count it twice in the running statistics."""
    encoder = network.encoder
    norms = {type(each) for each in encoder.modules() if isinstance(each, BatchNorm)}
    if norms != {CountedBatchNorm2d} or not is_repeatable(encoder):
        return DMMNet.encode_first(network, images)
    with counted_as(encoder, 2):
        return (encoder(images),) * 2


REWRITES = _sharing_all_but_the_mask, _once
