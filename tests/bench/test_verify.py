import math
from functools import partial

import pytest
import torch

from onecard.bench.comparison import Comparison, Planned, Result, errors_of
from onecard.commands import verify
from onecard.device import host
from tests.standin import CONFIG

PRESETS = [f"{name}_1gpu" for name in ("gscnn", "reid", "psmnet", "dim", "fdgan_stage2", "fdgan_stage3", "dmmnet")]
BF16 = "memory.precision=bf16", "memory.host=12GB"
KEPT = {}
LARGER = ("--config", CONFIG, "model.width=16", "data.crop=[32,32]", "memory.precision=bf16")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["memory.recompute=all", "memory.channels_last=true"], "recomputing trunk.0"),
        (["memory.recompute_ops=700", "memory.offload=none"], "convolutions of up to 700"),
        (["memory.chunk=1", "memory.recompute_ops=none", "memory.offload=all"], "offloaded in RAM"),
        (["batch.norm=global", "memory.card=min"], "scheduled"),
    ],
)
def test_each_saving_set_by_hand_is_used_and_agrees(cli, settings, words):
    result = cli("verify", *LARGER, *settings, "--json")
    assert words in result.err
    assert max(result.json[key] for key in ("loss_error", "gradient_error", "buffer_error")) < 1e-12
    assert result.json["accumulation_error"] > 1e-2


def test_a_broken_saving_is_caught(cli, monkeypatch):
    monkeypatch.setattr("onecard.runtime.executor.pooled_moments", lambda _, *parts: [each[0] for each in parts])
    result = cli("verify", *LARGER, "memory.chunk=1", "--json", status=2)
    assert min(result.json["gradient_error"], result.json["buffer_error"]) > 1e-3


@pytest.fixture(scope="module", params=PRESETS)
def preset(request):
    """pytest runs one preset's tests in a row."""
    yield request.param
    KEPT.clear()


@pytest.fixture
def verified_plan(cli, monkeypatch, preset):
    """Verify the preset for a card, and return its plan. What no plan changes takes minutes, and is done once."""

    def once(key, compute, *arguments):
        if (preset, key) not in KEPT:
            KEPT[preset, key] = compute(*arguments)
        return KEPT[preset, key]

    def result(self, trick, own=Comparison.result):
        return own(self, trick) if isinstance(trick, Planned) else once(type(trick), own, self, trick)

    monkeypatch.setattr(Comparison, "result", result)
    monkeypatch.setattr(verify, "normalisation_fault", partial(once, "normalisation", verify.normalisation_fault))

    def run(card, *others):
        report = cli("verify", "--config", preset, f"memory.card={card}", *BF16, *others, "--json").json
        assert max(report["gradient_error"], report["buffer_error"]) <= 1e-9 < report["accumulation_error"]
        assert report["plan"]["fits"]
        return report["plan"]

    return run


@pytest.mark.full
def test_each_family_s_fused_plan_agrees(verified_plan):
    assert verified_plan("4GB", "memory.compile=true", "memory.step=scheduled")["fused"]


@pytest.mark.full
@pytest.mark.parametrize("card", ["4GB", "8GB"])
def test_the_published_steps_on_small_cards(verified_plan, monkeypatch, card):
    monkeypatch.setattr(host, "recording_seconds", lambda: 60e-6)  # the host for which these targets are set
    plan = verified_plan(card)
    tensors, reserved, ratio = {"4GB": (2.8, 3.1, 1.15), "8GB": (6.4, 7.1, 1.05)}[card]
    assert plan["train_peak_bytes"] <= tensors * 2**30
    assert plan["reserved_bytes"] <= reserved * 2**30
    assert plan["launches"] <= 4 * plan["baseline_launches"]
    assert plan["time_ratio"] <= ratio


@pytest.mark.full
@pytest.mark.parametrize(
    ("preset", "gib"),
    [("gscnn_1gpu", 2.3), ("reid_1gpu", 0.5), ("psmnet_1gpu", 0.5), ("dim_1gpu", 0.65)],
    indirect=["preset"],
)
def test_the_least_memory(verified_plan, gib):
    assert verified_plan("min")["train_peak_bytes"] <= gib * 2**30


@pytest.mark.full
def test_a_wrapped_plan_does_not_lose_a_fifth_of_a_small_card_to_the_allocator_s_gaps(cli, monkeypatch):
    monkeypatch.setattr(host, "recording_seconds", lambda: 60e-6)
    network = "--model", "timm:resnet50", "--input", "256,3,224,224"
    settings = "card=rtx3060-4GB", "host=12GB", "compile=true", "channels_last=true"
    plan = cli("plan", *network, *(f"memory.{each}" for each in settings), "--json").json
    assert plan["train_peak_bytes"] > 0.9 * plan["budget_bytes"]


@pytest.mark.full
def test_4_gb_also_holds_without_expandable_segments_as_on_windows(cli, monkeypatch, preset):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    plan = cli("plan", "--config", preset, "memory.card=4GB", *BF16, "--json").json
    assert plan["fits"]
    assert plan["reserved_bytes"] <= 3.1 * 2**30


@pytest.mark.full
def test_group_norm_is_counted_in_float32_as_a_card_runs_it(cli):
    words = ("plan", "--config", "reid_1gpu", "model.backbone=resnet50_gn", "memory.precision=bf16", "--json")
    assert cli(*words, "memory.card=24GB").json["train_peak_bytes"] > 7 * 2**30
    assert cli(*words, "memory.card=4GB", "memory.host=12GB").json["fits"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["dmmnet_1gpu", "fdgan_stage2_1gpu", "fdgan_stage3_1gpu"])
def test_the_largest_steps_fit_8_gb_in_fp32(cli, name):
    plan = cli("plan", "--config", name, "memory.card=8GB", "memory.precision=fp32", "--json").json
    assert plan["fits"]
    assert plan["flops_ratio"] <= 1.4


@pytest.mark.parametrize(("bound", "agrees"), [(math.inf, True), (-math.inf, False), (math.nan, False)])
def test_a_buffer_may_hold_an_infinite_bound(bound, agrees):
    ours, plain = (Result(1, {}, {"most": torch.tensor([each, 2])}) for each in (bound, math.inf))
    assert (errors_of(ours, plain)["buffer_error"] == 0) == agrees
