"""The quantizers as modules, and `prepare`. The package itself exports their names."""
