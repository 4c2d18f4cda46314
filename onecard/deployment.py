"""Export to ONNX. The file is written only if onnxruntime then computes what PyTorch does, at another size."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from onecard.data.files import written_atomically
from onecard.messages import UserError

_TOLERANCE = 1e-3  # of the outputs' largest value. A frozen shape or value is off by far more.


@dataclass(frozen=True)
class Signature:
    """A network's inputs and outputs by name. Each input is [N, channels, H, W]."""

    channels: Mapping[str, int]
    outputs: tuple[str, ...]
    size: tuple[int, int]  # the smallest
    multiple: int | None = 1  # of which the sides must be. None fixes the size.
    method: str = "forward"


class _Call(nn.Module):
    def __init__(self, network: nn.Module, method: str) -> None:
        super().__init__()
        self.network, self.method = network, method

    def forward(self, inputs: list[Tensor]) -> Any:
        return (self.network if self.method == "forward" else getattr(self.network, self.method))(*inputs)


def write_onnx(path: Path, model: nn.Module, signature: Signature) -> None:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (the exporter needs it)
    except ImportError as error:
        raise UserError(f'Export to ONNX needs {error.name}. Run: pip install "onecard[onnx]"') from error
    call, free = _Call(model.float(), signature.method).eval(), torch.export.Dim.DYNAMIC
    axes = {0: free} | ({2: free, 3: free} if signature.multiple else {})
    try:
        program: Any = torch.onnx.export(
            call,
            (_noise(signature, samples=2, growth=(2, 3)),),
            input_names=list(signature.channels),
            output_names=list(signature.outputs),
            dynamic_shapes=([axes] * len(signature.channels),),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"This network cannot be exported to ONNX: {str(error.__cause__ or error)[:500]}") from error
    content = program.model_proto.SerializeToString()

    inputs = _noise(signature, samples=1, growth=(0, 1))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    try:
        found = session.run(None, {name: each.numpy() for name, each in zip(signature.channels, inputs, strict=True)})
    except Exception as error:  # onnxruntime's errors have no other base
        raise UserError(f"At another size the ONNX graph fails, so it was not written: {error}") from error
    with torch.no_grad():
        for theirs, ours in zip(found, map(Tensor.numpy, tree_leaves(call(inputs))), strict=True):
            # A median, since near a tie rounding may change which pixel a pool picks.
            if theirs.shape != ours.shape or not np.median(np.abs(theirs - ours)) <= _TOLERANCE * np.abs(ours).max():
                raise UserError("At another size the ONNX graph differs from the network, so it was not written.")
    with written_atomically(path) as file:
        file.write(content)


def _noise(signature: Signature, samples: int, growth: tuple[int, int]) -> list[Tensor]:
    step = signature.multiple and (signature.multiple if signature.multiple > 1 else 37)
    size = [side + times * (step or 0) for side, times in zip(signature.size, growth, strict=True)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(samples, each, *size, generator=generator) for each in signature.channels.values()]
