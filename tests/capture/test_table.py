"""The table of operators against PyTorch's own registry, so that a release that changes one of them is noticed.

After looking into such a change, or after adding an operator, run `python -m tests.capture.test_table`.
"""

import re
from pathlib import Path

import pytest
import torch
import torchvision  # noqa: F401 (it registers nms)

import onecard.step.driver  # it registers the parts of BatchNorm
import onecard.trainer.dropout  # noqa: F401 (and this the dropout mask)
from onecard.capture.stencils import _MAKERS
from onecard.capture.table import TABLE, facts_of
from tests.helpers import ROOT

KNOWN = Path(__file__).with_name("schemas.txt")
OVERLOADS = [name for name in torch._C._dispatch_get_all_op_names() if re.match("(aten|onecard|torchvision)::", name)]
NAMES = {re.split("::|\\.", name)[1].removesuffix("_") for name in OVERLOADS} | {"write_view"}


def schemas():
    """Of the operators that may be cut: their names, their arguments' names, and which of those they write to."""
    lines = set()
    for overload in OVERLOADS:
        namespace, name, variant = (*re.split("::|\\.", overload), "default")[:3]
        if namespace == "aten" and (facts_of(name).axes or facts_of(name).stencil):
            arguments = getattr(getattr(torch.ops.aten, name), variant)._schema.arguments
            if not name.endswith("_") and not any(each.is_out for each in arguments):
                lines.add(f"{name}({', '.join(each.name + '!' * each.is_write for each in arguments)})")
    return sorted(lines)


def test_every_word_names_an_operator_that_no_earlier_row_has_taken():
    words = [(word, facts) for row, facts in TABLE.items() for word in row.split()]
    unused = [word for word, facts in words if not any(re.fullmatch(word, n) and facts_of(n) is facts for n in NAMES)]
    assert unused == []


def test_every_stencil_exists_and_is_used():
    assert {facts.stencil for facts in TABLE.values()} - {None} == _MAKERS.keys()


def test_no_operator_that_may_be_cut_has_changed_its_arguments():
    if f"torch=={torch.__version__.partition('+')[0]}" not in (ROOT / "requirements-lock.txt").read_text():
        pytest.skip("the list is of the locked version of torch")
    changed = set(schemas()) ^ set(KNOWN.read_text(encoding="utf-8").splitlines())
    assert not changed, "If their rules are right for these, run `python -m tests.capture.test_table`."


if __name__ == "__main__":
    KNOWN.write_text("\n".join(schemas()) + "\n", encoding="utf-8")
    print(f"Wrote {KNOWN}.")
