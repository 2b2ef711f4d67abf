"""Exact, fast Lightning datamodules."""
