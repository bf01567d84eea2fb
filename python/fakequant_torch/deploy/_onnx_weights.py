"""Replacing the float weights of an ONNX graph with their codes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ..nn._layers import Layer
from ..ops import ops
from ..scheme import GranularityKind, IntFormat, Scheme, Symmetry
from ._weights import encode, encode_sample

# The types of DequantizeLinear's codes, with their ends.
_TYPES = {
    ir.DataType.INT4: (-8, 7),
    ir.DataType.UINT4: (0, 15),
    ir.DataType.INT8: (-128, 127),
    ir.DataType.UINT8: (0, 255),
}


def code_type(layer: Layer, scheme: Scheme) -> Any:
    """The type in which DequantizeLinear can hold the layer, or None."""
    numbers = scheme.format
    kinds = GranularityKind.tensor, GranularityKind.channel, GranularityKind.group
    if not isinstance(numbers, IntFormat) or scheme.symmetry is Symmetry.offset:
        return None
    if scheme.granularity.kind not in kinds or layer.layout not in ("plain", "transposed"):
        return None
    return next(
        (t for t, (low, high) in _TYPES.items() if low <= numbers.qmin and numbers.qmax <= high),
        None,
    )


def is_packed(layer: Layer) -> bool:
    """Whether MatMulNBits can hold it. A Linear that neither operator holds is refused."""
    try:
        encode_sample(ops._encode_matmul_nbits, layer)
    except ValueError:
        scheme = encode_sample(lambda *_: None, layer).scheme
        if isinstance(layer.module, torch.nn.Linear) and code_type(layer, scheme) is None:
            raise
        return False
    return layer.layout in ("plain", "transposed")


class Rewriter:
    """For one weight, which is `value` in the graph, and has the rows `evaluated`."""

    def __init__(self, graph: Any, value: Any, layer: Layer, evaluated: Tensor) -> None:
        self.graph, self.value, self.layer, self.evaluated = graph, value, layer, evaluated

    def run(self) -> None:
        if is_packed(self.layer) and (products := self._products()):
            inputs, settings = self._packed()
            for node in products:
                new = [
                    ir.node(
                        "MatMulNBits", [node.inputs[0], *inputs], settings, domain="com.microsoft"
                    )
                ]
                if len(node.inputs) > 2 and node.inputs[2] is not None:
                    new.append(ir.node("Add", [new[0].outputs[0], node.inputs[2]]))
                ir.convenience.replace_nodes_and_values(
                    self.graph, node, [node], new, node.outputs, new[-1].outputs
                )
            self.graph.opset_imports["com.microsoft"] = 1
            for node in self.value.consumers():
                if node.op_type == "Transpose" and not node.outputs[0].uses():
                    self.graph.remove(node, safe=True)
        if self.value.uses() and (new := self._dequantizing()):
            self.graph.insert_before(self.graph[0], new)
            self.value.replace_all_uses_with(new[-1].outputs[0])
        if not self.value.uses():
            del self.graph.initializers[self.value.name]

    def _products(self) -> list[Any]:
        """The nodes that multiply something by the transposed rows."""
        found, turned = [], self.layer.layout == "transposed"
        forms = [(self.value, turned)]
        for node in self.value.consumers():
            swaps = tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
            if node.op_type == "Transpose" and swaps:
                forms.append((node.outputs[0], not turned))
        for value, is_turned in forms:
            for node, place in value.uses():
                own = {name: each.value for name, each in node.attributes.items()}
                is_plain = own.get("alpha", 1) == own.get("beta", 1) == 1 and not own.get("transA")
                is_product = node.op_type in ("MatMul", "Gemm") and place == 1 and is_plain
                if is_product and is_turned != bool(own.get("transB")) and node.graph is self.graph:
                    found.append(node)
        return found

    def _constant(self, name: str, values: Tensor, kind: Any = None) -> Any:
        array = values.contiguous().numpy()
        tensor = ir.tensor(array if kind is None else array.astype(kind.numpy()))
        value = ir.val(
            f"{self.value.name}.{name}", const_value=tensor, dtype=tensor.dtype, shape=tensor.shape
        )
        self.graph.register_initializer(value)
        return value

    def _packed(self) -> tuple[list[Any], dict[str, int]]:
        scheme, scale, (packed, zero_points, bits) = encode(ops._encode_matmul_nbits, self.layer)
        (outputs, inputs), size = self.evaluated.shape, scheme.granularity.block[0]

        def unpacked(data: Tensor) -> Tensor:
            return (
                torch.stack([data >> at & 2**bits - 1 for at in range(0, 8, bits)], -1)
                .flatten(1)
                .float()
            )

        zeros = (
            unpacked(zero_points)[:, : scale.shape[1], None]
            if zero_points.numel()
            else 2 ** (bits - 1)
        )
        decoded = (unpacked(packed).unflatten(1, (-1, size)) - zeros) * scale[..., None]
        if not torch.equal(decoded.flatten(1)[:, :inputs], self.evaluated):
            raise ValueError(f"the values of {self.layer.key} are not those of the forward")
        parts = {"B": packed.reshape(*scale.shape, -1), "scales": scale, "zero_points": zero_points}
        settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
        return [
            self._constant(name, part) for name, part in parts.items() if part.numel()
        ], settings

    def _dequantizing(self) -> list[Any]:
        """The nodes that give the weight from its codes; or none, if it must stay in floats."""
        scheme, qparams = self.layer.quantizer.deployed(self.layer.rows())
        if (kind := code_type(self.layer, scheme)) is None:
            return []
        groups, rows = scheme.granularity, self.evaluated
        scale, zero = (each.cpu().reshape(groups.grid_shape(rows.shape)) for each in qparams)
        step, middle, settings = scale, zero, {"axis": groups.axis % rows.dim()}
        if groups.kind is GranularityKind.group:
            size = settings["block_size"] = min(groups.block[0], rows.shape[groups.axis])
            spread = torch.arange(rows.shape[groups.axis], device="cpu") // size
            step, middle = (each.index_select(groups.axis, spread) for each in (scale, zero))
        else:
            scale, zero = (each.flatten().squeeze() for each in (scale, zero))
        codes = ((rows / step).nan_to_num(0).round() + middle).clamp(*_TYPES[kind]).int()
        if not torch.equal((codes - middle.int()) * step, rows):
            return []  # its convention decodes in another way than ONNX's
        # ONNX Runtime would fuse a matrix with its product, and then round the activations too.
        # So a matrix gets a third axis here, which a node of its own takes away.
        is_hidden = rows.dim() == 2 and bool(self._products())
        if is_hidden:
            codes = codes[..., None]
            if "block_size" in settings:
                scale, zero = scale[..., None], zero[..., None]
            elif scale.dim() == 0:
                scale, zero, settings = scale.expand(len(rows)), zero.expand(len(rows)), {"axis": 0}
        inputs = [self._constant("codes", codes, kind), self._constant("scale", scale)]
        inputs.append(self._constant("zero_point", zero.int(), kind))
        nodes = [ir.node("DequantizeLinear", inputs, settings)]
        if is_hidden:
            nodes.append(ir.node("Flatten", nodes[-1].outputs))
        if self.layer.layout == "transposed":
            nodes.append(ir.node("Transpose", nodes[-1].outputs, {"perm": [1, 0]}))
        return nodes
