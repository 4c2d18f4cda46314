import gc
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from onecard.cli import main
from onecard.device import cards, host
from onecard.runtime.state import device_state
from tests import card
from tests.helpers import ROOT

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure():
    """Workers that each start a thread for every core spend their time waiting for one another."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for the commands that tests start


def pytest_runtest_setup(item):
    if item.get_closest_marker("stand_in") and not card.MODE:
        pytest.skip("needs the stand-in card, on which `make test` runs it")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or the stand-in card on which `make test` runs it")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _on_a_fresh_card(request):
    """A test that is marked `cuda` leaves no cap and no cached memory behind."""
    yield
    if request.node.get_closest_marker("cuda") and torch.cuda.is_initialized():
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    """The stand-in's counters, or None. A test fails if they show a race, or a kernel that it had no values for."""
    if not card.MODE:
        yield None
        return
    from tests.card.driver import counters

    torch.cuda.init()  # so that no test decides for the later ones whether segments expand
    monkeypatch.setattr(cards, "measured_rates", lambda *_: cards.TYPICAL.rates)  # which would be the CPU's
    limits = counters.total, counters.most_pinned
    yield counters
    faults, (counters.total, counters.most_pinned) = (counters.races, counters.uncomputed), limits
    counters.races = counters.uncomputed = 0
    assert faults == (0, 0), "races, and launches without values"


@pytest.fixture(autouse=True)
def _on_a_typical_host(monkeypatch):
    """So that a test's plan does not depend on this machine, or on how busy it is."""
    monkeypatch.setattr(host, "recording_seconds", lambda: cards.TYPICAL.rates.recording)


@pytest.fixture(autouse=True, scope="module")
def _with_imports_frozen():
    """Every plan ends with a collection, which would otherwise go through all the objects of torch and timm."""
    gc.collect()
    gc.freeze()
    with patch.object(gc, "freeze", lambda: None):  # or a run's network would stay, and take the next tests' memory
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(request, tmp_path, monkeypatch):
    """So that no test sees the checkout's datasets/ or writes to its runs/ or to the user's home.

    Only a test that fails keeps its files, since the checkpoints of all would take tens of gigabytes.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.with_name(f"{tmp_path.name}_state")))
    monkeypatch.setenv("ONECARD_CACHE", str(tmp_path.with_name(f"{tmp_path.name}_cache")))
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed == failures:
        shutil.rmtree(tmp_path, ignore_errors=True)
        tmp_path.mkdir(exist_ok=True)  # or a later test would get this name, and with it this cache


@pytest.fixture(autouse=True)
def _on_an_empty_device():
    """What other tests' wrapped models still hold, in reference cycles, would count against the budget."""
    device_state.cache_clear()


@pytest.fixture
def samples():
    """Real files in the benchmarks' formats, whose licences keep them out of the repository."""
    folder = Path(os.environ.get("ONECARD_SAMPLES", ROOT.parent / "shared" / "samples"))
    if not folder.is_dir():
        pytest.skip("set ONECARD_SAMPLES to a folder of real benchmark files")
    return folder


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, on the CPU unless it names a device, and check any exit status that is given."""

    def run(command, *words, status=0):
        capsys.readouterr()
        code = main([command, "device=cpu", *map(str, words)])
        result = Result(code, *capsys.readouterr())
        assert status in (None, result.status), result.err
        return result

    return run
