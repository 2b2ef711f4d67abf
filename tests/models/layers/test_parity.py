"""The layers against Paddle's, one test for each case of layers.json.

Each adapter is named after a case's `op`. Those that call PyTorch alone are the calls in the migration table.
"""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy

from batchwell import Ragged
from batchwell.models import SequenceClassifier, layers
from tests.support.helpers import GOLDEN

CASES = json.loads((GOLDEN / "layers.json").read_bytes())
ACTIVATIONS = {
    None: nn.Identity(),
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
    "relu": nn.ReLU(),
    "softmax": nn.Softmax(-1),
}


def ragged(values, offsets):
    return Ragged(values, tuple(map(torch.tensor, offsets)))


def load(linear, weights, bias=None):
    state = {"weight": torch.cat([torch.tensor(weight) for weight in weights]).T}
    linear.load_state_dict(state if bias is None else state | {"bias": torch.tensor(bias)})


def finish(output, grad_out, **leaves):
    values, offsets = output if isinstance(output, Ragged) else (output, ())
    values.backward(torch.tensor(grad_out))
    gradients = {f"grad_{name}": leaf.grad for name, leaf in leaves.items() if leaf is not None}
    return {"out": values, "out_offsets": list(offsets), **gradients}


def sequence_pool(pool_type, x, offsets, grad_out):
    x = torch.tensor(x, requires_grad=True)
    return finish(layers.sequence_pool(ragged(x, offsets), pool_type.lower()), grad_out, x=x)


def sequence_pool_twice(inner, outer, x, offsets):
    return {"out": layers.sequence_pool(layers.sequence_pool(ragged(torch.tensor(x), offsets), inner), outer)}


def sequence_conv(filter_size, context_start, act, x, offsets, filter, bias, grad_out):
    x = torch.tensor(x, requires_grad=True)
    layer = layers.SequenceConv(x.shape[1], len(filter[0]), filter_size, context_start=context_start, bias=bool(bias))
    load(layer.linear, [filter], bias)
    found = finish(layer(ragged(x, offsets)).map(ACTIVATIONS[act]), grad_out, x=x, bias=layer.linear.bias)
    return found | {"grad_filter": layer.linear.weight.grad.T}


def lod_rank_table(level, offsets):
    rows = ragged(torch.arange(offsets[-1][-1]), offsets)
    packed = rows.to_packed()
    return layers.rank_table(rows, level)._asdict() | {
        "batch_sizes": packed.batch_sizes,
        "packed_row_order": packed.data,
    }


def fc(size, num_flatten_dims, act, xs, weights, bias):
    layer = layers.MultiLinear(list(map(len, weights)), size, num_flatten_dims=num_flatten_dims, bias=bool(bias))
    load(layer.linear, weights, bias)
    return {"out": ACTIVATIONS[act](layer(*map(torch.tensor, xs)))}


def static_rnn(step, layout, init_value, x, h0, w_x, w_h, bias):
    assert (step, layout) == ("h = tanh(x_t @ w_x + h @ w_h + bias)", "time, batch, feature")
    cell = layers.MultiLinear([len(w_x), len(w_h)], len(bias))
    load(cell.linear, [w_x, w_h], bias)
    first = torch.tensor(h0) if init_value is None else torch.full((len(x[0]), len(bias)), init_value)
    return {"out": layers.scan(lambda x_t, h: (cell(x_t, h).tanh(),) * 2, torch.tensor(x), first)[0]}


def model(net, emb, f3, f4, w3, w4, b, ids, offsets, label):
    slots = {
        "tokens": {"kind": "index", "dim": len(emb), "levels": 1},
        "label": {"kind": "index", "dim": len(b), "levels": 0},
    }
    spec = {"slots": slots, "fields": {"tokens": {"shape": [None]}}}
    net = SequenceClassifier(embedding_size=len(emb[0]), hidden_size=len(w3), spec=spec)
    net.embedding.load_state_dict({"weight": torch.tensor(emb)})
    load(net.encoders[0].linear, [f3])
    load(net.encoders[1].linear, [f4])
    load(net.output.linear, [w3, w4], b)
    batch = {"tokens": ragged(torch.tensor(ids), offsets), "label": torch.tensor(label)}
    loss = net.loss(batch)
    loss.backward()
    return {"probs": net.predict_step(batch)["probabilities"], "loss": loss, "grad_emb": net.embedding.weight.grad}


def cos_sim(x, y):
    return {"out": F.cosine_similarity(torch.tensor(x).flatten(1), torch.tensor(y).flatten(1))[:, None]}


def cross_entropy(soft_label, probs, label):
    target = torch.tensor(label) if soft_label else torch.tensor(label)[:, 0]
    return {"out": F.cross_entropy(torch.tensor(probs).log(), target, reduction="none")[:, None]}


def accuracy(k, scores, label):
    metric = MulticlassAccuracy(len(scores[0]), top_k=k, average="micro")
    return {"out": metric(torch.tensor(scores), torch.tensor(label)[:, 0])}


def batch_norm(momentum, epsilon, x):
    x = torch.tensor(x)
    layer = nn.BatchNorm2d(x.shape[1], eps=epsilon, momentum=1 - momentum)
    out = layer(x)
    # PyTorch's running variance takes in n / (n - 1) times what Paddle's does, on top of its start at 1.
    n = x[:, 0].numel()
    biased = momentum + (layer.running_var - momentum) * (n - 1) / n
    return {"out": out, "running_mean": layer.running_mean, "running_var": biased}


def pool2d(pool_type, size, stride, padding, x):
    if pool_type == "max":
        return {"out": F.max_pool2d(torch.tensor(x), size, stride, padding)}
    return {"out": F.avg_pool2d(torch.tensor(x), size, stride, padding, count_include_pad=False)}


def dropout(p, is_test, x):
    return {"out": F.dropout(torch.tensor(x), p, training=not is_test) * (1 - p)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    found = globals()[case["op"]](**case["attrs"], **case["inputs"])
    for name, expected in case["expected"].items():
        if name == "out_offsets":
            assert [level.tolist() for level in found[name]] == expected
        else:
            torch.testing.assert_close(found[name], torch.tensor(expected), atol=1e-5, rtol=0, check_dtype=False)
