"""Plans and kernels on disk: a second start does not search or compile, and a damaged or stale entry is made again."""

import copy
from pathlib import Path

import pytest
from torch import nn

import onecard
from onecard.device import cache
from onecard.planner.search import Planner
from onecard.runtime import inductor
from onecard.runtime.state import device_state
from tests.helpers import finish, start
from tests.runtime.test_fused import needs_a_compiler
from tests.wrap.steps import assert_same_step, images, small

X = images(8, 32)


@pytest.fixture
def searches(monkeypatch):
    """Takes a step with a new wrapper, as a new process would, and returns how often the planner searched."""
    found, search = [], Planner._over_chunk_sizes
    monkeypatch.setattr(
        Planner, "_over_chunk_sizes", lambda *args, **kwargs: found.append(1) or search(*args, **kwargs)
    )
    monkeypatch.setattr("onecard.step.plans.WORTH_KEEPING", 0)

    def count(model, x, **settings):
        found.clear(), device_state.cache_clear()
        assert_same_step(onecard.wrap(copy.deepcopy(model), card="min", **settings), copy.deepcopy(model), x)
        return len(found)

    return count


def test_a_plan_is_searched_for_once_unless_something_changes(searches, monkeypatch):
    assert searches(small(), X, host="1GB") > 0
    assert searches(small(), X, host="1GB") == 0
    assert searches(small(nn.Tanh()), X, host="1GB") > 0
    assert searches(small(), X[:6], host="1GB") > 0
    assert searches(small(), X, host="2GB") > 0
    assert searches(small(), X, host="1GB", offload="none") > 0
    monkeypatch.setattr(cache, "_own_source", lambda: b"another release")
    assert searches(small(), X, host="1GB") > 0


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"true", b"null")]
)
def test_a_damaged_plan_is_made_again(searches, damage):
    searches(small(), X, host="1GB")
    for file in (cache.folder() / "plans").iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert searches(small(), X, host="1GB") > 0
    assert searches(small(), X, host="1GB") == 0


def test_a_cache_that_cannot_be_written_only_costs_time(searches, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ONECARD_CACHE", "file/cache")
    assert searches(small(), X, host="1GB") == searches(small(), X, host="1GB") > 0


@pytest.mark.parametrize(("most", "left"), [(3, 3), (2, 0)])
def test_compiled_files_are_dropped_when_there_are_too_many(monkeypatch, tmp_path, most, left):
    monkeypatch.setenv("ONECARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inductor, "_MOST_BINARIES", most)
    folder = cache.folder() / "inductor"
    with inductor.own_folder():
        folder.mkdir(exist_ok=True)
        for name in "abc":
            (folder / f"{name}.so").write_text(name)
    with inductor.own_folder():
        assert len(list(folder.glob("*.so"))) == left


A_FUSED_STEP = """
import logging
from tests.wrap.steps import *
logging.basicConfig(level="INFO")
assert_same_step(*pair(small(), compile=True), images(4))
"""


@needs_a_compiler
@pytest.mark.full
def test_kernels_are_compiled_once_and_again_if_their_files_are_cut_short():
    both = [start("-c", A_FUSED_STEP) for _ in range(2)]  # as under torchrun
    assert "Compiling" in "".join(map(finish, both))
    assert "Compiling" not in finish(start("-c", A_FUSED_STEP))
    for pattern in ("inductor/**/*.so", "kernels/*"):
        files = list(cache.folder().glob(pattern))
        assert files
        for file in files:
            file.write_bytes(file.read_bytes()[:900])
        finish(start("-c", A_FUSED_STEP))
        assert max(file.stat().st_size for file in cache.folder().glob(pattern)) > 900
