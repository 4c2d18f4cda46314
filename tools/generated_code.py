"""Compare the kernels and bytes that a plan counts for its fused steps with those of Inductor's Triton code.

    python -m tests.card --mode dry -- -m tools.generated_code --config psmnet_1gpu
    python -m tests.card --mode dry -- -m tools.generated_code --model timm:resnet50 --input 256,3,224,224

It plans for a 4 GB card in bf16. With a GPU, `python -m tools.generated_code` will do.
"""

import argparse
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import config

from onecard.bench.network_task import plan_call, setup_for, source_of
from onecard.capture.norm_formulas import FORMULAS
from onecard.capture.specs import CPU, spec
from onecard.device.precision import Precision
from onecard.planner.plan import Plan
from onecard.runtime.fused import FusedFunction
from onecard.runtime.segments import SegmentFunction
from onecard.step.plans import planned
from onecard.trainer.planning import plan_run
from onecard.trainer.world import World

SETTINGS = ["memory.card=4GB", "memory.host=12GB", "memory.channels_last=true", "memory.compile=true"]
CARD, _TO_COPY = torch.device("cuda", 0), torch.ops.aten._to_copy.default


def fused_functions(words: Sequence[str] | None = None) -> Counter[FusedFunction]:
    """Return a step's fused functions, each with how often it runs."""
    parser = argparse.ArgumentParser("python -m tools.generated_code")
    parser.add_argument("--config"), parser.add_argument("--model"), parser.add_argument("--input", action="append")
    args, overrides = parser.parse_known_args(words)
    setup, plans = setup_for(source_of(args), SETTINGS + overrides), list[Plan]()

    def noted(*arguments: Any) -> Plan:
        plans.append(planned(*arguments))
        return plans[-1]

    with patch("onecard.step.estimates.planned", noted), patch("onecard.step.rehearsal.planned", noted):
        if args.model:
            plan_call(setup, Precision("bf16"), CPU, is_elsewhere=True)
        else:
            plan_run(setup, Precision("bf16"), CPU, World(), is_elsewhere=True)
    functions = Counter[FusedFunction]()
    for schedule in (plan.schedule for plan in plans):
        for index in range(1, schedule.program.end):
            segment, chunks = schedule.segments[index], schedule.program.slots[index].chunks
            for function in SegmentFunction(segment, 0, {}).fused.values():
                functions[function] = len(chunks) if chunks else 1
    return functions


def of_plan(functions: Counter[FusedFunction]) -> tuple[float, float]:
    """Return the kernels and the bytes."""
    works = [function.instruction.work * times for function, times in functions.items()]
    return sum(work.launches for work in works), sum(work.traffic for work in works)


def of_code(functions: Counter[FusedFunction]) -> tuple[float, float]:
    """Likewise. The bytes of a kernel are by Inductor's own count."""
    by_key: dict[str, FusedFunction] = {}

    @cache
    def launched(key: str) -> list[float]:
        function = by_key[key]
        function.inputs, function.outputs = (
            [spec(*each.key[:-1], CARD) for each in side] for side in (function.inputs, function.outputs)
        )
        casts = {_TO_COPY: lambda x, device=None, **others: _TO_COPY(x, **others)}  # which name the CPU
        with config.patch(profile_bandwidth=True), patch.dict(FORMULAS, casts):
            source = function.source()
        sizes = dict(re.findall(r"(\w+) = async_compile\.triton.*?'kernel_num_gb': ([\d.e+-]+)", source, re.DOTALL))
        return [1e9 * float(sizes[name]) for name in re.findall(r"(triton_\w+)\.run\(", source)]

    sizes = []
    for function, times in functions.items():
        key = function.key(dict.fromkeys(function.entries, (2,) * 9))  # type: ignore[arg-type]
        by_key.setdefault(key, function)
        sizes += launched(key) * times
    return len(sizes), sum(sizes)


if __name__ == "__main__":
    found = fused_functions()
    for name, (kernels, size) in {"Counted": of_plan(found), "In the code": of_code(found)}.items():
        print(f"{name}: {kernels:,.0f} kernels, {size / 1e9:.2f} GB")
