"""PyTorch's own samples of each operator and layer, in chunks and in tiles, against the plain step in float64.

Each input passes through a layer that starts a cut and changes no value. Dropout follows each result: its mask is drawn
in the order of memory, and so shows a layout that was recorded wrongly.
"""

import copy
import os
import random
import re
from functools import cache

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import onecard
from onecard.capture import axes, signatures
from onecard.step.backend import ScheduledBackend
from tests import card

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
SAMPLES = int(os.environ.get("ONECARD_OPERATOR_SAMPLES", 3))  # of each operator, in each way
WAYS = {"chunks": {"chunk": 2}, "permuted": {"chunk": 2}, "tiles": {"tile": 2}}
# Their values are undefined, they need a GPU, or they misread a permuted input, which their callers never give them.
LEFT_OUT = "empty|jiterator|flash_attention_for_cpu"


@cache
def infos():
    """Return the operators and the layers, each by name."""
    with torch.backends.__allow_nonbracketed_mutation():  # the import would freeze the flags for all other tests
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    usable = (x for x in op_db if x.supports_dtype(torch.float64, "cpu") and not re.search(LEFT_OUT, x.name))
    return {"operator": {each.full_name: each for each in usable}, "layer": {each.name: each for each in module_db}}


def pytest_generate_tests(metafunc):
    """The import takes seconds, which a run without these tests is spared."""
    is_wanted = "not full" not in metafunc.config.option.markexpr and not card.MODE
    for kind in {"operator", "layer"} & set(metafunc.fixturenames):
        metafunc.parametrize(kind, infos()[kind] if is_wanted else [])


def is_cuttable(x, way):
    if not (torch.is_tensor(x) and x.layout is torch.strided and x.dtype is torch.float64 and x.numel()):
        return False
    return 2 < x.ndim < 6 and max(x.shape[2:]) > 2 if way == "tiles" else max((0, *x.shape)) > 2


class Trial(nn.Module):
    def __init__(self, function, way, seed):
        super().__init__()
        self.function = copy.deepcopy(function) if isinstance(function, nn.Module) else function
        self.way, self.random = way, random.Random(seed)

    def cut(self, x):
        """Chunks follow the outermost axis in memory, so a permuted input is also cut along another axis."""
        if not is_cuttable(x, self.way):
            return x.clone()
        if self.way == "tiles":
            ones = x.new_ones(x.shape[1], *[1] * (x.ndim - 1))
            return getattr(F, f"conv{x.ndim - 2}d")(x, ones, groups=len(ones))
        order = list(range(x.ndim))
        while self.way == "permuted" and x.ndim > 1 and order == sorted(order):
            self.random.shuffle(order)
        x = x.permute(order).contiguous()
        x = x.view(len(x), -1, 1).bmm(x.new_ones(len(x), 1, 1)).view(x.shape)
        return x.permute([order.index(axis) for axis in range(x.ndim)])

    def forward(self, *args, **kwargs):
        args, kwargs = tree_map_only(Tensor, self.cut, (args, kwargs))
        results = tree_map_only(Tensor, Tensor.to_dense, tree_leaves(self.function(*args, **kwargs)))
        return tree_map_only(Tensor, lambda x: x * F.dropout(torch.ones_like(x, dtype=torch.float64), 0.25), results)


def results_of(model, arguments):
    torch.manual_seed(0)
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
    results = model(*args, **kwargs)
    if learning := [each for each in results if torch.is_tensor(each) and each.requires_grad]:
        sum((each * each.detach().cos()).sum().real for each in learning).backward()
    gradients = [each.grad for each in (*tree_leaves((args, kwargs)), *model.parameters()) if torch.is_tensor(each)]
    found = {"results": results, "gradients": gradients, "buffers": list(model.buffers())}
    return tree_map_only(Tensor, lambda x: x.detach().clone(), found | {"generator": torch.get_rng_state()})


def compare(samples, way):
    """Try some of these pairs of a function and its arguments. Return the operators that have run in pieces."""
    in_pieces, run = set(), ScheduledBackend.run

    def noted(self, *arguments):
        run(self, *arguments)
        instructions = self.latest.plan.program.instructions
        in_pieces.update(each.name for each in instructions if each.piecewise)

    order = random.Random(way).sample(range(len(samples)), len(samples))
    cuttable = [index for index in order if any(is_cuttable(x, way) for x in tree_leaves(samples[index][1]))]
    for index in (cuttable or order * (way == "chunks"))[:SAMPLES]:
        function, arguments = samples[index]
        try:
            expected = results_of(Trial(function, way, index), arguments)
        except RuntimeError:  # it does not take this layout, or has no derivative
            continue
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(ScheduledBackend, "run", noted)
                actual = results_of(onecard.wrap(Trial(function, way, index), **WAYS[way]), arguments)
            torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9, equal_nan=True)
        except Exception as error:
            error.add_note(f"Sample {index}, {way}: {tree_map_only(Tensor, Tensor.size, arguments)}")
            raise
    return in_pieces


def operator_samples(name):
    info = infos()["operator"][name]
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd))
    if type(info).__name__ == "UnaryUfuncInfo":  # many have only a vector, which has neither a layout nor tiles
        for each in (each for each in samples if each.input.shape == (20,)):
            each.input = each.input.view(5, 1, 4).repeat(1, 3, 1)
    variants = [info.op, *filter(None, [info.inplace_variant])]
    return [(op, ((x.input, *x.args), x.kwargs)) for x in samples for op in variants[: 1 if x.broadcasts_input else 2]]


def test_an_operator(operator):
    samples = operator_samples(operator)
    for way in WAYS:
        compare(samples, way)


def test_a_layer(layer):
    info, samples = infos()["layer"][layer], []
    torch.manual_seed(0)
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for each in info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training):
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            samples.append((module.double().train(training), (each.forward_input.args, each.forward_input.kwargs)))
    for way in WAYS:
        compare(samples, way)


@pytest.mark.parametrize(
    ("name", "way", "operators"),
    [
        ("nn.functional.gelu", "chunks", {"gelu", "gelu_backward"}),
        ("nn.functional.gelu", "permuted", {"gelu", "gelu_backward"}),
        ("nn.functional.avg_pool2d", "tiles", {"avg_pool2d", "avg_pool2d_backward"}),
    ],
)
def test_the_samples_run_in_pieces(name, way, operators):
    assert operators <= compare(operator_samples(name), way)


@pytest.mark.parametrize(
    ("name", "way", "fault"),
    [
        *[("flip", way, (axes, "_dims", lambda *_: [])) for way in WAYS],
        ("nn.functional.logsigmoid", "permuted", (signatures, "real_results", lambda call, _: call.outputs)),
    ],
)
def test_a_wrong_rule_or_layout_is_found(name, way, fault, monkeypatch):
    monkeypatch.setattr(signatures, "_signatures", {})
    monkeypatch.setattr(*fault)
    with pytest.raises(AssertionError, match="not close"):
        compare(operator_samples(name), way)
