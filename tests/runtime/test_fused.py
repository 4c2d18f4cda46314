"""Fused segments with the kernels that Inductor really builds, and what happens where it cannot."""

import copy
import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onecard
from onecard.capture.table import facts_of
from onecard.device import cache
from onecard.device.precision import Precision
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.runtime import compilation, inductor
from onecard.runtime.fused import FusedFunction
from tests import helpers
from tests.helpers import assert_same_tensors, finish, quick_only, relative_error, start
from tests.runtime.test_scheduled import LAYERS, WIDTH, conv, plain_loss, streamed_step, whole_batch_step
from tests.wrap.steps import Apply, assert_same_step, images, pair, small, step
from tools.generated_code import fused_functions, of_code, of_plan

FUSED = Strategy(2, RecomputeRule(2.2), room=0, fused=True)
needs_a_compiler = pytest.mark.skipif(bool(inductor.why_not(torch.device("cpu"))), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def one_cache(tmp_path_factory, monkeypatch):
    """Inductor spends many seconds on its first kernel in a new folder."""
    monkeypatch.setenv("ONECARD_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))


@pytest.fixture
def calls(monkeypatch):
    """How often a fused step has run as its kernel, and as its parts."""
    counts, call, unfused = {"all": 0, "parts": 0}, FusedFunction.__call__, FusedFunction.unfused

    def counted(name, function):
        return lambda *arguments: counts.update({name: counts[name] + 1}) or function(*arguments)

    monkeypatch.setattr(FusedFunction, "__call__", counted("all", call))
    monkeypatch.setattr(FusedFunction, "unfused", counted("parts", unfused))
    return counts


def forced(model, strategy=FUSED):
    return helpers.forced(copy.deepcopy(model), strategy)


@needs_a_compiler
def test_a_wrapped_network_runs_its_kernels_and_is_exact(calls):
    ours, plain = pair(small(), compile=True)
    assert_same_step(ours, plain, images(4))
    assert "fused" in str(ours)
    assert calls["all"] > 0 == calls["parts"]


@needs_a_compiler
@pytest.mark.full
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_in_uneven_chunks(name, calls):
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), LAYERS[name](), nn.BatchNorm2d(WIDTH), nn.SiLU()).double()
    x = torch.randn(3, 2, 4, 4, dtype=torch.float64)
    assert_same_tensors(streamed_step(model, plain_loss, x, [3], FUSED), whole_batch_step(model, plain_loss, x))
    assert calls["all"] > calls["parts"]


@needs_a_compiler
@pytest.mark.full
def test_a_graph_is_compiled_inside_a_join(calls):
    assert_same_step(
        forced(copy.deepcopy(plain := small(Apply(lambda x: x + (x.sin() + 3)[x > 0].mean())))), plain, images()
    )
    assert calls


def test_random_numbers_are_those_of_the_plain_step():
    ours, plain = pair(small(nn.Dropout(0.5), Apply(lambda x: x + torch.randn_like(x).sin())), compile=True)
    assert_same_step(ours, plain, images(4))


@needs_a_compiler
def test_a_number_that_changes_is_not_taken_from_the_kernel(calls):
    factors = [2.0]
    ours, plain = pair(small(Apply(lambda x: x * factors[0])), compile=True)
    for factors[0] in (2.0, 3.0, 2.0):
        assert_same_step(ours, plain, images(4))
    assert calls["all"] > 0 == calls["parts"]  # whose temporaries no plan would have counted


@needs_a_compiler
@pytest.mark.full
def test_the_moments_of_values_far_from_zero_do_not_cancel():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Apply(lambda x: x + 3000), nn.BatchNorm2d(4, momentum=1), nn.ReLU())
    ours, plain, x = forced(model), copy.deepcopy(model).double(), images(4, 16)
    ours(x.float()).sum().backward(), plain(x)
    torch.testing.assert_close(ours[2].running_var.double(), plain[2].running_var, rtol=1e-3, atol=0)


@needs_a_compiler
@pytest.mark.full
@pytest.mark.parametrize("name", ["unit", "sigmoid", "halves"])
def test_in_half_precision_it_rounds_no_worse_than_the_unfused_step(name):
    torch.manual_seed(0)
    model, x = nn.Sequential(conv(2), LAYERS[name](), nn.BatchNorm2d(WIDTH), nn.Tanh()), torch.randn(4, 2, 16, 16)
    exact = whole_batch_step(copy.deepcopy(model).double(), plain_loss, x.double())
    fused, unfused = (
        relative_error(streamed_step(model, plain_loss, x, [4], replace(FUSED, fused=each), Precision("bf16")), exact)
        for each in (True, False)
    )
    assert fused < 1.5 * unfused


