"""The batch: its containers, and the arithmetic, memory and moves of their tensors."""
