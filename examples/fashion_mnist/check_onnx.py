"""Checks that ONNX Runtime computes the weights and predictions that training ended with."""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.numpy import load_file

REQUIRED_AGREEMENT = 0.999


def run(model: onnx.ModelProto, outputs: list[str], images: np.ndarray) -> list[np.ndarray]:
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
    return session.run(outputs, {"images": images})


def check(model: onnx.ModelProto, expected: dict[str, np.ndarray]) -> bool:
    images = expected["pixels"] * np.float32(1 / 255)
    classes = run(model, ["logits"], images)[0].argmax(axis=1)
    same = int((classes == expected["predictions"]).sum())

    names = [name for name in expected if name.endswith(".weight")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    weights = run(model, names, images[:1])
    differing = sum(
        int((weight.view(np.uint32) != expected[name].view(np.uint32)).sum())
        for name, weight in zip(names, weights)
    )

    print(f"  dequantized weights that differ: {differing} of {sum(w.size for w in weights)}")
    print(f"  predictions that agree: {same} of {classes.size}")
    print(f"  test accuracy: {(classes == expected['labels']).mean():.2%}")
    return differing == 0 and same >= REQUIRED_AGREEMENT * classes.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the file that to_onnx.py wrote")
    parser.add_argument("expected", type=Path, help="the export's expected_<bits>.safetensors")
    arguments = parser.parse_args()
    print(f"{arguments.model} on ONNX Runtime {onnxruntime.__version__}")
    try:
        passed = check(onnx.load(arguments.model), load_file(arguments.expected))
    except KeyError as error:
        parser.error(f"{arguments.expected} has no tensor {error}")
    except (OSError, DecodeError, SafetensorError) as error:
        parser.error(str(error))
    if not passed:
        sys.exit(f"Every weight and {REQUIRED_AGREEMENT:.1%} of the predictions must agree.")


if __name__ == "__main__":
    main()
