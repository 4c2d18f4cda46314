import argparse
import io
import os
import pickle
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from onecard.messages import UserError
from onecard.models.loading import load_into, unwrapped
from onecard.models.weights import load_file, read_weights
from tests.helpers import outcome


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3, "loss": np.float64(1.5)},
        lambda state: {"model": state, "args": argparse.Namespace(lr=0.1), "rng": np.random.default_rng(0)},
    ],
)
def test_state_dicts_load_in_any_wrapper(legacy, wrap):
    source, target = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    nn.init.normal_(source.weight)
    state = {f"module.{key}": value for key, value in source.state_dict().items() if key != "num_batches_tracked"}
    torch.save(wrap(state), "theirs.tar", _use_new_zipfile_serialization=not legacy)

    weights = read_weights("theirs.tar")
    load_into(target, weights.tensors, weights.path)

    assert torch.equal(target.weight, source.weight)


@pytest.mark.parametrize("key", ["model_state_dict", "net", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod.", "model.", "net._orig_mod.student."])
def test_weights_load_as_trainers_save_them(key, prefix):
    source, target = network(), network()
    state = {prefix + name: value for name, value in source.state_dict().items()}
    if prefix.endswith(("model.", "student.")):
        state["criterion.weight"] = torch.ones(3)
    torch.save({key: state, "optimizer_state_dict": {"state": {}}, "epoch": 2}, "theirs.pt")
    load_into(target, unwrapped(target, read_weights("theirs.pt")).tensors, Path("theirs.pt"))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: {"best_model": state, "optimizer": {"state": {}}},
        lambda state: {"model": {"state_dict": state}},
        lambda state: state | {"epoch": 3},
        lambda state: {"n_averaged": torch.tensor(2)} | {f"module.{key}": each for key, each in state.items()},
        lambda state: {"format": "pt", "config": {}, "model": state},
    ],
)
def test_the_only_state_dict_in_a_file_is_found(saved):
    torch.save(saved(state := dict(network().state_dict())), "theirs.pt")
    torch.testing.assert_close(read_weights("theirs.pt").tensors, state)


def test_of_two_networks_in_one_file_neither_is_guessed():
    torch.save(nn.ModuleDict({"teacher": network(), "student": network()}).state_dict(), "both.pt")
    with pytest.raises(UserError, match="Not in the network: teacher"):
        load_into(network(), unwrapped(network(), read_weights("both.pt")).tensors, Path("both.pt"))


def network():
    """With a shared layer, a view into a larger storage, several dtypes, and entries that a state dict leaves out."""
    shared = nn.Linear(3, 3, bias=False)
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Sequential(shared, nn.ReLU(), shared))
    model.register_buffer("view", torch.arange(24.0).view(4, 6).T[1:4, 1:])
    model.register_buffer("halves", torch.rand(3).bfloat16())
    model.register_buffer("nothing", torch.empty(0, 2))
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    return model


def assert_holds(path, state):
    torch.testing.assert_close(read_weights(path).tensors, dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_a_pickled_network_gives_its_state_dict(legacy, bare):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model[0].weight]["momentum_buffer"] = torch.ones(1)
    model[0].owner = [model]  # a cycle
    content = model if bare else {"epoch": 1, "model": nn.DataParallel(model), "optimizer": optimizer}
    torch.save(content, "objects.tar", _use_new_zipfile_serialization=not legacy)
    assert_holds("objects.tar", model.state_dict())


def test_any_other_object_gives_its_attributes():
    torch.save([argparse.Namespace(size=(2, 3), fields={"scores": torch.tensor([0.5])})], "boxes.pt")
    assert load_file(Path("boxes.pt")) == [{"size": (2, 3), "fields": {"scores": torch.tensor([0.5])}}]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_cannot_run_code(legacy):
    torch.save({"state_dict": Trap()}, "trap.pt", _use_new_zipfile_serialization=not legacy)
    with pytest.raises(UserError, match=r"trap\.pt holds no state dict"):
        read_weights("trap.pt")
    state = {"weight": torch.ones(2)}
    torch.save({"state_dict": state, "extra": Trap()}, "beside.pt", _use_new_zipfile_serialization=not legacy)
    assert_holds("beside.pt", state)
    assert not Path("sprung").exists()


