"""`MaskedBatchNorm` under the tools that look for torch's batch norm."""

import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.optim.swa_utils import update_bn

from batchwell.datamodules import YouTube8MDataModule, write_shards
from batchwell.models import VideoClassifier
from batchwell.models.layers import MaskedBatchNorm
from tests.support.helpers import quiet_trainer, ready


@pytest.fixture
def job():
    rng = np.random.default_rng(0)
    write_shards(
        "poses", ({"id": n, "labels": [n % 3], "pose": rng.normal(n % 3, 1, (2 + n % 5, 8))} for n in range(24))
    )
    torch.manual_seed(0)
    model = VideoClassifier("nextvlad", num_clusters=2, num_groups=2, hidden_sizes=(6, 4), dropout=0)
    return model, YouTube8MDataModule("poses", features=["pose"], num_classes=3, val_files=None, batch_size=12)


def last_norm(model):
    return [layer for layer in model.modules() if isinstance(layer, MaskedBatchNorm)][-1]


def test_without_momentum_the_statistics_are_torchs_of_the_kept_rows():
    ours, stock = MaskedBatchNorm(3, momentum=None), nn.BatchNorm1d(3, momentum=None)
    for num_kept in (1, 5, 1, 3, 7):
        ours(rows := torch.randn(8, 3) + num_kept, torch.arange(8) < num_kept)
        if num_kept > 1:
            stock(rows[:num_kept])
    torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()))
    assert list(ours.state_dict()) == ["weight", "bias", "running_mean", "running_var"]
    assert not any(ours.load_state_dict(dict(ours.state_dict())))  # a plain dict has lost the layer's version


def test_a_frozen_layer_keeps_its_statistics():
    callbacks.BaseFinetuning.freeze(layer := MaskedBatchNorm(3), train_bn=False)
    layer(torch.randn(8, 3) + 5)
    assert layer.running_mean.tolist() == [0, 0, 0]


def test_stochastic_weight_averaging_ends_with_the_statistics_of_the_averaged_weights(job):
    model, data = job
    averaging = callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2)
    quiet_trainer(max_epochs=4, callbacks=[averaging]).fit(model, data)
    data.set_epoch(4)  # the extra one, in which the statistics are taken
    update_bn(data.train_dataloader(), averaged := averaging._average_model)
    torch.testing.assert_close(dict(model.named_buffers()), dict(averaged.named_buffers()))
    assert last_norm(model).momentum == 0.1


@pytest.mark.parametrize("kind", ["WeightAveraging", "EMAWeightAveraging"])
def test_a_running_average_averages_the_statistics_too(job, kind):
    model, data = job
    means = []
    note = callbacks.LambdaCallback(on_train_batch_end=lambda *_: means.append(last_norm(model).running_mean.clone()))
    trainer = quiet_trainer(max_epochs=1, callbacks=[note, getattr(callbacks, kind)()])
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    loaded = VideoClassifier.load_from_checkpoint("model.ckpt", weights_only=True)
    expected = means[0].lerp(means[1], 0.5 if kind == "WeightAveraging" else 0.001)
    torch.testing.assert_close(last_norm(loaded).running_mean, expected)


def test_sync_batchnorm_is_refused_where_it_would_count_padding(job):
    model, data = job
    model.use_spec(ready(data, "fit").spec)
    model.trainer = quiet_trainer(strategy="ddp", sync_batchnorm=True)
    with pytest.raises(ValueError, match="Set sync_batchnorm to false"):
        model.setup("fit")
    model.setup("test")
