"""Layers on other devices. `meta` tensors have no values, so code that runs on them never waits for any."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from batchwell.datamodules import SlotDataModule
from batchwell.models import SequenceClassifier, layers
from batchwell.transforms import Collate, Pad
from tests.support.helpers import quiet_trainer
from tests.support.samples import DIM, SENTENCE_SLOTS, TWELVE_SLOTS, random_samples, sentences


class Call(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, batch):
        return self.function(batch, *self.parts)


def on(name, layer):
    return Call(lambda batch, layer: layer(batch[name]), layer)


def classifier(encoder, name):
    slots = {name: TWELVE_SLOTS[name], "index0": TWELVE_SLOTS["index0"]}
    data = SlotDataModule(slots, train=random_samples(0, 2))
    data.setup("fit")
    return SequenceClassifier(encoder, input_slot=name, label_slot="index0", spec=data.spec)


def run_scan(batch, cell):
    return layers.scan(lambda x, h: (cell(x, h).tanh(),) * 2, batch["dense1"], batch["dense0"])


NEVER_WAIT = {
    **{
        f"pool-{mode}": lambda mode=mode: on("dense2", layers.SequencePool(mode))
        for mode in ("sum", "average", "sqrt", "max", "first", "last")
    },
    "pool-outer": lambda: on("dense2", layers.SequencePool("max", level=0)),
    "softmax": lambda: Call(lambda batch: layers.sequence_softmax(batch["dense1"])),
    "conv": lambda: on("dense2", layers.SequenceConv(DIM, 4, 4)),
    "rank": lambda: Call(lambda batch: layers.rank_table(batch["dense1"])),
    "multi": lambda: Call(lambda batch, f: f(batch["dense1"], batch["copy"]), layers.MultiLinear([DIM, DIM], 2)),
    "sparse": lambda: on("sparse_float1", layers.SparseLinear(DIM, 3)),
    "binary": lambda: on("sparse_binary0", layers.SparseLinear(DIM, 3)),
    "fixed-scan": lambda: Call(
        lambda b: layers.scan(lambda x, h: (x + h,) * 2, b["dense0"].expand(3, -1, -1), b["dense0"])
    ),
    **{f"conv-{name}": lambda name=name: classifier("conv", name) for name in ("index1", "dense2", "sparse_float1")},
}
WAIT_ONCE = {
    "lstm": lambda: on("dense2", layers.SequenceLSTM(DIM, 4, num_layers=2, bidirectional=True)),
    "scan": lambda: Call(run_scan, layers.MultiLinear([DIM, DIM], DIM)),
    "lstm-index1": lambda: classifier("lstm", "index1"),
}
EVERY_LAYER = NEVER_WAIT | WAIT_ONCE


def batch_on(device):
    batch = Collate(TWELVE_SLOTS)(random_samples(1, 16))
    batch["copy"] = tree_map_only(torch.Tensor, torch.clone, batch["dense1"])
    return tree_map_only(torch.Tensor, lambda t: t.to(device).requires_grad_(t.is_floating_point()), batch)


def outputs_and_gradients(module, batch):
    outputs = tree_leaves(module(batch))
    if differentiable := [output for output in outputs if output.requires_grad]:
        sum(output.sin().sum() for output in differentiable).backward()
    leaves = [leaf for leaf in [*tree_leaves(batch), *module.parameters()] if torch.is_tensor(leaf)]
    return outputs + [leaf.grad for leaf in leaves if leaf.grad is not None]


@contextmanager
def counting_waits():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_always = torch.is_warn_always_enabled()
        torch.set_warn_always(True)  # or an earlier test might have used up a warning that comes only once
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.set_warn_always(warn_always)
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]


@pytest.mark.parametrize("name", NEVER_WAIT)
def test_layer_reads_no_value_on_the_host(name):
    module = NEVER_WAIT[name]()
    expected = tree_leaves(module(batch_on("cpu")))
    found = tree_leaves(module.to("meta")(batch_on("meta")))
    assert [(t.shape, t.dtype, t.is_meta) for t in found] == [(t.shape, t.dtype, True) for t in expected]


def test_pad_sized_on_the_host_reads_no_value_on_the_device():
    found, expected = Pad().sized_for(batch_on("cpu"))(batch_on("meta")), Pad()(batch_on("cpu"))
    for name in ("index1", "dense2", "dense2_lengths", "dense2_mask"):
        assert found[name].shape == expected[name].shape


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_LAYER)
def test_gpu_agrees_with_cpu(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = EVERY_LAYER[name]()
    found = outputs_and_gradients(copy.deepcopy(module).cuda(), batch_on("cuda"))
    assert_close(found, outputs_and_gradients(module, batch_on("cpu")), check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_LAYER)
def test_gpu_layer_waits_only_for_lengths(name):
    module, batch = EVERY_LAYER[name]().cuda(), batch_on("cuda")
    module(batch_on("cuda"))  # libraries may wait while they start up
    with counting_waits() as waits:
        module(batch)
    assert len(waits) == (name in WAIT_ONCE), waits


@pytest.mark.gpu
def test_gpu_padding_agrees_and_does_not_wait():
    host, batch = batch_on("cpu"), batch_on("cuda")
    with counting_waits() as waits:
        found = Pad().sized_for(host)(batch)
    assert not waits
    assert_close(found, Pad()(host), check_device=False)


@pytest.mark.gpu
def test_gpu_stock_loader_pins_every_tensor():
    (batch,) = DataLoader(random_samples(1, 16), batch_size=16, collate_fn=Collate(TWELVE_SLOTS), pin_memory=True)
    assert all(leaf.is_pinned() for leaf in tree_leaves(batch) if torch.is_tensor(leaf))
    for name in ("dense2", "sparse_float2"):
        assert_close(batch[name].to("cuda").select([3, 1]), batch[name].select([3, 1]), check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("encoder", ["conv", "lstm"])
def test_gpu_classifier_learns(encoder, precision):
    data = SlotDataModule(SENTENCE_SLOTS, train=sentences(600), test=sentences(100, seed=1), batch_size=20)
    model = SequenceClassifier(encoder, learning_rate=0.01)
    trainer = quiet_trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=3, limit_val_batches=0)
    trainer.fit(model, data)
    assert trainer.test(model, data, verbose=False)[0]["test/accuracy"] > 0.95
