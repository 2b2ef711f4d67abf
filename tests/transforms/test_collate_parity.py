"""Collate against Paddle's DataProviderConverter, one test for each case of slots.json."""

import json

import numpy as np
import pytest
import torch

from batchwell import Ragged, Sparse
from batchwell.transforms import Collate, Slot
from tests.support.helpers import GOLDEN

CASES = json.loads((GOLDEN / "slots.json").read_bytes())


def as_arrays(value, levels):
    return [as_arrays(part, levels - 1) for part in value] if levels else np.array(value)


def collate(case):
    slots = [Slot(s["kind"], s["dim"], s["levels"], s.get("item_shape")) for s in case["slots"]]
    samples = [list(sample) for sample in case["samples"]]
    for position, slot in enumerate(slots):
        if slot.kind == "dense" and case.get("dense_items_as") == "ndarray":
            for sample in samples:
                sample[position] = as_arrays(sample[position], slot.levels)
    return Collate({f"slot{position}": slot for position, slot in enumerate(slots)})(samples)


def in_paddle_terms(field):
    offsets = field.offsets if isinstance(field, Ragged | Sparse) else ()
    found = {"offsets": [level.tolist() for level in offsets]}
    if len(offsets) == 1:
        found["seq_starts"] = offsets[0].tolist()
    elif len(offsets) == 2:  # Paddle counts both levels in innermost items
        found["seq_starts"], found["subseq_starts"] = offsets[1][offsets[0]].tolist(), offsets[1].tolist()
    if isinstance(field, Sparse):
        return found | {
            "rows": field.row_offsets.tolist(),
            "cols": field.indices.tolist(),
            "values": [] if field.weights is None else field.weights.tolist(),
            "shape": [len(field.row_offsets) - 1, field.num_columns],
            "binary": field.weights is None,
        }
    values = field.values if offsets else field
    if values.dtype == torch.int64:
        return found | {"ids": values.tolist()}
    assert values.dtype == torch.float32
    if values.ndim > 2:
        found["frame_height"], found["frame_width"] = values.shape[-2:]
    return found | {"values": values.flatten(1).tolist(), "shape": list(values.flatten(1).shape)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    if case["source"] == "should_raise":
        with pytest.raises(ValueError, match=r"Sample \d+.*slot\d|empty batch"):
            collate(case)
        return
    for field, expected in zip(collate(case).values(), case["expected"], strict=True):
        notes = ("source", "paddle185_feeder_agrees", "original_result")
        assert in_paddle_terms(field) == {"offsets": []} | {k: v for k, v in expected.items() if k not in notes}
