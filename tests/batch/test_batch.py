import pickle

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close

from batchwell import Ragged, Sparse
from batchwell.transforms import Collate, Pad, Slot
from tests.support.samples import SEEDS, random_ragged

NESTED = [[[1, 2], [], [3]], [], [[]], [[4, 5, 6]]]
ROWS = [[[(3, 1.5), (0, 2.0), (3, 0.25)], []], [], [[(1, -1.0)]]]


def plain(ragged):
    return [part.tolist() if torch.is_tensor(part) else [row.tolist() for row in part] for part in ragged.to_list()]


def sparse_sequences():
    return Collate({"x": Slot("sparse_float", 4, levels=1)})([(rows,) for rows in ROWS])["x"]


def test_two_levels_tell_no_sub_sequence_from_an_empty_one():
    ragged = Ragged.from_list(NESTED, levels=2)
    assert (ragged.batch_size, ragged.lengths.tolist(), ragged.longest()) == (4, [3, 0, 1, 1], (3, 3))
    assert ragged.values.dtype == torch.int64
    assert plain(ragged) == NESTED


@pytest.mark.parametrize(
    ("indices", "chosen"),
    [
        ([3, 0, 0, 1], [3, 0, 0, 1]),
        ([], []),
        ((-1, 2), [3, 2]),
        (np.arange(4)[::-1], [3, 2, 1, 0]),
        (slice(1, 3), [1, 2]),
        (torch.tensor([True, False, False, True]), [0, 3]),
    ],
)
def test_select(indices, chosen):
    assert plain(Ragged.from_list(NESTED, levels=2).select(indices)) == [NESTED[i] for i in chosen]


def test_select_refuses_an_example_that_is_not_there():
    with pytest.raises(IndexError):
        Ragged.from_list([[1], [2]]).select([2])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("width", "requires_grad"), [(2, False), (2000, False), (2, True)])
def test_every_way_of_padding_equals_pad_sequence(seed, width, requires_grad):
    ragged = random_ragged(seed, width=width).map(lambda values: values.requires_grad_(requires_grad))
    padded, mask = ragged.to_padded(fill=-7)
    assert_close(padded, pad_sequence(ragged.to_list(), batch_first=True, padding_value=-7))
    assert_close(Ragged.from_padded(padded, mask), ragged)
    assert_close(Ragged.from_padded(padded, ragged.lengths), ragged)
    longer, _ = ragged.to_padded(fill=-7, sizes=[20])
    assert_close(longer, torch.nn.functional.pad(padded, (0, 0, 0, 20 - padded.shape[1]), value=-7))
    assert_close(ragged.to_padded(fill=-7, sizes=[2])[0], longer[:, :2])
    if requires_grad:
        assert_close(torch.autograd.grad(padded.sum(), ragged.values)[0], torch.ones_like(ragged.values))


@pytest.mark.parametrize("seed", SEEDS)
def test_packing_round_trips_with_empty_sequences(seed):
    ragged = random_ragged(seed)
    assert_close(Ragged.from_packed(ragged.to_packed(), like=ragged), ragged)
    assert_close(Ragged.from_packed(ragged.to_packed()), ragged.select(ragged.lengths > 0))


