"""The authors' checkpoints, under whatever prefix their training script or a later wrapper gave them."""

import re

from onecard.models.weights import StateDict

_OWN_KEY = re.compile(r"(?:^|\.)((?:base|embed)_model\..+)")


def without_wrappers(tensors: StateDict) -> StateDict:
    """Strip the keys' wrappers: `net.module.base_model.module.base.fc.bias` becomes `base_model.base.fc.bias`."""
    return {
        found[1].replace(".module.", ".") if (found := _OWN_KEY.search(key)) else key: tensor
        for key, tensor in tensors.items()
    }
