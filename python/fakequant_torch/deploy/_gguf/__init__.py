"""The parts of the GGUF export."""
