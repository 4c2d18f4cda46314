"""Tracing one chunk's forward and backward on fake tensors.

The trace is always made on the CPU under the card's autocast rules, and the same graph runs on any device. So what is
planned and tested without a GPU is, operation for operation, what a GPU runs.
"""

import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointError

from onecard.memory.dropout import KeyedDropout
from onecard.memory.fakes import CPU, FakeMode, fake_like, fake_model, state_of
from onecard.memory.patching import replaced_forwards
from onecard.memory.precision import Precision
from onecard.memory.scheduled.functional import functional
from onecard.memory.scheduled.graph import Capture
from onecard.memory.scheduled.recording import Recorder
from onecard.memory.scheduled.refusal import Unschedulable, place_in_words, user_s_line
from onecard.memory.scheduled.side_effects import PythonState, require_copied, require_traceable_hooks
from onecard.memory.scheduled.tidy import GIVEN, Trace, gradient_key, tidy
from onecard.messages import UserError
from onecard.step_types import Forward, Inputs, Loss

SEEDS = "<seeds>"  # the input that dropout follows. It stays on the host.
SCALE = "<scale>"
DEPENDS_ON_THE_DATA = (DataDependentOutputException, DynamicOutputShapeException)


def total_key(name: str) -> str:
    return f"<total {name}>"


def capture(
    model: nn.Module, loss: Loss, inputs: Inputs, totals: Sequence[str], precision: Precision, alone: bool
) -> Capture:
    """Trace `loss` for inputs of these shapes, with the model's present modes and `requires_grad` flags.

    `alone` promises that the chunk is all that its BatchNorm layers see.
    """
    mode, call = FakeMode(), loss if isinstance(loss, Forward) else None
    require_traceable_hooks(model, with_its_own=call is None or call.calls_the_module)
    original, model = model, fake_model(model, precision, mode)
    with mode:
        chunk = {key: fake_like(value, precision) for key, value in inputs.items() if isinstance(value, Tensor)}
        seeds = torch.empty(len(next(iter(chunk.values()))), dtype=torch.int64)
        scalars = {key: torch.empty((), dtype=precision.dtype) for key in (SCALE, *map(total_key, totals))}
        for name, each in call.shared.items() if call else ():
            scalars[total_key(name)], totals = fake_like(each, precision), [*totals, name]
    shared, given = state_of(model) | scalars, chunk | {SEEDS: seeds}
    wanted = {name: each for name, each in shared.items() if each.requires_grad}
    wanted |= {name: chunk[name].requires_grad_() for name in (call.input_gradients if call else ())}
    trace, recorders = Trace(list(shared), list(given), call is None, call is None or call.calls_the_module), []

    def step(*_: Tensor) -> list[Tensor]:
        # The arguments are the very tensors that the fake model holds, so the tracer knows them when it meets them.
        recorders.append(recorder := Recorder(model, len(shared), alone, precision.own_rules))
        with nullcontext() if call else KeyedDropout(model, seeds).active(), replaced_forwards(recorder.forwards()):
            before = PythonState(model)
            with precision.autocast(CPU), recorder, torch.set_grad_enabled(call is None or call.backward):
                results = loss(model, _TensorsOnly(chunk), {name: scalars[total_key(name)] for name in totals})
            if recorder.met_autocast and not (precision.is_half or precision.own_rules):
                raise Unschedulable(
                    "a forward pass that switches autocast on by itself", "Switch it on around the call."
                )
            require_copied(original, model, recorder.code)
            before.require_unchanged(recorder.has_samples)
            recorder.label()
            if call:
                learning = {name: each for name, each in results.items() if each.requires_grad and call.backward}
                ends = list(learning.values())
                starts = [GIVEN(each.detach(), gradient_key(name)) for name, each in learning.items()]
            else:
                ends, starts = [results["loss"]], [scalars[SCALE].to(results["loss"].dtype)]
            found = (
                torch.autograd.grad(ends, list(wanted.values()), starts, allow_unused=True) if ends and wanted else ()
            )
        gradients = {name: each for name, each in zip(wanted, found, strict=False) if each is not None}
        trace.results, trace.gradients, trace.calls = list(results), list(gradients), recorder.calls
        return [*results.values(), *gradients.values()]

    arguments = *shared.values(), *given.values()
    try:
        with mode, torch.enable_grad(), precision.rules(CPU):
            traced = functional(make_fx(step)(*arguments), arguments)
    except UserError:
        raise
    except Exception as error:
        line = user_s_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        where = place_in_words(recorders[0].modules[-1][0] if recorders else None, line)
        if isinstance(error, DEPENDS_ON_THE_DATA):
            what = f"{error.func} {where}, whose result or shape depends on the data"
            raise Unschedulable(what, "Mask with torch.where, or compute it into the batch.") from error
        if isinstance(error, CheckpointError):
            what = f"the network's own checkpoint {where}, whose replay would differ from the traced pass"
            raise Unschedulable(what, "Switch it off: the plan recomputes what it must.") from error
        what = f"the code {where} on {len(seeds)} sample(s) without data: {type(error).__name__}: {error}"
        raise Unschedulable(
            what.splitlines()[0].rstrip("."), "Let it work for any batch size, on torch tensors alone."
        ) from error
    return tidy(traced, trace)


class _TensorsOnly(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        what = f"a loss that reads the input '{key}', which is not one tensor and would be frozen into the trace"
        raise Unschedulable(what, "Pad it into a tensor.")
