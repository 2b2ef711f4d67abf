"""Batch plans, the loader and resume. Nothing here knows a dataset."""
