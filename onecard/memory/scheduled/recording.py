"""Watching a forward pass while it is traced: BatchNorm is split wherever it is called, and nodes are labelled."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from onecard.memory.auto_blocks import blocks_in
from onecard.memory.scheduled.norm import FrozenBatchNorm, SplitBatchNorm
from onecard.memory.scheduled.norm_kernels import laid_out_as
from onecard.memory.scheduled.reads import Code, note
from onecard.memory.scheduled.refusal import Unschedulable, is_user_s, place_in_words, user_s_line

_POOLED_AXES = {F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}
_ASSIGNS_DATA = vars(torch._C.TensorBase)["data"].__set__
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Recorder(TorchFunctionMode):
    """Use it inside `make_fx`, with `forwards` in place of the modules' own.

    Args:
        model: A fake copy, which is changed.
        first_input: The position of the first of the traced function's arguments that has samples.
        alone: Whether the chunk is all that its BatchNorm layers see.
        for_the_cpu: Whether layouts, and with them the order of random numbers, must be the CPU's own.
    """

    def __init__(self, model: nn.Module, first_input: int, alone: bool, for_the_cpu: bool) -> None:
        super().__init__()
        self.model, self.alone, self.for_the_cpu = model, alone, for_the_cpu
        self.tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.calls: list[tuple[str, int]] = []  # what made a tensor, and its axes: the same for a chunk of any size
        self.modules: list[tuple[str, nn.Module]] = [("", model)]  # being run, the innermost last
        self.line: str | None = None
        self.code: Code = {}
        self.met_autocast = False  # CUDA's, which a trace on the CPU cannot follow unless it began with it
        self._labelled = list(self.tracer.graph.nodes)[-1]
        self._from_samples = set(list(self.tracer.graph.nodes)[first_input:])

    def __enter__(self) -> Self:
        self._debugger = sys.gettrace()
        super().__enter__()
        sys.settrace(self._called)
        return self

    def __exit__(self, *error: Any) -> None:
        sys.settrace(self._debugger)
        super().__exit__(*error)
        note(self.code)

    def _called(self, frame: FrameType, *_: Any) -> None:
        if is_user_s(frame.f_code.co_filename):
            self.code[frame.f_code] = frame.f_globals

    def forwards(self) -> Mapping[nn.Module, Callable[..., Any]]:
        blocks = blocks_in(self.model)

        def labelled(name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.label()
            before = self._labelled
            self.modules.append((name, module))
            result = forward(*args, **kwargs)
            self.label()
            self.modules.pop()
            for node in self._since(before) if name in blocks else ():
                node.meta["block"] = (name, before.name)
            return result

        def traceable_forward(module: nn.Module) -> Callable[..., Any]:
            if isinstance(module, _BatchNorm) and module.momentum is None:
                module.momentum = math.nan  # or it would read its counter on the host
            return module.forward

        return {
            each: partial(labelled, name, each, traceable_forward(each)) for name, each in self.model.named_modules()
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.line = user_s_line(traceback.walk_stack(sys._getframe(1)))
        self.met_autocast |= torch.is_autocast_enabled("cuda")
        before = self._labelled
        watching = sys.gettrace()
        sys.settrace(None)  # an operation runs none of the user's code, and much of PyTorch's
        try:
            result = self._call(function, args, kwargs or {})
            self.label()
        finally:
            sys.settrace(watching)
        if function is F.dropout and not (kwargs or {}).get("inplace"):
            for node in self._since(before):
                node.meta["dropout"] = True
        if isinstance(result, Tensor):
            self.calls.append((getattr(function, "__name__", ""), result.ndim))
        return result

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function == _ASSIGNS_DATA:
            what = f"the assignment to a tensor's .data {place_in_words(self.modules[-1][0], self.line)}"
            raise Unschedulable(f"{what}, which a trace does not see", "Do it before the call, or use a new tensor.")
        if function is F.batch_norm:
            return self._batch_norm(*args, **kwargs)[0]
        if function is torch.batch_norm and not kwargs:
            return self._batch_norm(args[0], *args[3:5], *args[1:3], *args[5:8])[0]
        if function is torch.native_batch_norm and not kwargs and args[5] and self.has_samples(args[0]):
            return self._batch_norm(args[0], *args[3:5], *args[1:3], *args[5:8])
        if function in _RECURRENT:  # as cells, which every device has
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return function(*args, **kwargs)
        if function is F.group_norm:  # CUDA's kernel takes channels first only, and the CPU's keeps the layout
            result = function(args[0].contiguous(), *args[1:], **kwargs)
            return laid_out_as(args[0], result) if self.for_the_cpu else result
        if function in _POOLED_AXES and len(args) > 1 and args[1] in (1, (1,) * _POOLED_AXES[function]):
            return args[0].mean(tuple(range(-_POOLED_AXES[function], 0)), keepdim=True)  # without the restriding
        return function(*args, **kwargs)

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> tuple[Tensor, ...]:
        """`F.batch_norm`'s output and, in training, the batch's mean and inverse deviation."""
        if not self.has_samples(input):  # as in weight standardisation
            return (F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps),)
        if any(frame.f_globals is vars(checkpoint) for frame, _ in traceback.walk_stack(None)):
            raise checkpoint.CheckpointError  # whose replay in backward would not be split
        wide = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (None if each is None else each.to(wide) for each in (weight, bias))
        if not training and running_mean is not None and running_var is not None:
            invstd = (running_var.to(wide) + eps).rsqrt()
            return (FrozenBatchNorm.apply(input, weight, bias, running_mean.to(wide), invstd),)
        layer: Any = self.modules[-1][1]
        output, *moments, invstd = SplitBatchNorm.apply(
            input, weight, bias, eps, self.alone, isinstance(layer, nn.SyncBatchNorm)
        )
        for running, moment in zip((running_mean, running_var), moments, strict=True):
            if running is not None:
                rate = layer.num_batches_tracked.to(running.dtype).reciprocal() if math.isnan(momentum) else momentum
                running.copy_(running.lerp(moment.to(running.dtype), rate))
        return output, moments[0], invstd

    def has_samples(self, tensor: Tensor) -> bool:
        """Whether it was computed from the samples."""
        self.label()
        slot = get_proxy_slot(tensor, self.tracer, None)
        base = None if tensor._base is None else get_proxy_slot(tensor._base, self.tracer, None)
        return any(each is not None and each.proxy.node in self._from_samples for each in (slot, base))

    def label(self) -> None:
        """Give the nodes that are new their place in the network and in the code."""
        for node in self._since(self._labelled):
            node.meta |= {"forward": True, "module": self.modules[-1][0], "line": self.line}
            if not self._from_samples.isdisjoint(node.all_input_nodes):
                self._from_samples.add(node)
                if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                    self._from_samples.update(_viewed(node.all_input_nodes[0]))
            self._labelled = node

    def _since(self, node: fx.Node) -> Iterator[fx.Node]:
        while (node := node.next).op != "root":
            yield node


def _viewed(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    while getattr(node.target, "is_view", False):
        yield (node := node.all_input_nodes[0])
