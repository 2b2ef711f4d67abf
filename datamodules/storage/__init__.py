"""Verified downloads and the cache of derived files."""
