"""The parts of the compressed-tensors export."""
