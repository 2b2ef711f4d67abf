"""Each layer against a loop over the sequences, in values and gradients."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from batchwell import Ragged
from batchwell.models.layers import (
    MultiLinear,
    SequenceConv,
    SequenceLSTM,
    SequencePool,
    SparseLinear,
    rank_table,
    scan,
    sequence_pool,
    sequence_softmax,
)
from batchwell.transforms import Collate
from tests.support.samples import DIM, SEEDS, TWELVE_SLOTS, random_ragged, random_samples

POOLS = {
    "sum": lambda rows: rows.sum(0),
    "average": lambda rows: rows.mean(0),
    "sqrt": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "max": lambda rows: rows.max(0).values,
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
}


@pytest.fixture(params=[(seed, 1 + seed % 2) for seed in SEEDS] + [(0, 2)], ids=str)
def x(request):
    seed, levels = request.param
    return random_ragged(seed, levels=levels, dtype=torch.float64).map(torch.Tensor.requires_grad_)


def innermost(x):
    return x.values.split(x.offsets[-1].diff().tolist())


def whole_examples(x):
    return [part if torch.is_tensor(part) else torch.cat([x.values[:0], *part]) for part in x.to_list()]


def assert_same_with_gradients(found, expected, leaves):
    assert_close(found, expected)
    weights = torch.randn_like(found)
    ours = torch.autograd.grad(found, leaves, weights, retain_graph=True)  # raises if a leaf is left out, as DDP would
    if expected.requires_grad:
        assert_close(ours, torch.autograd.grad(expected, leaves, weights, retain_graph=True, materialize_grads=True))
    else:
        assert not any(gradient.any() for gradient in ours)


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize(("level", "split"), [(-1, innermost), (0, whole_examples)])
def test_pooling(x, mode, level, split):
    found = SequencePool(mode, level=level)(x)
    if level == -1 and len(x.offsets) == 2:
        assert_close(found.offsets, x.offsets[:1])
        found = found.values
    expected = torch.stack([POOLS[mode](rows) if len(rows) else rows.sum(0) for rows in split(x)])
    assert_same_with_gradients(found, expected, [x.values])


def test_max_passes_on_nan_and_infinity():
    x = Ragged.from_list([[1, torch.nan, 2], [-torch.inf], [], [-3.0, -2]])
    assert_close(sequence_pool(x, "max"), torch.tensor([torch.nan, -torch.inf, 0, -2]), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_narrow_types_are_summed_exactly(dtype):
    ones = Ragged.from_lengths(torch.ones(1000, dtype=dtype), [1000])
    assert [sequence_pool(ones, mode).item() for mode in ("sum", "average", "max")] == [1000, 1, 1]


@pytest.mark.parametrize(("level", "split"), [(-1, innermost), (0, whole_examples)])
def test_softmax(x, level, split):
    found = sequence_softmax(x.map(lambda values: values - 1000), level=level)
    assert_same_with_gradients(found.values, torch.cat([rows.softmax(0) for rows in split(x)]), [x.values])


@pytest.mark.parametrize(("window", "start"), [(1, None), (3, None), (4, None), (3, -2), (2, 3), (2, -9)])
def test_convolution(x, window, start):
    layer = SequenceConv(3, 2, window, context_start=start).double()
    start = -(window // 2) if start is None else start
    kernel = layer.linear.weight.view(2, window, 3).transpose(1, 2)
    expected = [
        nn.functional.conv1d(rows.T, kernel, layer.linear.bias, padding=10).T[10 + start :][: len(rows)]
        for rows in innermost(x)
        if len(rows)
    ]
    expected = torch.cat([torch.zeros(0, 2).double(), *expected])
    assert_same_with_gradients(layer(x).values, expected, [x.values, *layer.parameters()])


def check_lstm(x, bidirectional):
    layer = SequenceLSTM(3, 2, num_layers=2, bidirectional=bidirectional).to(x.values.dtype)
    empty = x.values.new_zeros(0, layer.output_size), [x.values.new_zeros(layer.output_size // 2 * 2, 2)]
    runs = [layer.lstm(rows) if len(rows) else empty for rows in innermost(x)]
    found, leaves = layer(x), [x.values, *layer.parameters()]
    assert_same_with_gradients(found.values, torch.cat([outputs for outputs, _ in runs]), leaves)
    assert_close(layer.final_states(found), torch.stack([state[0].view(2, -1)[1] for _, state in runs]))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_lstm(x, bidirectional):
    check_lstm(x, bidirectional)


@pytest.mark.parametrize("lengths", [[3, 0, 4, 2], [1, 0] * 10 + [30]], ids=["padded", "packed"])
def test_lstm_in_float32_on_even_and_uneven_lengths(lengths):
    check_lstm(Ragged.from_lengths(torch.randn(sum(lengths), 3, requires_grad=True), lengths), bidirectional=True)


def test_lstm_drops_out_in_training_only_and_runs_under_autocast():
    layer, x = SequenceLSTM(3, 8, num_layers=2, dropout=0.5), random_ragged(1)
    assert not torch.equal(layer(x).values, layer(x).values)
    expected = layer.eval()(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x), expected)


def test_scan_with_several_inputs_memories_and_outputs(x):
    cell = nn.GRUCell(3, 2).double()
    count = len(x.offsets[-1]) - 1
    first = {"state": torch.randn(count, 2).double().requires_grad_(), "total": torch.zeros(count, 3).double()}

    def step(inputs, memories):
        state, total = cell(inputs[0], memories["state"]), memories["total"] + inputs[1]
        return (state, total), {"state": state, "total": total}

    (states, totals), last = scan(step, (x, x.map(torch.cos)), first)
    expected_states, expected_last = [first["state"][:0]], []
    for rows, state in zip(innermost(x), first["state"], strict=True):
        for row in rows:
            state = cell(row, state)
            expected_states.append(state[None])
        expected_last.append(state)
    leaves = [x.values, first["state"], *cell.parameters()]
    found, expected = (
        torch.cat([states.values, last["state"]]),
        torch.cat([*expected_states, torch.stack(expected_last)]),
    )
    assert_same_with_gradients(found, expected, leaves)
    assert_close(totals, Ragged(torch.cat([rows.cos().cumsum(0) for rows in innermost(x)]), x.offsets))


def test_scan_over_fixed_lengths_equals_rnn():
    rnn, cell, x = nn.RNN(3, 2), nn.RNNCell(3, 2), torch.randn(5, 4, 3, requires_grad=True)
    cell.load_state_dict({name.removesuffix("_l0"): weight for name, weight in rnn.state_dict().items()})
    outputs, last = scan(lambda row, state: (cell(row, state),) * 2, x, torch.zeros(4, 2))
    assert_same_with_gradients(outputs, rnn(x)[0], [x])
    assert_close(last, rnn(x)[1][0])
    assert_close(scan(lambda row, _: (row * 2, ()), x, ()), (x * 2, ()))


def test_rank_table(x):
    for level, offsets in enumerate(x.offsets):
        ranked = sorted(enumerate(offsets.diff().tolist()), key=lambda pair: -pair[1])
        assert list(zip(*(column.tolist() for column in rank_table(x, level)), strict=True)) == ranked


def test_multi_linear(x):
    layer = MultiLinear([3, 1], 2).double()
    found = layer(x, x.map(lambda values: values[:, 0].sin()))
    wide, narrow = layer.linear.weight.T.split([3, 1])
    expected = x.values @ wide + x.values[:, :1].sin() @ narrow + layer.linear.bias
    assert_close(found.offsets, x.offsets)
    assert_same_with_gradients(found.values, expected, [x.values, *layer.parameters()])


@pytest.mark.parametrize("name", [name for name in TWELVE_SLOTS if "sparse" in name])
@pytest.mark.parametrize("seed", SEEDS)
def test_sparse_linear(name, seed):
    rows, layer = Collate(TWELVE_SLOTS)(random_samples(seed, 1 + seed))[name], SparseLinear(DIM, 2)
    found, dense = layer(rows), rows.to_dense()
    if rows.offsets:
        assert_close(found.offsets, rows.offsets)
        found, dense = found.values, dense.values
    assert_same_with_gradients(found, dense @ layer.weight + layer.bias, list(layer.parameters()))


A, B = Ragged.from_lengths(torch.ones(3, 2), [1, 2]), Ragged.from_lengths(torch.ones(3, 2), [2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SequencePool("avg"), "average.*but got 'avg'"),
        (lambda: sequence_pool(A, "sum", level=1), "no level 1"),
        (lambda: sequence_pool(A.values, "sum"), "Ragged.*pad=False"),
        (lambda: SequenceConv(3, 1)(A), r"\[N, 3\], got \[3, 2\]"),
        (lambda: SequenceLSTM(3, 1)(A), r"\[N, 3\], got \[3, 2\]"),
        (lambda: MultiLinear([2, 2], 1)(A, B), "same lengths"),
        (lambda: MultiLinear([2, 2], 1)(A, A.values), "all be tensors"),
        (lambda: MultiLinear([1, 3], 1)(A, A), r"widths \[1, 3\]"),
        (lambda: scan(lambda x, m: (x, m), (A, B), ()), "same lengths"),
        (lambda: scan(lambda x, m: (x, m), A, torch.ones(3)), "each of 2 sequences"),
        (lambda: scan(lambda x, m: (x.sum(), m), A, ()), "step's outputs"),
        (lambda: scan(lambda x, m: x, A, ()), "must return the pair"),
        (lambda: scan(lambda x, m: (x, m), (torch.ones(2, 1), torch.ones(3, 1)), ()), "of one T"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
