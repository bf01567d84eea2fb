"""The real runtimes, under the names of fakequant's presets."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from graph import Graph
from tflite_micro.python.tflite_micro import runtime as micro
from write_onnx import write_onnx
from write_tflite import write_tflite

Runner = Callable[[list[np.ndarray]], np.ndarray]
RESOLVERS = {"litert-reference": OpResolverType.BUILTIN_REF, "xnnpack": OpResolverType.AUTO}


def is_onnx(runtime: str) -> bool:
    return runtime.startswith("onnxruntime")


def write(runtime: str, graph: Graph) -> bytes:
    """The file that the runtime reads."""
    if is_onnx(runtime):
        return write_onnx(graph, fused=runtime == "onnxruntime-qlinear")
    return write_tflite(graph)


def load(runtime: str, file: bytes, arena_size: int = 1 << 16) -> Runner:
    """A function from the codes of the inputs to those of the output. All options are defaults."""
    if is_onnx(runtime):
        session = onnxruntime.InferenceSession(file)
        return lambda inputs: session.run(None, {f"input{i}": x for i, x in enumerate(inputs)})[0]

    if runtime == "tflite-micro":
        small = micro.Interpreter.from_bytes(file, arena_size=arena_size)

        def run_micro(inputs: list[np.ndarray]) -> np.ndarray:
            for place, codes in enumerate(inputs):
                small.set_input(codes, place)
            small.invoke()
            return np.array(small.get_output(0))

        return run_micro

    lite = Interpreter(model_content=file, experimental_op_resolver_type=RESOLVERS[runtime])
    lite.allocate_tensors()
    output = lite.get_output_details()[0]["index"]

    def run_lite(inputs: list[np.ndarray]) -> np.ndarray:
        for place, codes in enumerate(inputs):
            lite.set_tensor(place, codes)
        lite.invoke()
        return np.array(lite.get_tensor(output))

    return run_lite
