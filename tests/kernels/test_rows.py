"""Gathering gives the same rows through the kernel, through NumPy and one sequence at a time."""

import numpy as np
import pytest
import torch

from batchwell import kernels
from batchwell.batch.buffers import pinned_memory
from batchwell.batch.rows import UNCHANGED, Conversion, gather_sequences
from batchwell.transforms import Collate, Slot
from tests.support.shards import GOLDEN, opened

MEAN, STD = np.linspace(-1, 1, 37, dtype=np.float32), np.linspace(0.3, 7, 37, dtype=np.float32)
KINDS = {
    "tokens": (np.int64, (), UNCHANGED, lambda rows: rows),
    "halves": (np.float16, (2, 3), UNCHANGED, lambda rows: rows),
    "speech": (np.float32, (37,), Conversion.standardize(MEAN, STD), lambda rows: (rows - MEAN) / STD),
    "video": (np.uint8, (37,), Conversion.dequantize(0.1, -2), lambda rows: rows * np.float32(0.1) + np.float32(-2)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("longest", "size", "fill"), [(5, None, 0), (5, 3, -100), (300, 301, 7), (0, 2, 0)])
def test_each_way_gives_the_same_rows(compiled, monkeypatch, kind, longest, size, fill):
    assert_each_way_agrees(monkeypatch, kind, longest, size, fill)


@pytest.mark.parametrize("kind", ["halves", "video"])
def test_batches_that_are_streamed_past_the_cache_on_two_threads(compiled, monkeypatch, kind):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    size = {"halves": 660_001, "video": 54_001}[kind]
    assert_each_way_agrees(monkeypatch, kind, size, size, 0)


def assert_each_way_agrees(monkeypatch, kind, longest, size, fill):
    dtype, shape, conversion, convert = KINDS[kind]
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, (longest + 20, *shape)).astype(dtype)
    starts, lengths = rng.integers(0, 20, 9), rng.integers(0, longest + 1, 9)
    parts = [convert(values[start : start + length][:size]) for start, length in zip(starts, lengths, strict=True)]
    if size is None:
        expected = np.concatenate(parts)
    else:
        expected = np.full((9, size, *shape), fill, parts[0].dtype)
        for row, part in zip(expected, parts, strict=True):
            row[: len(part)] = part
    for enabled, source in [(True, values), (False, values), (True, np.repeat(values, 2, 0)[::2])]:
        monkeypatch.setattr(kernels, "enabled", enabled)
        found = gather_sequences(source, starts, lengths, size=size, fill=fill, conversion=conversion)
        assert found.equal(torch.from_numpy(expected))
        assert found.numpy().dtype == expected.dtype


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize(("start", "length"), [(-1, 1), (4, 2), (6, 0), (2**62, 1), (0, -1)])
def test_a_sequence_outside_its_array_is_refused(compiled, monkeypatch, enabled, start, length):
    monkeypatch.setattr(kernels, "enabled", enabled)
    with pytest.raises(IndexError, match="outside its array"):
        gather_sequences(np.arange(5), np.array([start]), np.array([length]), size=2)


@pytest.mark.parametrize(
    "tokens", [[[1, 2], (), (9,)], [[True, 2]], [[2.0]], [[10]], [[-1]], [[2**70]], [["1"]], [[[1]]], [3], [range(3)]]
)
def test_token_lists_are_collated_or_refused_alike(compiled, monkeypatch, tokens):
    def outcome(enabled):
        monkeypatch.setattr(kernels, "enabled", enabled)
        try:
            field = Collate({"x": Slot("index", 10, levels=1)})([(each,) for each in tokens])["x"]
        except ValueError as error:
            return str(error)
        return field.values.dtype, field.values.tolist(), field.offsets[0].tolist()

    assert outcome(True) == outcome(False)


def test_records_are_written_straight_into_pinned_memory(compiled, monkeypatch):
    dataset, empty, pinned = opened(GOLDEN, train_files="frame.tfrecord").train_dataset, torch.empty, []

    def allocate(*args, pin_memory=False, **options):
        tensor = empty(*args, **options)
        pinned.extend([tensor] * pin_memory)
        return tensor

    monkeypatch.setattr(torch, "empty", allocate)
    with pinned_memory():
        batch = dataset.read(np.arange(3))
    # As a view: torch could not tell when to recycle the memory of a tensor that came by way of NumPy.
    assert all(any(batch[name].values._base is each for each in pinned) for name in ("rgb", "audio", "labels"))
