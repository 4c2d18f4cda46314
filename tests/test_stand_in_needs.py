"""Where the stand-in card cannot be built, it says why."""

import pytest

from tests.card import launch


@pytest.mark.parametrize(("cuda", "is_refused"), [("13.0", False), ("12.6", True), (None, True)])
def test_headers_that_another_build_of_torch_has_left_are_not_enough(monkeypatch, tmp_path, cuda, is_refused):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")
    monkeypatch.setattr(launch, "PACKAGES", tmp_path)
    monkeypatch.setattr(launch, "HEADERS", [tmp_path])
    monkeypatch.setattr(launch.sys, "platform", "linux")
    monkeypatch.setattr(launch.shutil, "which", lambda tool: tool)
    assert launch.why_not() == ("needs the default build of torch, which is for CUDA 13" if is_refused else None)
