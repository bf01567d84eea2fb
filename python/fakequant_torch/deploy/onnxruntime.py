"""Export to an ONNX file for ONNX Runtime, which holds the codes of the quantized weights.

The model is traced with its quantized values as floats, and those are then replaced in the graph.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..nn._classes import detach, drop_mixed_precision
from ..nn._layers import Layer, is_sharded
from ._onnx_weights import Rewriter, is_packed
from ._target import Target, check_close
from ._weights import checked, finite, float_tensors, other_modules

# An ONNX file is one protocol buffer of at most 2 GiB, of which the graph takes some.
_MOST_TENSOR_BYTES = 2**31 - 2**26


class _Contents(NamedTuple):
    data: bytes
    trials: list[tuple[list[Tensor], list[Tensor]]]  # inputs, and the model's outputs for them


class _Traced(nn.Module):
    """It takes the inputs by their places, and returns a flat tuple."""

    def __init__(self, model: nn.Module, names: list[str], settings: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def results(self, *inputs: Tensor) -> Any:
        count = len(inputs) - len(self.names)
        return self.model(*inputs[:count], **dict(zip(self.names, inputs[count:])), **self.settings)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(each for each in tree_leaves(self.results(*inputs)) if each is not None)


def _copy_on_cpu(model: nn.Module, values: dict[int, Tensor]) -> nn.Module:
    """It has no quantizers, and these values for the weights of these ids."""
    shared: dict[int, Any] = {id(each): each.cpu() for each in model.buffers()}
    for each in model.parameters():
        shared[id(each)] = nn.Parameter(values.get(id(each), each).detach().cpu().contiguous())
    plain = copy.deepcopy(model, shared)
    drop_mixed_precision(plain)
    detach(plain)
    return plain


def _is_sequence(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and not tensor.is_floating_point()


class OnnxRuntime(Target):
    """`example` and `named` are the model's inputs. In the file, their first axis has any length,
    and so does the second of a matrix of tokens or a mask. A model of text needs no example."""

    _format = "ONNX"

    def __init__(self, *example: Tensor, **named: Tensor) -> None:
        self.example, self.named = example, named

    def _traced(self, model: Any) -> tuple[_Traced, list[Tensor]]:
        named, settings = self.named, {}
        if not self.example and not named:
            if getattr(model, "main_input_name", None) != "input_ids":
                raise ValueError(
                    "it is no model of text, so OnnxRuntime needs an example of its inputs"
                )
            named = {"input_ids": torch.arange(10, device="cpu").view(2, 5)}
            if not model.can_generate():
                named["attention_mask"] = (named["input_ids"] < 8).long()
        if hasattr(getattr(model, "config", None), "use_cache"):
            settings["use_cache"] = False
        inputs = [each.cpu() for each in (*self.example, *named.values())]
        # PyTorch takes an axis of length 1 to be fixed.
        inputs = [torch.cat([each, each]) if each.shape[:1] == (1,) else each for each in inputs]
        return _Traced(model, list(named), settings).eval(), inputs

    def _program(self, traced: _Traced, inputs: list[Tensor]) -> Any:
        free = torch.export.Dim.AUTO
        shapes = tuple(
            {axis: free for axis in range(min(t.dim(), 1 + _is_sequence(t)))} for t in inputs
        )
        places = [f"input_{i}" for i in range(len(self.example))]
        try:
            results = traced.results(*inputs)
            names = list(results) if isinstance(results, Mapping) else None
            return torch.onnx.export(
                traced,
                tuple(inputs),
                dynamic_shapes=(shapes,),
                input_names=[*places, *traced.names],
                output_names=names if names and len(names) == len(tree_leaves(results)) else None,
                opset_version=21,
                optimize=False,
                verbose=False,
            )
        except (RuntimeError, TypeError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ValueError(f"PyTorch cannot trace it: {cause}") from None

    def _inspect(self, model: nn.Module, layers: list[Layer]) -> None:
        for name, parameter in model.named_parameters():
            if parameter.dtype != torch.float32 or is_sharded(parameter) or parameter.is_meta:
                raise ValueError(f"its parameters are not all float32 and whole, as {name} shows")
        other_modules(model, layers)
        for layer in layers:
            if layer.quantizer is not None:
                is_packed(layer)

    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        super()._check(model, layers)
        with self._refusing(), torch.no_grad():
            self._program(*self._traced(_copy_on_cpu(model, {})))

    def _contents(self, model: nn.Module, layers: list[Layer]) -> _Contents:
        for name, tensor in float_tensors(model, layers).items():
            if isinstance(tensor, nn.Parameter):
                finite(name, tensor)
        quantized = [
            (id(each.weight), checked(each)) for each in layers if each.quantizer is not None
        ]
        values = {key: layer.from_rows(layer.evaluated()) for key, layer in dict(quantized).items()}
        traced, inputs = self._traced(_copy_on_cpu(model, values))
        program = self._program(traced, inputs)
        graph = program.model.graph
        for key, layer in quantized:
            if (value := graph.initializers.get(f"model.{layer.key}")) is not None:
                Rewriter(graph, value, layer, layer.rows(values[key]).cpu()).run()
        program.optimize()
        size = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
        if size > _MOST_TENSOR_BYTES:
            raise ValueError(f"it has {size} bytes, and a file holds {_MOST_TENSOR_BYTES}")
        trials = [
            inputs,
            [self._shortened(*pair) for pair in zip(inputs, program.model.graph.inputs)],
        ]
        return _Contents(
            program.model_proto.SerializeToString(), [(x, list(traced(*x))) for x in trials]
        )

    @staticmethod
    def _shortened(example: Tensor, declared: Any) -> Tensor:
        """Each axis that the file leaves free loses one element."""
        return example[tuple(slice(None if isinstance(n, int) else -1) for n in declared.shape)]

    def _write(self, contents: _Contents, draft: Path) -> None:
        draft.write_bytes(contents.data)

    def _prove(self, contents: _Contents, draft: Path) -> None:
        try:
            session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
            names = [each.name for each in session.get_inputs()]
            runs = [
                session.run(None, {name: x.contiguous().numpy() for name, x in zip(names, inputs)})
                for inputs, _ in contents.trials
            ]
        except Exception as error:  # its errors have no narrower base
            raise ValueError(f"ONNX Runtime cannot run it: {error}") from None
        for outputs, (_, wanted) in zip(runs, contents.trials):
            for declared, got, own in zip(session.get_outputs(), outputs, wanted):
                check_close(
                    f"its output {declared.name}", torch.from_numpy(got), own, tolerance=1e-3
                )
