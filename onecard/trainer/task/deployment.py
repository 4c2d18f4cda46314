"""Export to ONNX. The file is written only if onnxruntime then computes what PyTorch does, at another size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onecard.data.files import write_file
from onecard.messages import UserError
from onecard.trainer.task.importing import required_arguments
from onecard.trainer.task.types import tensors_in

_TOLERANCE = 1e-3  # of the outputs' largest value. A frozen shape or value is off by far more.


@dataclass(frozen=True)
class OnnxSignature:
    """A network's inputs and outputs by name. Each input is [N, channels, H, W], or like its example."""

    channels: Mapping[str, int]
    outputs: tuple[str, ...]
    size: tuple[int, int]  # the smallest
    multiple: int | None = 1  # of which the sides must be. None fixes the size.
    method: str = "forward"
    examples: tuple[Tensor, ...] = ()  # a batch for each input, in place of noise. Only the batch size is then free.


def signature_of(model: nn.Module, batch: Sequence[Tensor]) -> OnnxSignature:
    """Work out a signature, taking the network's inputs to be the first tensors of a validation batch."""
    names = required_arguments(model.forward)
    if len(names) < 2:
        names = ["image" if batch and batch[0].ndim == 4 else "input"]
    examples = tuple(tensor.float() if tensor.is_floating_point() else tensor for tensor in batch[: len(names)])
    try:
        with torch.no_grad():
            count = len(tensors_in(model.float()(*examples)))
    except Exception as error:  # the user's forward may fail in any way
        raise UserError(
            f"For ONNX the network is given the first {len(names)} tensor(s) of a validation sample, and it fails on "
            f"them ({error}). Put its inputs first, or give the task a method signature(self)."
        ) from error
    outputs = ("output", *(f"output{index}" for index in range(2, count + 1)))
    return OnnxSignature(dict.fromkeys(names, 0), outputs, (0, 0), multiple=None, examples=examples)


class _ExportedMethod(nn.Module):
    def __init__(self, network: nn.Module, method: str) -> None:
        super().__init__()
        self.network, self.method = network, method

    def forward(self, inputs: list[Tensor]) -> Any:
        return (self.network if self.method == "forward" else getattr(self.network, self.method))(*inputs)


def write_onnx(path: Path, model: nn.Module, signature: OnnxSignature) -> None:
    """Export `model` to `path`. Raise a UserError, and write nothing, if onnxruntime then disagrees with it."""
    try:
        import onnxruntime
        from onnxscript import ir
    except ImportError as error:
        raise UserError(
            f'Export to ONNX needs {error.name}. In your clone of onecard, run: pip install ".[onnx]"'
        ) from error
    call = _ExportedMethod(model.float(), signature.method).eval()
    free = torch.export.Dim.DYNAMIC
    axes = {0: free} | ({2: free, 3: free} if signature.multiple else {})
    try:
        program: Any = torch.onnx.export(
            call,
            (_inputs(signature, samples=2, growth=(2, 3)),),
            input_names=list(signature.channels),
            output_names=list(signature.outputs),
            dynamic_shapes=([axes] * len(signature.channels),),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"This network cannot be exported to ONNX: {str(error.__cause__ or error)[:500]}") from error
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    content = program.model_proto.SerializeToString()

    inputs = _inputs(signature, samples=1, growth=(0, 1))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    try:
        found = session.run(None, {name: each.numpy() for name, each in zip(signature.channels, inputs, strict=True)})
    except Exception as error:  # onnxruntime's errors have no other base
        raise UserError(f"At another size the ONNX graph fails, so it was not written: {error}") from error
    with torch.no_grad():
        for theirs, ours in zip(found, map(Tensor.numpy, tensors_in(call(inputs))), strict=True):
            # A median, since near a tie rounding may change which pixel a pool picks.
            if theirs.shape != ours.shape or not np.median(np.abs(theirs - ours)) <= _TOLERANCE * np.abs(ours).max():
                raise UserError("At another size the ONNX graph differs from the network, so it was not written.")
    write_file(path, content)


def _inputs(signature: OnnxSignature, samples: int, growth: tuple[int, int]) -> list[Tensor]:
    if signature.examples:
        return [torch.cat([example[:1]] * samples) for example in signature.examples]
    step = 37 if signature.multiple == 1 else signature.multiple or 0  # an odd one, where any size is allowed
    size = [side + times * step for side, times in zip(signature.size, growth, strict=True)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(samples, each, *size, generator=generator) for each in signature.channels.values()]
