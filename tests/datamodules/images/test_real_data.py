"""The published sizes, and anchors that were computed apart from this code."""

import gzip

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from batchwell.datamodules import StaticMNISTDataModule, load_dataset_from_name

pytestmark = pytest.mark.real_data


def independent_pixel_nll(datamodule, num_batches=None):
    images = torch.cat([batch["image"] for batch in datamodule.test_dataloader()][:num_batches])
    return binary_cross_entropy_with_logits(datamodule.train_bias.expand_as(images), images).item() * 784


def test_mnist(real_data):
    datamodule = load_dataset_from_name("MNIST", real_data, download=False)
    assert datamodule.split_sizes == {"train": 59_600, "val": 400, "test": 10_000, "predict": 10_000}
    assert datamodule.spec["protocol"]["benchmark"] is True
    # The original sums in float32, which makes this 0.130658.
    assert datamodule.train_mean.mean() == pytest.approx(0.1306561, abs=1e-7)
    assert (datamodule.train_mean < 0.001).sum() == 227
    assert torch.stack(datamodule.train_bias.aminmax()).tolist() == pytest.approx([-6.90675, 0.18937], abs=1e-4)
    assert independent_pixel_nll(datamodule) == pytest.approx(205.96, abs=0.2)  # three standard errors of the noise


def test_fixed_mnist(real_data):
    datamodule = load_dataset_from_name("BinFixMNIST", real_data, download=False, batch_size=100)
    assert datamodule.split_sizes == {"train": 50_000, "val": 10_000, "test": 10_000, "predict": 10_000}
    assert datamodule.spec["protocol"]["benchmark"] is True
    assert independent_pixel_nll(datamodule) == pytest.approx(205.95, abs=0.01)
    assert independent_pixel_nll(datamodule, 10) == pytest.approx(205.95, abs=5)  # the file's first 1,000 give 255.6


def test_a_respelt_copy_of_another_split_is_still_recognised(real_data, tmp_path):
    valid = gzip.decompress((real_data / "BinaryMNIST" / "binarized_mnist_valid.amat.gz").read_bytes())
    (tmp_path / "binarized_mnist_test.amat").write_bytes(valid.replace(b"\n", b" \r\n"))
    with pytest.raises(ValueError, match="holds the contents of binarized_mnist_valid"):
        StaticMNISTDataModule(tmp_path, download=False).prepare_data()


def test_the_omniglot_stand_in_is_marked(real_data):
    datamodule = load_dataset_from_name("OMNI", real_data / "omniglot-standin", download=False)
    assert datamodule.split_sizes == {"train": 2285, "val": 1345, "test": 1210, "predict": 1210}
    assert datamodule.spec["protocol"]["departures"] == ["chardata.mat is not the published file."]
