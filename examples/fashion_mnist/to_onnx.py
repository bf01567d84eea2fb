"""Makes a QuantizeLinear/DequantizeLinear ONNX model from an export of the training example."""

import argparse
import json
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors import SafetensorError, safe_open

OPSET = 21  # the first with 4-bit integers
CODE_TYPES = {
    "int[-128,127]": TensorProto.INT8,
    "int[0,255]": TensorProto.UINT8,
    "int[-8,7]": TensorProto.INT4,
    "int[0,15]": TensorProto.UINT4,
}


def layer_nodes(layer: str, x: str) -> list[onnx.NodeProto]:
    """Nodes from the float `x` to `<layer>.output`."""
    x_params = [f"{layer}.input.scale", f"{layer}.input.zero_point"]
    w_params = [f"{layer}.weight.scale", f"{layer}.weight.zero_point"]
    x_codes, w_codes = f"{layer}.input.codes", f"{layer}.weight.codes"
    operands = [f"{layer}.input", f"{layer}.weight"]
    return [
        helper.make_node("QuantizeLinear", [x, *x_params], [x_codes]),
        helper.make_node("DequantizeLinear", [x_codes, *x_params], operands[:1]),
        helper.make_node("DequantizeLinear", [w_codes, *w_params], operands[1:], axis=0),
        helper.make_node("Gemm", operands, [f"{layer}.product"], transB=1),
        helper.make_node("Add", [f"{layer}.product", f"{layer}.bias"], [f"{layer}.output"]),
    ]


def read_tensors(path: Path) -> dict[str, TensorProto]:
    """Codes are packed as ONNX packs them, so they need no unpacking."""
    tensors = {}
    with safe_open(path, "numpy") as file:
        packed = json.loads((file.metadata() or {})["packed"])
        for name in file.keys():
            array = file.get_tensor(name)
            if name in packed:
                code_type, shape = CODE_TYPES[packed[name]["format"]], packed[name]["shape"]
                if code_type == TensorProto.INT8:
                    # Without VNNI, ONNX Runtime's products of uint8 and int8 can saturate. Adding
                    # 128 to the codes and to their zero points changes no value.
                    code_type, array = TensorProto.UINT8, array.view("uint8") ^ 128
                tensors[name] = helper.make_tensor(name, code_type, shape, array.tobytes(), True)
            else:
                tensors[name] = numpy_helper.from_array(array, name)
    return tensors


def build_model(tensors: dict[str, TensorProto]) -> onnx.ModelProto:
    count = sum(name.endswith(".bias") for name in tensors)
    nodes = []
    x = "images"
    for i in range(count):
        nodes += layer_nodes(f"layers.{i}", x)
        operator, x = ("Relu", f"layers.{i}.relu") if i < count - 1 else ("Identity", "logits")
        nodes.append(helper.make_node(operator, [f"layers.{i}.output"], [x]))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 784])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "fashion_mnist", [images], [logits], list(tensors.values()))
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="model_8.safetensors or model_4.safetensors")
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    arguments = parser.parse_args()
    try:
        onnx.save(build_model(read_tensors(arguments.export)), arguments.output)
    except KeyError as error:
        parser.error(f"{arguments.export} is not an exported 8-bit or 4-bit model ({error})")
    except (OSError, SafetensorError) as error:
        parser.error(str(error))
    print(f"Wrote {arguments.output}, {arguments.output.stat().st_size} bytes")


if __name__ == "__main__":
    main()
