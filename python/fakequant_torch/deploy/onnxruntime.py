"""Export to an ONNX file for ONNX Runtime, which holds the codes of the quantized weights.

The model is traced with its quantized values as floats, and those are then replaced in the graph.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..nn._classes import attach, detach, drop_mixed_precision
from ..nn._layers import device_of, evaluating, is_sharded
from ..nn._plan import Plan, Rule
from ..ops import ops
from ._onnx.activations import OPSET, Pair, check_site
from ._onnx.structure import Run, fold_norms, integer_rules
from ._onnx.weights import Rewriter
from ._source import Source
from ._target import Target, check_close
from ._weights import encode_sample

# An ONNX file is one protocol buffer of at most 2 GiB, of which the graph takes some.
MOST_TENSOR_BYTES = 2**31 - 2**26
_MOST_FOLDED = 256  # elements of a constant that the graph's optimizer may compute


class _Trial(NamedTuple):
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]
    unrounded: tuple[Tensor, ...]  # with the activations in float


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
    for module in plain.modules():
        if hasattr(module, "is_transposed"):  # the other ways to run experts cannot be traced
            module.config._experts_implementation = "batched_mm"
    return plain


def _is_sequence(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and not tensor.is_floating_point()


class OnnxRuntime(Target):
    """`example` and `named` are the model's inputs. In the file, their first axis has any length,
    and so does the second of a matrix of tokens or a mask. A model of text needs no example."""

    _format = "ONNX"

    def __init__(self, *example: Tensor, **named: Tensor) -> None:
        for each in (*example, *named.values()):
            if not isinstance(each, Tensor):
                raise TypeError(
                    f"each example input must be a tensor of its own, got a {type(each).__name__}"
                )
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
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except (RuntimeError, TypeError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ValueError(f"PyTorch cannot trace it: {cause}") from None

    def _run_of(self, model: nn.Module) -> Run:
        def run() -> Any:
            with evaluating(model), torch.no_grad():
                traced, inputs = self._traced(model)
                return traced(*(each.to(device_of(model)) for each in inputs))

        return run

    def _rules(self, name: str, model: Any) -> Mapping[str, Rule]:
        if name != "w8a8":
            raise ValueError(f"{name!r} is no file, and the only short name for ONNX is w8a8")
        with self._refusing():
            self._inspect(Source(model))
            return integer_rules(model, self._run_of(model))

    def _fit(self, plan: Plan) -> None:
        self._inspect(Source(plan.model, plan.layers, plan.sites))
        if plan.sites:
            fold_norms(plan, self._run_of(plan.model))
        self._program(*self._traced(_copy_on_cpu(plan.model, {})))

    def _inspect(self, source: Source) -> None:
        for name, parameter in source.model.named_parameters():
            if parameter.dtype != torch.float32 or is_sharded(parameter) or parameter.is_meta:
                raise ValueError(f"its parameters are not all float32 and whole, as {name} shows")
        source.other_modules()
        for layer in source.quantized.values():
            encode_sample(ops._encode_codes, layer)
        for site in source.sites:
            check_site(site)

    def _write(self, source: Source, draft: Path) -> list[_Trial]:
        for name, tensor in source.floats.items():
            if isinstance(tensor, nn.Parameter):
                source.tensor(name)  # refuses one that is not finite
        layers = {id(each.weight): source.layer(key) for key, each in source.quantized.items()}
        values = {key: layer.from_rows(layer.evaluated()) for key, layer in layers.items()}
        plain = _copy_on_cpu(source.model, values)
        sites = [
            site._replace(
                module=plain.get_submodule(site.path), quantizer=Pair(source.activation(i))
            )
            for i, site in enumerate(source.sites)
        ]
        attach(plain, [], sites, recomputes=False)
        traced, inputs = self._traced(plain)
        model = self._program(traced, inputs).model
        for key, own in source.quantized.items():
            if (value := model.graph.initializers.get(f"model.{key}")) is not None:
                layer = layers[id(own.weight)]._replace(path=own.path)
                Rewriter(model.graph, value, layer, layer.rows(values[id(own.weight)]).cpu()).run()
        optimize(model, output_size_limit=_MOST_FOLDED)
        ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of this machine
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
        ir.save(
            model, draft, external_data=f"{draft.name}.data" if size > MOST_TENSOR_BYTES else None
        )

        trials = [inputs, [self._shortened(*pair) for pair in zip(inputs, model.graph.inputs)]]
        outputs = [traced(*each) for each in trials]
        for site in sites:
            site.quantizer.is_on = False
        return [_Trial(x, y, traced(*x) if sites else y) for x, y in zip(trials, outputs)]

    @staticmethod
    def _shortened(example: Tensor, declared: Any) -> Tensor:
        """Each axis that the file leaves free loses one element."""
        return example[tuple(slice(None if isinstance(n, int) else -1) for n in declared.shape)]

    def _prove(self, source: Source, record: list[_Trial], draft: Path) -> None:
        try:
            session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
            names = [each.name for each in session.get_inputs()]
            runs = [
                session.run(None, {name: x.contiguous().numpy() for name, x in zip(names, inputs)})
                for inputs, *_ in record
            ]
        except Exception as error:  # its errors have no narrower base
            raise ValueError(f"ONNX Runtime cannot run it: {error}") from None
        for outputs, (_, *wanted) in zip(runs, record):
            for declared, got, own, unrounded in zip(session.get_outputs(), outputs, *wanted):
                # One activation that rounds the other way makes more do so, until the two runs are
                # as far apart as each is from a run in float.
                noise = (own.double() - unrounded.double()).nan_to_num(0, 0, 0).abs()
                name = f"its output {declared.name}"
                check_close(
                    name,
                    torch.from_numpy(got),
                    own,
                    1e-3,
                    2 * float(noise.max()) if noise.numel() else 0,
                )
