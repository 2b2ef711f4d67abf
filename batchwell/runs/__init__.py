"""A run: its folder, config and checkpoints."""