@needs_a_compiler
@pytest.mark.full
def test_a_maximum_is_found_again_in_backward_although_kernels_round_otherwise():
    model = small(Apply(lambda x: (y := F.gelu(x).exp()) / y.amax((2, 3), keepdim=True))).float()
    ours, x = forced(model, replace(FUSED, rule=RecomputeRule(4.5))), images(4).float()
    assert relative_error(step(ours, x)[2], step(model, x)[2]) < 1e-3


@needs_a_compiler
@pytest.mark.full
def test_and_so_it_is_when_forward_and_backward_have_one_plan():
    torch.manual_seed(0)
    model, x = nn.Sequential(conv(2), nn.GELU(), Apply(lambda x: x.amax((2, 3)))), torch.randn(4, 2, 16, 16)
    ours = streamed_step(model, plain_loss, x, [4], FUSED, Precision("fp32"))
    assert relative_error(ours, whole_batch_step(model, plain_loss, x)) < 1e-4


@needs_a_compiler
@pytest.mark.full
@pytest.mark.parametrize("folder", ["my cache", "file/cache"])
def test_a_cache_folder_that_inductor_cannot_use_is_no_obstacle(folder, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ONECARD_CACHE", folder)
    finish(start("-c", "from tests.wrap.steps import *; assert_same_step(*pair(small(), compile=True), images(4))"))


UNARY = "neg abs sgn sign reciprocal rsqrt sqrt exp log log1p sin cos erf relu sigmoid tanh".split()  # noqa: SIM905
ACTIVATIONS = "silu gelu elu mish softplus leaky_relu hardswish hardsigmoid hardtanh".split()  # noqa: SIM905
OPERATIONS = {
    **{name: getattr(torch, name) for name in UNARY},
    **{name: getattr(F, name) for name in ACTIVATIONS},
    "arithmetic": lambda x: (1 - x * x.sin() / (x + 2) - x).pow(3),
    "of three": lambda x: x.lerp(x.cos(), 0.3).addcmul(x, x).addcdiv(x, x + 2),
    "clamps": lambda x: x.clamp(0.2, 0.8) + x.clamp_min(0.3) + x.clamp_max(0.6) + F.threshold(x, 0.4, 2),
    "choices": lambda x: x.maximum(x.cos()).minimum(x.exp()).masked_fill(x.ne(0.5) & ~(x <= 0.2) | (x == 1), 3),
    "logic": lambda x: x.where(x.ge(0.5).logical_and(x < 0.7).logical_or(x.gt(0.9).logical_not()), x.clone()),
    "dropout and sums": lambda x: F.dropout(x).square().sum(1, keepdim=True) + x.sin().mean(1, keepdim=True),
}


@needs_a_compiler
@pytest.mark.full
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_fused_operation_is_exact_and_calls_no_kernel_that_the_plan_has_not_counted(name, monkeypatch):
    sources, source = [], FusedFunction.source
    monkeypatch.setattr(FusedFunction, "source", lambda self: sources.append(source(self)) or sources[-1])
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Apply(lambda x: OPERATIONS[name](x.sigmoid()) * x)).double()
    assert_same_step(forced(model, Strategy(fused=True)), model, images(4))
    assert sources
    assert not [line for each in sources for line in each.splitlines() if re.match(r"\s+buf\d+ = torch\.ops", line)]
    assert name not in UNARY + ACTIVATIONS or facts_of(name).fuses_as == "pointwise"


@pytest.mark.cuda
@pytest.mark.parametrize(
    "source",
    [
        ["--model", "tests.wrap.steps:four_units", "--input", "16,3,64,64", "memory.chunk=8"],
        pytest.param(["--model", "timm:resnet50", "--input", "256,3,224,224"], marks=pytest.mark.full),
        pytest.param(["--config", "psmnet_1gpu"], marks=pytest.mark.full),
        pytest.param(["--config", "dim_1gpu"], marks=pytest.mark.full),
    ],
    ids=lambda words: words[1].rpartition(":")[2],
)
def test_the_estimate_has_the_kernels_and_bytes_of_the_code_for_a_card(source):
    functions = fused_functions(source)
    assert of_plan(functions) == pytest.approx(of_code(functions), rel=0.1)


def without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


def with_a_failing_compiler(monkeypatch):
    monkeypatch.setattr(compilation, "_built", {})
    monkeypatch.setattr(inductor, "own_folder", lambda afresh: 1 / 0)


