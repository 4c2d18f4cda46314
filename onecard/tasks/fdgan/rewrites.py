"""FD-GAN's identity discriminator, with the origins embedded once for the real images and the drawn ones."""

import torch
from torch import Tensor

from onecard.models.fdgan.network import FDGAN, embedded
from onecard.trainer.task import is_repeatable, rewrite


@rewrite(FDGAN, "judge_identity", "e5fc1389430e", bypassed=lambda gan: [gan.net_Di, gan.net_Di.base_model])
def _in_one_call(gan: FDGAN, origins: Tensor, *candidates: Tensor) -> list[Tensor]:
    """Embed the origins and all the candidates in one call."""
    encoder = gan.net_Di.base_model
    if len(candidates) < 2 or encoder.training or not is_repeatable(encoder):
        return FDGAN.judge_identity(gan, origins, *candidates)
    known, *others = embedded(gan.net_Di, torch.cat([origins, *candidates], 1)).split(2, 1)
    return [gan.compare(known, each) for each in others]


REWRITES = (_in_one_call,)
