"""Describing a batch's fields in plain values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Batch, Ragged, Sparse
from batchwell.datamodules.loading.dataset import BatchDataset, example_lengths
from batchwell.datamodules.loading.pipeline import Pipeline


def describe_fields(dataset: BatchDataset, pipeline: Pipeline) -> dict[str, dict[str, Any]]:
    """Each field's `shape` without the batch axis, its `dtype` and its `form`.

    Two small batches go through the pipeline. An axis is None if it is ragged, padded, or differs between
    them.
    """
    lengths = example_lengths(dataset)
    pair = np.array([0, len(dataset) - 1] if lengths is None else [lengths.argmin(), lengths.argmax()])
    with torch.random.fork_rng(devices=[]):  # a user's own transform may draw from the global generator
        small, large = (pipeline.preview(dataset.batch(rows)) for rows in (pair[:1], pair))
    fields = {}
    for name in large:
        field, other = _describe(large, name), _describe(small, name)
        field["shape"] = [a if a == b else None for a, b in zip(field["shape"], other["shape"], strict=False)]
        fields[name] = field
    return fields


def _describe(batch: Batch, name: str) -> dict[str, Any]:
    column = batch[name]
    if isinstance(column, Sparse):
        return {"shape": [*[None] * len(column.offsets), column.num_columns], "dtype": "float32", "form": "sparse"}
    if isinstance(column, Ragged):
        shape = [*[None] * len(column.offsets), *column.values.shape[1:]]
        return {"shape": shape, "dtype": _dtype(column.values), "form": "ragged"}
    if isinstance(column, np.ndarray):
        return {"shape": list(column.shape[1:]), "dtype": str(column.dtype), "form": "array"}
    if not isinstance(column, Tensor):
        is_list = isinstance(column, list | tuple) and len(column) > 0
        kind = type(column[0] if is_list else column).__name__
        return {"shape": [], "dtype": kind, "form": "list" if is_list else "value"}
    mask = batch.get(name if name.endswith("_mask") else f"{name}_mask")
    is_padded = isinstance(mask, Tensor) and column.shape[: mask.ndim] == mask.shape
    num_padded = mask.ndim - 1 if mask is not None and is_padded else 0
    shape = [*[None] * num_padded, *column.shape[1 + num_padded :]]
    return {"shape": shape, "dtype": _dtype(column), "form": "tensor"}


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