@pytest.mark.parametrize(
    ("fault", "words"), [(without_a_compiler, "no-such-compiler"), (with_a_failing_compiler, "Zero")]
)
def test_true_fails_with_the_reason_and_auto_says_it_once_and_goes_on(fault, words, monkeypatch, caplog):
    fault(monkeypatch)
    with pytest.raises(onecard.UserError, match=f"memory.compile=true cannot be met.*{words}"):
        onecard.wrap(small(), compile=True)(images())
    ours, plain = as_on_a_card(monkeypatch, seconds_a_kernel=0)
    with caplog.at_level(logging.INFO, "onecard"):
        for _ in range(5):
            assert_same_step(ours, plain, images())
    assert len(re.findall(f"runs unfused.*{words}", caplog.text)) == 1


def as_on_a_card(monkeypatch, seconds_a_kernel):
    """A pair whose `auto` may fuse."""
    for name in ("COMPILE_SECONDS", "LOAD_SECONDS"):
        monkeypatch.setattr(compilation, name, seconds_a_kernel)
    ours, plain = pair(small())
    assert_same_step(ours, plain, images())
    (driver,) = helpers.guest_of(ours).drivers.values()
    driver.backend.fusing.is_on = True
    return ours, plain


@needs_a_compiler
@pytest.mark.parametrize(("seconds_a_kernel", "is_fused"), [(1e-5, True), (1e3, False)])
def test_auto_fuses_once_that_would_have_paid(seconds_a_kernel, is_fused, monkeypatch, calls):
    monkeypatch.setattr(compilation, "_built", {})
    ours, plain = as_on_a_card(monkeypatch, seconds_a_kernel)
    for _ in range(8):
        assert_same_step(ours, plain, images(4))
    assert (calls["all"] > 0) == is_fused


@pytest.mark.parametrize(
    ("capability", "has_triton", "words"), [((7, 5), True, "RTX 30"), ((8, 6), False, "is not installed")]
)
def test_a_card_that_triton_does_not_serve_is_told_apart_without_trying(capability, has_triton, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(inductor, "find_spec", lambda name: has_triton)
    assert words in inductor.why_not(torch.device("cuda", 0))


@pytest.mark.cuda
def test_a_wrong_kernel_is_caught_on_a_card(monkeypatch):
    if reason := inductor.why_not(torch.device("cuda", 0)):
        pytest.skip(reason)
    monkeypatch.setattr(compilation, "_built", {})
    monkeypatch.setattr(cache.Entry, "read", lambda self: None)
    built = inductor.built
    monkeypatch.setattr(inductor, "built", lambda source: lambda inputs: [1.002 * x for x in built(source)(inputs)])
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Apply(lambda x: x * 0.2 / 0.7)).cuda()
    with pytest.raises(onecard.UserError, match="is wrong"):
        onecard.wrap(model, compile=True, chunk=2, self_check=False)(images(4).float().cuda())


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_the_check_tells_a_rounded_factor_from_rounded_results(half):
    x = torch.randn(2**16, generator=torch.Generator().manual_seed(0)).to(half)
    rounded_once, expected, eps = (x.float() * 0.2 / 0.7).to(half), (x * 0.2 / 0.7).double(), torch.finfo(half).eps
    with_rounded_factors = x * torch.tensor([0.2], dtype=half) / torch.tensor([0.7], dtype=half)
    assert compilation.differs(with_rounded_factors.double(), expected, eps)
    assert not any(compilation.differs(rounded_once[:n].double(), expected[:n], eps) for n in (1, 2, 5, 64, 2**16))


@pytest.mark.cuda
@pytest.mark.parametrize("name", quick_only(LAYERS, "unit"))
def test_on_a_card(name, calls):
    if reason := inductor.why_not(torch.device("cuda", 0)):
        pytest.skip(reason)
    torch.manual_seed(0)
    model = nn.Sequential(conv(2), LAYERS[name](), nn.BatchNorm2d(WIDTH), nn.SiLU()).double().cuda()
    x = torch.randn(4, 2, 4, 4, dtype=torch.float64)
    expected = whole_batch_step(model, plain_loss, x.cuda())
    assert relative_error(streamed_step(model, plain_loss, x, [4], FUSED), expected) < 1e-9
    assert calls["all"] > calls["parts"]
    assert not [each for each in psutil.Process().children() if "compile_worker" in " ".join(each.cmdline())]


@pytest.mark.cuda
@pytest.mark.full
def test_a_transformer_is_fused_on_a_card(calls):
    if reason := inductor.why_not(torch.device("cuda", 0)):
        pytest.skip(reason)
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).double().cuda().eval()
    models, words = pair(bert, compile=True, self_check=False), torch.randint(20, (4, 6)).cuda()
    for model in models:
        model(words).pooler_output.sin().sum().backward()
    assert relative_error(*map(helpers.gradients_of, models)) < 1e-9
    assert calls["all"] > calls["parts"]
