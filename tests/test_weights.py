import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from onecard.messages import UserError
from onecard.weights import load_into, read_weights


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda state: state, lambda state: {"state_dict": state, "epoch": 3, "loss": np.float64(1.5)}]
)
def test_state_dicts_load_in_any_wrapper(legacy, wrap):
    source, target = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    nn.init.normal_(source.weight)
    state = {f"module.{key}": value for key, value in source.state_dict().items() if key != "num_batches_tracked"}
    torch.save(wrap(state), "theirs.tar", _use_new_zipfile_serialization=not legacy)

    weights = read_weights("theirs.tar")
    load_into(target, weights.tensors, weights.path)

    assert torch.equal(target.weight, source.weight)


def test_a_file_cannot_run_code():
    torch.save({"state_dict": Trap()}, "trap.pt")
    with pytest.raises(UserError, match=r"trap\.pt"):
        read_weights("trap.pt")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("damage", [lambda raw: raw[:200], lambda raw: b"", lambda raw: b"<html>Quota exceeded</html>"])
def test_a_damaged_file_is_named(damage):
    torch.save(nn.Linear(9, 9).state_dict(), "file.pt")
    Path("file.pt").write_bytes(damage(Path("file.pt").read_bytes()))
    with pytest.raises(UserError, match=r"file\.pt.*again"):
        read_weights("file.pt")


def test_another_network_s_weights_are_explained():
    with pytest.raises(
        UserError, match=r"Missing from the file: bias\n.*: extra\n.*\[3, 2\] in the file, \[2, 2\] here"
    ):
        load_into(nn.Linear(2, 2), {"weight": torch.ones(3, 2), "extra": torch.ones(1)}, Path("file.pt"))


def test_a_newer_format_asks_for_an_upgrade():
    torch.save({"format": 99, "config": {}, "model": {}}, "future.pt")
    with pytest.raises(UserError, match="Upgrade"):
        read_weights("future.pt")
