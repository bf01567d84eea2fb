"""Export to an ONNX file whose quantized Linear layers are ONNX Runtime's MatMulNBits."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..nn._classes import detach
from ..nn._layers import Layer, layers_of
from ..ops import ops
from ._common import PathName, encode, whole_or_nothing

# An ONNX file is one protocol buffer of at most 2 GiB, of which the graph takes some.
_MOST_TENSOR_BYTES = 2**31 - 2**26


class _PackedLinear(nn.Module):
    """It can only be exported."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        scheme, scale, (packed, zero_points, bits) = encode(ops._encode_matmul_nbits, layer)
        bias = layer.module.bias
        outputs, inputs = layer.weight.shape
        size = scheme.granularity.block[0]
        self.settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
        self.register_buffer("B", packed.reshape(*scale.shape, -1))
        self.register_buffer("scales", scale)
        self.register_buffer("zero_points", zero_points if zero_points.numel() else None)
        self.register_buffer("bias", None if bias is None else bias.detach().cpu())

    def forward(self, x: Tensor) -> Tensor:
        given = [x, self.B, self.scales, *([] if self.zero_points is None else [self.zero_points])]
        shape = (*x.shape[:-1], self.settings["N"])
        y = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            given,
            self.settings,
            dtype=x.dtype,
            shape=shape,
            version=1,
        )
        return y if self.bias is None else y + self.bias


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids, use_cache=False).logits


def _frozen(model: nn.Module, layers: list[Layer]) -> nn.Module:
    """A copy with no quantizers, in evaluation, that shares the tensors which stay as they are."""
    shared: dict[int, Any] = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    shared.update({id(each): nn.Parameter(each.detach().cpu()) for each in model.parameters()})
    for layer in layers:
        if layer.quantizer is None:
            continue
        if isinstance(layer.module, nn.Linear):
            shared[id(layer.module)] = _PackedLinear(layer)
        shared[id(layer.weight)] = nn.Parameter(layer.from_rows(layer.evaluated()).cpu())
    frozen = copy.deepcopy(model, shared).eval()
    detach(frozen)
    return frozen


class OnnxRuntime:
    """`example` is the model's inputs, whose first axis may have any length in the file. With none,
    the model is a language model, and the file maps `input_ids` of any shape to `logits`."""

    def __init__(self, *example: Tensor) -> None:
        self.example = tuple(tensor.cpu() for tensor in example)

    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        """`prepare` calls this, to refuse a model that `export` could not write."""
        self._program(model, layers)

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the file, or replaces it. Other quantized layers get their values as floats."""
        program = self._program(model, list(layers_of(model)))
        with whole_or_nothing(path) as draft:
            draft.write_bytes(program.model_proto.SerializeToString())

    def _program(self, model: nn.Module, layers: list[Layer]) -> Any:
        try:
            if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
                raise ValueError("its parameters are not all float32")
            frozen = _frozen(model, layers)
            size = sum(t.nbytes for t in (*frozen.parameters(), *frozen.buffers()))
            if size > _MOST_TENSOR_BYTES:
                raise ValueError(f"it has {size} bytes, and a file holds {_MOST_TENSOR_BYTES}")
            free = torch.export.Dim.DYNAMIC
            example, shapes, names = self.example, [{0: free} for _ in self.example], None
            if not example:
                frozen, names = _Logits(frozen).eval(), ["logits"]
                example, shapes = (torch.zeros(2, 3, dtype=torch.long),), [{0: free, 1: free}]
            return torch.onnx.export(
                frozen, example, dynamic_shapes=shapes, output_names=names, verbose=False
            )
        except (ValueError, torch.onnx.OnnxExporterError) as error:
            raise ValueError(f"ONNX cannot hold this model: {error}") from None
