"""The parts of the ONNX export."""
