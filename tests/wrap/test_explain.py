"""`onecard.explain` and `plan --explain`, and the example that docs/code.md follows."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import onecard
from examples.explain import Net
from onecard.device import host
from tests.helpers import ROOT, finish, start
from tests.standin import CONFIG
from tests.wrap.steps import Apply, images, small


def explained(**settings):
    model = onecard.wrap(Net(), **settings)
    model(torch.randn(8, 3, 64, 64)).sum().backward()
    return onecard.explain(model, quiet=True)


def test_each_operation_stands_under_the_user_s_line_forward_and_backward():
    text = explained(chunk=2)
    assert re.search(
        r"# explain.py:\d+ in head: return self.head\(x\).*\nv\d+: float32\[8, 1, 64, 64\] = convolution\(", text
    )
    assert re.search(
        r"# backward of explain.py:\d+ in conv: x = self.conv\(x\)\n(.*\n){0,2}.* = convolution_backward", text
    )
    assert len(re.findall(r"# Graph (?:1 \(forward|2 \(with backward)\), stage [1-4]", text)) == 8


def test_a_view_s_backward_pass_gets_no_line_from_the_timing_of_the_host():
    def listing():
        model = onecard.wrap(small(Apply(lambda x: x[:, :, 1:].transpose(2, 3)[:, :, 1:])), chunk=2)
        model(images()).sum().backward()
        return onecard.explain(model, quiet=True)

    host._measured_seconds()
    with ThreadPoolExecutor(1) as thread:  # whose nodes have the same numbers as that one's
        text = thread.submit(listing).result()
    assert "slice_backward" in text
    assert "backward of thread.py" not in text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chunk": 2}, "for chunk in range(4):"),
        ({"tile": 32}, "for tile in range(4):"),
        ({"offload": "all", "chunk": 4}, "1 in RAM"),
        ({"recompute_ops": 0, "chunk": 2, "offload": "all"}, "# recomputed"),
    ],
)
def test_each_saving_shows_and_only_if_it_is_used(settings, words):
    assert words in explained(**settings)
    assert words not in explained()


def test_it_prints_and_finds_the_model_inside_another(capsys):
    (outer := nn.Sequential(onecard.wrap(small())))(images())
    text = onecard.explain(outer)
    assert capsys.readouterr().out == f"{text}\n"


@pytest.mark.parametrize("wrap", [lambda model: model, onecard.wrap])
def test_without_a_recorded_call_it_says_what_to_do(wrap):
    with pytest.raises(onecard.UserError, match="call it once"):
        onecard.explain(wrap(small()))


def test_plan_explains_a_task_and_a_network(cli):
    assert "stage 1" not in cli("plan", "--config", CONFIG).out
    assert "runs eagerly" in cli("plan", "--config", CONFIG, "--explain").out
    assert re.search(r"    # standin.py:\d+ in ", cli("plan", "--config", CONFIG, "memory.chunk=1", "--explain").out)
    words = "--model", "tests.wrap.steps:small", "--input", "6,3,8,8", "memory.chunk=2", "memory.compile=true"
    assert "fused[" in cli("plan", *words, "memory.card=rtx3060", "--explain", "--json").json["explanation"]


def test_the_tour_quotes_what_its_example_prints():
    printed = {line.strip() for line in finish(start("-m", "examples.explain")).splitlines()}
    blocks = re.findall(r"```text\n(.*?)```", (ROOT / "docs/code.md").read_text(encoding="utf-8"), re.DOTALL)
    quoted = {line.strip() for block in blocks for line in block.splitlines()} - {"..."}
    assert len(quoted) > 20
    assert quoted - printed == set()


def test_what_one_graph_leaves_in_ram_is_what_the_next_finds_there():
    text = explained(chunk=2, recompute_ops=0, offload="all")
    (left,) = re.findall(r"4 x 0.5 MiB from segment \d+ to a later graph, (.*)", text)
    assert re.findall(r"4 x 0.5 MiB from an earlier graph to segment \d+, (.*)", text) == [left]


def test_a_call_that_reads_a_value_shows_all_its_graphs():
    model = onecard.wrap(small(Apply(lambda x: x.softmax(0) * x.max().item())), chunk=2)
    model(images())
    text = onecard.explain(model, quiet=True)
    assert "# Graph 2 (forward)" in text
    assert re.search(r"\[5, 4, 4, 4\] = convolution\(x0.*_softmax\(x0, dim=0\)", text, re.DOTALL)