def test_packing_agrees_with_pytorch():
    sequences = [torch.randn(length, 2) for length in (2, 5, 1, 3)]
    assert_close(tuple(Ragged.from_list(sequences).to_packed()), tuple(pack_sequence(sequences, enforce_sorted=False)))
    tied = [torch.randn(length) for length in [2, 3, 1] * 20]
    assert_close(Ragged.from_packed(pack_sequence(tied, enforce_sorted=False)).to_list(), tied)
    tied.sort(key=len, reverse=True)
    assert_close(Ragged.from_packed(pack_sequence(tied)).to_list(), tied)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ragged.from_lengths(torch.zeros(3), [1, 1]), "add up to 2, but there are 3"),
        (lambda: Ragged.from_lengths(torch.zeros(3), [3], [1, 2]), "add up to 3, but there are 2"),
        (lambda: Ragged.from_lengths(torch.zeros(3), [4, -1]), "whole numbers from 0"),
        (lambda: Ragged.from_lengths(torch.zeros(3), [1.5, 1.5]), "whole numbers from 0"),
        (lambda: Ragged.from_padded(torch.zeros(2, 3), [1, 4]), "2 lengths from 0 to 3"),
        (lambda: Ragged.from_list([[1.0, 2.0]]).map(torch.sum), "keep the 2 rows"),
    ],
)
def test_inconsistent_lengths_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_sparse_conversions():
    sparse = sparse_sequences()
    dense = torch.tensor([[2.0, 0, 0, 1.75], [0, 0, 0, 0], [0, -1, 0, 0]])
    assert (sparse.batch_size, sparse.lengths.tolist()) == (3, [2, 0, 1])
    assert sparse.to_list() == ROWS
    assert sparse.select([2, 1, 0]).to_list() == ROWS[::-1]
    assert_close(sparse.to_dense(), Ragged.from_lengths(dense, [2, 0, 1]))
    assert_close(sparse.map(torch.neg).to_dense().values, -dense)
    assert_close(Sparse.from_dense(sparse.to_dense()).to_dense(), sparse.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_csr_is_sorted_and_adds_duplicates():
    matrix = sparse_sequences().to_csr()
    assert Sparse.from_csr(matrix).to_list() == [[(0, 2.0), (3, 1.75)], [], [(1, -1.0)]]


def test_containers_survive_pickling_moves_and_precision_casts():
    batch = pickle.loads(pickle.dumps({"x": random_ragged(1, levels=2), "rows": sparse_sequences()}))
    for plugin, dtype in ((DoublePrecision(), torch.float64), (HalfPrecision("bf16-true"), torch.bfloat16)):
        x, rows = move_data_to_device(plugin.convert_input(batch), torch.device("meta")).values()
        assert x.values.dtype == rows.weights.dtype == dtype
        assert all(t.is_meta and t.dtype == torch.int64 for t in (*x.offsets, *rows.offsets, rows.indices))
        assert rows.num_columns == 4
    assert all(field.to("meta", non_blocking=True).lengths.is_meta for field in batch.values())


def test_pad_gives_lengths_and_masks_on_two_levels():
    batch = {"x": Ragged.from_list(NESTED, levels=2), "id": list("abcd")}
    padded = Pad(fill={"x": 9})(batch)
    assert list(batch) == ["x", "id"]
    assert padded["x"][0].tolist() == [[1, 2, 9], [9, 9, 9], [3, 9, 9]]
    assert padded["x_lengths"].tolist() == [[2, 0, 1], [0, 0, 0], [0, 0, 0], [3, 0, 0]]
    assert_close(padded["x_mask"], padded["x"] != 9)
    assert plain(Ragged.from_padded(padded["x"], padded["x_mask"])) == [[[1, 2], [], [3]], [], [], [[4, 5, 6]]]


def test_pad_keeps_frame_labels_out_of_losses_and_leaves_other_fields_ragged():
    ragged = Ragged.from_list([[1], [2, 3]])
    padded = Pad("frame_labels")({"frame_labels": ragged, "other": ragged})
    assert padded["frame_labels"].tolist() == [[1, -100], [2, 3]]
    assert padded["other"] is ragged


def test_pad_refuses_an_unknown_field_and_a_clash_of_names():
    batch = {"x": Ragged.from_list([[1]]), "x_mask": torch.ones(1)}
    with pytest.raises(ValueError, match=r"'y', but the ragged fields are \['x'\]"):
        Pad(["y"])(batch)
    with pytest.raises(ValueError, match="overwrite the field 'x_mask'"):
        Pad()(batch)