def test_the_modules_that_a_file_names_are_not_imported(monkeypatch, tmp_path):
    Path("their_code.py").write_text("import torch\nclass Net(torch.nn.Linear): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("their_code").Net(2, 2)
    torch.save({"model": model}, "theirs.pt", _use_new_zipfile_serialization=False)
    del sys.modules["their_code"]
    assert_holds("theirs.pt", model.state_dict())
    assert "their_code" not in sys.modules


def text(value):
    """A Python 2 `str` in a pickle."""
    return b"U" + bytes([len(value)]) + value


def ordered_dict(key, value):
    """As Python 2 pickles one: its class, called on a list of pairs."""
    return b"ccollections\nOrderedDict\n((l(l" + text(key) + b"a" + value + b"aatR"


def storage(values):
    return struct.pack(f"<q{len(values)}f", len(values), *values)


def test_a_python_2_file_saved_on_a_gpu():
    view = b"(" + text(b"8") + b"K\x01K\x03t"  # elements 1 to 3 of the storage
    reference = b"(" + text(b"storage") + b"ctorch.cuda\nFloatStorage\n" + text(b"7") + text(b"cuda:3") + b"K\x04"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + reference + view + b"tQK\x01(K\x02t(K\x01ttR"
    content = b"}" + text(b"state_dict") + ordered_dict(b"w", tensor) + b"s" + text(b"note") + text(b"caf\xe9") + b"s."
    header = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    Path("old.pth").write_bytes(header + content + pickle.dumps(["7"], 2) + storage([1, 2, 3, 4]))
    assert_holds("old.pth", {"w": torch.tensor([3.0, 4.0])})
    assert load_file(Path("old.pth"))["note"] == "café"


def test_the_oldest_format_which_is_a_tar():
    parameter = b"ctorch.nn.parameter\nParameter\n)R(" + text(b"2") + b"QNN\x88\x89tb"
    members = {
        "storages": b"K\x01.(K\x01" + text(b"cpu") + b"ctorch\nFloatStorage\nt." + storage([1, 2, 3, 4, 5]) + b"].",
        "tensors": b"K\x01.(K\x02K\x01ctorch\nFloatTensor\nt." + struct.pack("<6q", 2, 2, 2, 1, 2, 1),
        "pickle": ordered_dict(b"w", parameter) + b".",
    }
    with tarfile.open("resnet.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, raw in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(raw)
            archive.addfile(member, io.BytesIO(raw))
    assert_holds("resnet.pth", {"w": torch.tensor([[2.0, 4.0], [3.0, 5.0]])})
    # torch's own unguarded reader confirms that this file, written just above, is in that format.
    assert torch.load("resnet.pth", weights_only=False)["w"].tolist() == [[2, 4], [3, 5]]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_cut_off_file_of_objects_is_named(legacy):
    torch.save(nn.Linear(9, 9), "file.pt", _use_new_zipfile_serialization=not legacy)
    Path("file.pt").write_bytes(Path("file.pt").read_bytes()[:-24])
    with pytest.raises(UserError, match=r"file\.pt.*again"):
        read_weights("file.pt")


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


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.booleans(), st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_a_file_with_changed_bytes_is_read_or_named_and_runs_nothing(legacy, changes):
    buffer = io.BytesIO()
    torch.save({"model": nn.BatchNorm1d(2), "extra": Trap()}, buffer, _use_new_zipfile_serialization=not legacy)
    raw = bytearray(buffer.getvalue())
    for place, value in changes:
        raw[int(place * len(raw))] = value
    Path("changed.pt").write_bytes(raw)
    assert outcome(lambda path: read_weights(str(path)), Path("changed.pt")) in ("read", "named" if changes else "")
    assert not Path("sprung").exists()
