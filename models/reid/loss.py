"""The verification loss: two-class cross-entropy, averaged over the pairs of the whole batch."""

from torch import Tensor
from torch.nn import functional as F


def verification_loss(logits: Tensor, same: Tensor, batch_pairs: Tensor) -> dict[str, Tensor]:
    """Return one replica's share of the loss, and of the percentage of pairs that are judged rightly.

    Args:
        logits: [N, 2].
        same: [N] integers: 1 for one person, 0 for two.
        batch_pairs: The number of pairs in all replicas together.
    """
    return {
        "loss": F.cross_entropy(logits, same, reduction="none").sum() / batch_pairs,
        "accuracy": 100 * (logits.argmax(1) == same).sum() / batch_pairs,
    }
