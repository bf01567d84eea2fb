"""Writes each trained model as its runtime's file, runs that, and compares every logit code."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import runtimes
from graph import read
from safetensors.numpy import load_file


def agrees(path: Path) -> bool:
    runtime, graph = read(path)
    target = path.with_suffix(".onnx" if runtimes.is_onnx(runtime) else ".tflite")
    target.write_bytes(runtimes.write(runtime, graph))
    run = runtimes.load(runtime, target.read_bytes())
    test = load_file(path)
    logits = np.concatenate([run([x]) for x in test["test.inputs"].astype(graph.inputs[0].dtype)])
    differing = np.count_nonzero(logits != test["test.logits"])
    accuracy = 100 * np.mean(logits.argmax(1) == test["test.labels"])
    print(
        f"{target} ({target.stat().st_size:,} bytes) on {runtime}: {accuracy:.2f}%, "
        f"and {differing:,} of {logits.size:,} logit codes differ from training"
    )
    return differing == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="what conv_net --export wrote")
    results = [agrees(path) for path in parser.parse_args().models]
    sys.exit(0 if all(results) else 1)
