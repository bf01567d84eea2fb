"""Replacing the float weights of an ONNX graph with their codes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...nn._layers import Layer
from ...ops import ops
from ...scheme import GranularityKind, Symmetry
from .._weights import encode, encode_sample

# The types of DequantizeLinear's codes, with their ends.
_TYPES = {
    ir.DataType.INT4: (-8, 7),
    ir.DataType.UINT4: (0, 15),
    ir.DataType.INT8: (-128, 127),
    ir.DataType.UINT8: (0, 255),
    ir.DataType.INT16: (-(2**15), 2**15 - 1),
    ir.DataType.UINT16: (0, 2**16 - 1),
}
_ALONG_ONE_AXIS = GranularityKind.tensor, GranularityKind.channel, GranularityKind.group


def _is_packed(layer: Layer) -> bool:
    """Whether MatMulNBits can hold it."""
    try:
        encode_sample(ops._encode_matmul_nbits, layer)
    except ValueError:
        return False
    return layer.layout in ("plain", "transposed")


def _reads_codes(node: Any) -> bool:
    """ONNX Runtime moves codes through a reshape or a pool, if they have one fixed scale."""
    producer, is_moved = node.inputs[0].producer(), False
    while producer is not None and producer.op_type in ("Reshape", "MaxPool"):
        producer, is_moved = producer.inputs[0].producer(), True
    if producer is None or producer.op_type != "DequantizeLinear":
        return False
    scale = producer.inputs[1]
    return not is_moved or (scale.is_initializer() and scale.shape == ())


class Rewriter:
    """For one weight, which is `value` in the graph, and has the rows `evaluated`."""

    def __init__(self, graph: Any, value: Any, layer: Layer, evaluated: Tensor) -> None:
        self.graph, self.value, self.layer, self.evaluated = graph, value, layer, evaluated
        self.constants: dict[str, int] = {}
        self.made: list[Any] = []

    def run(self) -> None:
        if _is_packed(self.layer) and (products := self._products()):
            inputs, settings = self._packed()
            for node in products:
                self._replace_product(node, "MatMulNBits", inputs, settings, domain="com.microsoft")
            self.graph.opset_imports["com.microsoft"] = 1
        if self._is_used():
            self._decode(Codes(self.layer, self.evaluated))
        if not self._is_used():
            del self.graph.initializers[self.value.name]

    def _is_used(self) -> bool:
        for node in self.value.consumers():
            if node.op_type == "Transpose" and not node.outputs[0].uses():
                self.graph.remove(node, safe=True)
        return bool(self.value.uses())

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

    def _replace(self, node: Any, new: list[Any]) -> None:
        ir.convenience.replace_nodes_and_values(
            self.graph, node, [node], new, node.outputs, new[-1].outputs
        )

    def _replace_product(
        self, node: Any, op: str, inputs: list[Any], *rest: Any, **named: Any
    ) -> None:
        new = [ir.node(op, [node.inputs[0], *inputs], *rest, **named)]
        if len(node.inputs) > 2 and node.inputs[2] is not None:
            product, bias = new[0].outputs[0], node.inputs[2]
            if op == "MatMul":
                # ONNX Runtime would fuse it with an Add into a Gemm, and compute that in float.
                new.append(ir.node("Neg", [bias]))
                new.append(ir.node("Sub", [product, new[-1].outputs[0]]))
            else:
                new.append(ir.node("Add", [product, bias]))
        self._replace(node, new)

    def _constant(self, name: str, values: Any, kind: Any = None) -> Any:
        array = torch.as_tensor(values, device="cpu").contiguous().numpy()
        tensor = ir.tensor(array if kind is None else array.astype(kind.numpy()))
        self.constants[name] = count = self.constants.get(name, -1) + 1
        name = f"{self.value.name}.{name}{count or ''}"
        value = ir.val(name, const_value=tensor, dtype=tensor.dtype, shape=tensor.shape)
        self.graph.register_initializer(value)
        return value

    def _node(self, op: str, *inputs: Any, **settings: Any) -> Any:
        """One that depends on no input of the graph."""
        self.made.append(node := ir.node(op, inputs, settings))
        if len(self.made) > 1:
            self.graph.insert_after(self.made[-2], node)
        else:
            self.graph.insert_before(self.graph[0], node)
        return node.outputs[0]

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

    def _decode(self, codes: Codes) -> None:
        if not codes.is_exact:
            return  # its convention decodes in a way of its own
        is_simple = codes.is_linear and codes.scheme.granularity.kind in _ALONG_ONE_AXIS
        products, consumers = self._products(), self.value.consumers()
        looks_up = all(
            node.op_type == "Gather" and not node.attributes.get_int("axis", 0)
            for node in consumers
        )
        if is_simple and looks_up and codes.scale[0].numel() == 1 and codes.kind.bitwidth >= 8:
            self._look_up(codes, consumers)
        elif is_simple and products and all(map(_reads_codes, products)):
            turned = self._dequantized(codes, transposed=True)
            for node in products:
                self._replace_product(node, "MatMul", [turned])
        if self._is_used():
            # ONNX Runtime would fuse a matrix with its product, and then round the activations too.
            rows = (
                self._dequantized(codes, hidden=bool(products))
                if is_simple
                else self._computed(codes)
            )
            self.value.replace_all_uses_with(self._as_weight(rows))

    def _dequantized(self, codes: Codes, transposed: bool = False, hidden: bool = False) -> Any:
        """A `hidden` matrix has a third axis, which a node of its own takes away."""
        groups, arrays = codes.scheme.granularity, [codes.codes, codes.scale, codes.shift.int()]
        settings = {"axis": groups.axis % codes.codes.dim()}
        if groups.kind is GranularityKind.group:
            settings["block_size"] = min(groups.block[0], codes.codes.shape[groups.axis])
        if transposed:
            arrays, settings["axis"] = [each.T for each in arrays], 1 - settings["axis"]
        if hidden:
            arrays = [each[..., None] for each in arrays]
        if "block_size" not in settings:
            arrays[1:] = (each.flatten().squeeze() for each in arrays[1:])
            if hidden and arrays[1].dim() == 0:
                arrays[1:], settings = (
                    (each.expand(len(arrays[0])) for each in arrays[1:]),
                    {"axis": 0},
                )
        kinds = {"codes": codes.kind, "scale": None, "zero_point": codes.kind}
        inputs = (self._constant(name, array, kinds[name]) for name, array in zip(kinds, arrays))
        rows = self._node("DequantizeLinear", *inputs, **settings)
        return self._node("Flatten", rows) if hidden else rows

    def _look_up(self, codes: Codes, lookups: Any) -> None:
        """An embedding decodes only the rows that are asked for."""
        table, one = self._constant("codes", codes.codes, codes.kind), self._constant("one", 1.0)
        columns = (each.expand(len(codes.codes), 1) for each in (codes.shift, codes.scale))
        shift, scale = map(self._constant, ("zero_point", "scale"), columns)
        for lookup in lookups:
            found = [ir.node("Gather", [each, lookup.inputs[1]]) for each in (table, shift, scale)]
            new = [ir.node("DequantizeLinear", [found[0].outputs[0], one])]
            new.append(ir.node("Sub", [new[-1].outputs[0], found[1].outputs[0]]))
            new.append(ir.node("Mul", [new[-1].outputs[0], found[2].outputs[0]]))
            self._replace(lookup, found + new)

    def _computed(self, codes: Codes) -> Any:
        """For small floats, codebooks, offsets and blocks, which DequantizeLinear lacks."""

        def spread(name: str, values: Tensor) -> Any:
            result = self._constant(name, values)
            for axis, groups in codes.groups():
                result = self._node(
                    "Gather", result, self._constant("groups", groups.int()), axis=axis
                )
            return result

        stored = self._constant("codes", codes.codes, codes.kind)
        levels = self._node("DequantizeLinear", stored, self._constant("one", 1.0))
        if codes.levels.numel():
            places = self._node("Cast", levels, to=int(ir.DataType.INT32))
            levels = self._node("Gather", self._constant("levels", codes.levels), places)
        elif codes.is_linear:
            levels = self._node("Sub", levels, spread("zero_point", codes.shift))
        values = self._node("Mul", levels, spread("scale", codes.scale))
        has_offset = codes.scheme.symmetry is Symmetry.offset
        return self._node("Add", values, spread("offset", codes.shift)) if has_offset else values

    def _as_weight(self, rows: Any) -> Any:
        """As `Layer.from_rows`: every layout splits the first axis, and may then swap two."""
        layout, shape = self.layer.layout or "", list(self.layer.weight.shape)
        if layout in ("plain", "transposed"):
            return rows if layout == "plain" else self._node("Transpose", rows, perm=[1, 0])
        if "transposed" in layout:
            split = [getattr(self.layer.module, "groups", shape[0]), -1, *self.evaluated.shape[1:]]
            rows = self._node("Reshape", rows, self._constant("shape", split))
            rows = self._node("Transpose", rows, perm=[0, 2, 1, *range(3, len(split))])
        return self._node("Reshape", rows, self._constant("shape", shape))


class Codes:
    """A weight's codes and parameters, and whether the graph's arithmetic gives its values."""

    def __init__(self, layer: Layer, evaluated: Tensor) -> None:
        self.scheme, _, (self.codes, levels) = encode(ops._encode_codes, layer)
        self.levels, grid = (
            levels.nan_to_num(0, 0, 0),
            self.scheme.granularity.grid_shape(evaluated.shape),
        )
        qparams = layer.quantizer.deployed(layer.rows())[1]
        self.scale, self.shift = (each.detach().cpu().reshape(grid) for each in qparams)
        self.scale = self.scale * (self.scheme.tensor_scale or 1)
        self.is_linear = not levels.numel() and self.scheme.symmetry is not Symmetry.offset
        numbers: Any = self.scheme.format
        ends = (0, len(levels) - 1) if levels.numel() else (numbers.qmin, numbers.qmax)
        self.kind = next(
            t for t, (low, high) in _TYPES.items() if low <= ends[0] and ends[1] <= high
        )
        scale, shift = self.scale, self.shift
        for axis, groups in self.groups():
            scale, shift = (each.index_select(axis, groups) for each in (scale, shift))
        if levels.numel():
            decoded = self.levels[self.codes] * scale
        else:
            decoded = (
                (self.codes - shift.round()) * scale
                if self.is_linear
                else self.codes * scale + shift
            )
        self.is_exact = torch.equal(decoded, evaluated)
        if not self.is_exact and self.scheme.convention.name in ("onnx", "pytorch"):
            raise ValueError(f"the values of {layer.key} are not those of the forward")

    def groups(self) -> list[tuple[int, Tensor]]:
        """Each axis that has groups of several, and the group of each place along it."""
        given, shape = self.scheme.granularity, self.codes.shape
        first = given.axis if given.kind is GranularityKind.group else -len(given.block)
        return [
            (axis % len(shape), torch.arange(shape[axis], device="cpu") // size)
            for axis, size in enumerate(given.block, first)
        ]
