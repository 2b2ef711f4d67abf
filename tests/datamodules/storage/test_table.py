"""Tables, and views of any dataset."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from batchwell import Ragged, Sparse
from batchwell.datamodules import BaseDataModule, Table, join_datasets, write_table
from batchwell.testing import check_datamodule

SIZE = 23


def fields(rows):
    """Every form of field, as a function of the examples' numbers."""
    return {
        "image": torch.tensor([[n, -n] for n in rows], dtype=torch.float32).view(-1, 2),
        "steps": Ragged.from_list([[n] * (n % 4) for n in rows], dtype=torch.int64),
        "nested": Ragged.from_list([[[n] * k for k in range(n % 3)] for n in rows], levels=2, dtype=torch.int64),
        "counts": Sparse.from_dense(torch.tensor([[n % 2, 0, n] for n in rows], dtype=torch.float32).view(-1, 3)),
        "name/../\N{SNOWMAN}": [f"=é\n{n}" * (n % 2) for n in rows],
    }


def assert_holds(dataset, rows):
    assert len(dataset) == len(rows)
    assert dataset.lengths.tolist() == [n % 4 for n in rows]
    indices = np.random.default_rng(0).integers(len(rows), size=40)
    found, expected = dataset.batch(indices), fields([rows[index] for index in indices])
    assert found.pop("index").tolist() == indices.tolist()
    assert found.pop("name/../\N{SNOWMAN}") == expected.pop("name/../\N{SNOWMAN}")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (dataset[-1]["index"], dataset[-1]["image"][0]) == (len(rows) - 1, rows[-1])


def stored(name, *sizes):
    Path(name).mkdir()
    borders = np.cumsum([0, *sizes])
    write_table(Path(name), map(fields, map(range, borders, borders[1:])), {"source": name})
    return Table.open(Path(name))


def test_a_table_gives_back_what_was_written_in_any_batches():
    tables = [stored("whole", SIZE), stored("pieces", 1, 9, 1, 12), Table(fields(range(SIZE)))]
    for table in tables:
        assert_holds(table, range(SIZE))
    assert tables[0].facts == {"source": "whole"}
    assert len({(table.fingerprint, table.example_keys.tobytes()) for table in tables}) == 1
    assert len({*tables[0].example_keys.tolist()}) == SIZE
    assert stored("other", SIZE - 1).fingerprint != tables[0].fingerprint


@pytest.mark.parametrize("texts", [["a", "", "b\0c"], ["é", "", "\udc80東"]])
def test_a_text_column_is_read_whole(texts):
    assert Table({"text": texts}).columns["text"].texts() == texts


def test_a_sparse_columns_lengths_count_its_rows_and_not_their_values():
    rows = Sparse.from_dense(torch.tensor([[1.0, 2, 3], [0, 0, 0], [4, 5, 0]]))
    sequences = Sparse(rows.indices, rows.weights, rows.row_offsets, 3, (torch.tensor([0, 2, 2, 3]),))
    assert Table({"x": rows}).columns["x"].lengths.tolist() == [1, 1, 1]
    assert Table({"x": sequences}).columns["x"].lengths.tolist() == [2, 0, 1]


def test_a_stored_table_pickles_without_its_values():
    write_table(Path(), [{"x": np.zeros((1000, 1000), np.float32)}])
    (table := Table.open(Path())).read(np.arange(3))
    assert len(pickle.dumps(table)) < 2000


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([{"a": np.zeros(2), "b": ["x"]}], "one row per example"),
        ([{"a": np.zeros(2)}, {"b": np.zeros(2)}], "need the same fields"),
        ([{"a": np.zeros(2)}, {"a": np.zeros((2, 3))}], "'a' must keep its type"),
        ([{"a": [1, 2]}], "A column is a tensor"),
        ([{"a": np.array(["x"])}], "A column is a tensor"),
        ({"a": np.zeros(2)}, "in brackets"),
    ],
)
def test_batches_that_make_no_table_are_refused(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        write_table(Path(), batches)


def test_a_batch_of_empty_sequences_takes_the_columns_type():
    write_table("new/folder", [{"r": Ragged.from_list(rows)} for rows in ([[]], [[1, 2]], [[]])])
    assert [each.tolist() for each in Table.open("new/folder").read(np.arange(3))["r"].to_list()] == [[], [1, 2], []]


@pytest.mark.parametrize("other", [{"y": np.zeros(2)}, {"x": np.zeros(2, np.int64)}])
def test_datasets_with_other_fields_are_not_joined(other):
    with pytest.raises(ValueError, match="need the same fields"):
        join_datasets([Table({"x": np.zeros(2)}), Table(other)])


def test_views_select_and_join():
    table = stored("table", SIZE)
    odd = table.select(np.arange(SIZE) % 2 == 1)
    assert_holds(odd, range(1, SIZE, 2))
    assert_holds(some := odd.select([3, 0, 3]), [7, 1, 7])
    assert_holds(joined := join_datasets([some, table, odd]), [7, 1, 7, *range(SIZE), *range(1, SIZE, 2)])
    assert_holds(joined.select([4, 2]), [1, 7])
    assert joined.example_keys[:3].tolist() == table.example_keys[[7, 1, 7]].tolist()
    assert len({each.fingerprint for each in (table, odd, some, joined)}) == 4
    assert some.fingerprint == table.select([7, 1, 7]).fingerprint


@pytest.mark.parametrize("rows", [[SIZE], [-1], [0.5], [True], [[0]]])
def test_rows_that_are_not_there_are_refused(rows):
    with pytest.raises(IndexError, match=f"positions from 0 to {SIZE - 1}"):
        Table(fields(range(SIZE))).select(rows)


class OfViews(BaseDataModule):
    def load_split(self, split):
        table = Table(fields(range(SIZE)))
        return join_datasets([table.select(range(9)), table.select(range(15, SIZE))]) if split == "train" else table


def test_views_keep_the_promises():
    check_datamodule(OfViews)
