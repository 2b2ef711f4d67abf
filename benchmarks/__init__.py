"""Measures batchwell beside its peers. Run `python -m benchmarks [name ...]`."""
