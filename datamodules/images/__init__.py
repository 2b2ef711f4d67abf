"""Binarized MNIST and Omniglot, and a user's own grey images."""
