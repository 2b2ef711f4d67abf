"""Refusing a mistake with one clear message."""
