import math

import pytest

from tests.standin import CONFIG

LARGER = ("--config", CONFIG, "model.width=16", "data.crop=[32,32]", "memory.precision=bf16")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["memory.recompute=all", "memory.channels_last=true"], "recomputing trunk.0"),
        (["memory.redo=700", "memory.park=none"], "convolutions of up to 700"),
        (["memory.chunk=1", "memory.redo=none", "memory.park=all"], "parked in RAM"),
        (["batch.norm=global", "memory.card=min"], "scheduled"),
    ],
)
def test_each_saving_set_by_hand_is_used_and_agrees(cli, settings, words):
    result = cli("verify", *LARGER, *settings, "--json")
    assert words in result.err
    assert max(result.json[key] for key in ("loss_error", "gradient_error", "buffer_error")) < 1e-12
    assert result.json["accumulation_error"] > 1e-2


def test_a_broken_saving_is_caught(cli, monkeypatch):
    monkeypatch.setattr("onecard.memory.scheduled.meetings.pooled_moments", lambda shares, parts: parts[0])
    result = cli("verify", *LARGER, "memory.chunk=1", "--json", status=2)
    assert min(result.json["gradient_error"], result.json["buffer_error"]) > 1e-3


@pytest.mark.full
def test_compiled_blocks_agree(cli):
    assert (
        cli("verify", *LARGER, "memory.compile=true", "memory.recompute=[joint]", "--json").json["gradient_error"]
        < 1e-9
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("preset", "card", "ratio", "moved_gib", "peak_gib"),
    [
        ("psmnet_1gpu", "4GB", 1.05, 0, 2.8),
        ("dim_1gpu", "4GB", 1.05, 0, 2.8),
        ("reid_1gpu", "4GB", 1.05, 0, 2.8),
        ("gscnn_1gpu", "4GB", 1.15, 32, 2.8),
        ("gscnn_1gpu", "8GB", 1.15, 10, 6.4),
        ("dmmnet_1gpu", "4GB", 1.4, math.inf, 2.8),
        ("fdgan_stage2_1gpu", "4GB", 1.4, math.inf, 2.8),
        ("fdgan_stage3_1gpu", "4GB", 1.4, math.inf, 2.8),
        ("psmnet_1gpu", "min", None, None, 0.5),
        ("dim_1gpu", "min", None, None, 0.65),
        ("reid_1gpu", "min", None, None, 0.5),
        ("gscnn_1gpu", "min", None, None, 2.3),
    ],
)
def test_the_published_steps_on_small_cards(cli, preset, card, ratio, moved_gib, peak_gib):
    report = cli(
        "verify", "--config", preset, f"memory.card={card}", "memory.precision=bf16", "memory.host=12GB", "--json"
    ).json
    plan = report["plan"]
    assert max(report["gradient_error"], report["buffer_error"]) <= 1e-9 < report["accumulation_error"]
    assert plan["fits"]
    assert plan["train_peak_bytes"] <= peak_gib * 2**30
    if card != "min":
        assert plan["flops_ratio"] <= ratio
        assert plan["moved_bytes"] <= moved_gib * 2**30


@pytest.mark.full
@pytest.mark.parametrize("preset", ["dmmnet_1gpu", "fdgan_stage2_1gpu", "fdgan_stage3_1gpu"])
def test_the_largest_steps_fit_8_gb_in_fp32(cli, preset):
    plan = cli("plan", "--config", preset, "memory.card=8GB", "memory.precision=fp32", "--json").json
    assert plan["fits"]
    assert plan["flops_ratio"] <= 1.4
