import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from batchwell.datamodules import (
    BinarizedArrayDataModule,
    BinarizedFashionMNISTDataModule,
    BinarizedMNISTDataModule,
    BinarizedOmniglotDataModule,
    StaticMNISTDataModule,
)
from batchwell.testing import check_datamodule
from tests.support.helpers import assert_same_batches, ready
from tests.support.image_files import write_chardata, write_mnist, write_static_mnist

SIZES = {"train": 9, "val": 4, "test": 5}
IMAGES = {part: np.random.default_rng(size).integers(0, 256, (size, 3, 3), np.uint8) for part, size in SIZES.items()}
LABELS = {part: np.arange(size) % 3 for part, size in SIZES.items()}
DEBIAN = Path("/usr/share/datasets")


def from_arrays(**options):
    return BinarizedArrayDataModule(**IMAGES, **{f"{part}_labels": LABELS[part] for part in SIZES}, **options)


def assert_same_data(found):
    found, expected = ready(found), ready(from_arrays())
    for part in SIZES:
        assert_same_batches(found.loader(part), expected.loader(part))


def test_each_split_has_its_own_images_and_labels():
    datamodule = ready(from_arrays(binarization="none"))
    for part in SIZES:
        (batch,) = datamodule.loader(part)
        np.testing.assert_allclose(batch["image"][:, 0] * 255, IMAGES[part][batch["index"]], rtol=1e-6)
        assert batch["label"].tolist() == LABELS[part][batch["index"]].tolist()
    check_datamodule(from_arrays)


@pytest.mark.parametrize(
    "names", [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("X_{}", "Y_{}"), ("{}Data", "{}Targets")]
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_one_archive_holds_all_splits(names, save):
    arrays = {names[0].format(part): IMAGES[part] for part in SIZES}
    save("all.npz", **arrays, **{names[1].format(part): LABELS[part][:, None].astype(np.uint8) for part in SIZES})
    assert_same_data(BinarizedArrayDataModule("all.npz", "all.npz", val="all.npz"))


def test_each_split_has_files_of_its_own():
    np.savez("train.npz", IMAGES["train"], LABELS["train"])
    np.savez("test set.npz", ids=np.arange(5), labels=LABELS["test"].astype(float), pictures=IMAGES["test"])
    np.save("x.npy", IMAGES["val"])
    np.save("y.npy", LABELS["val"])
    assert_same_data(BinarizedArrayDataModule("train.npz", "test set.npz", val="x.npy", val_labels="y.npy"))


def test_one_hot_labels_are_classes_and_notes_are_passed_over():
    notes = {"label_names": ["a", "b", "c"], "meta": {"year": 2020}, "test_fraction": 0.2}
    for part in SIZES:
        np.savez(part, images=IMAGES[part], labels=np.eye(3)[LABELS[part]], **notes)
    assert_same_data(BinarizedArrayDataModule("train.npz", "test.npz", val="val.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": IMAGES["train"], "b": IMAGES["train"]}, r"one array of images, but holds 'a' \(9, 3, 3\), 'b'"),
        ({"x_test": IMAGES["test"]}, "no array for the train split"),
        ({"x": IMAGES["train"], "y": LABELS["test"]}, "9 images but 5 labels"),
        ({"x": IMAGES["train"], "y": np.ones((9, 2))}, "one whole number per image"),
        ({"x": IMAGES["train"], "y": np.full(9, 0.5)}, "one whole number per image"),
        ({"x": IMAGES["train"], "y": LABELS["train"], "targets": LABELS["train"]}, "one array of labels"),
        ({"x": np.array([{}], object)}, "not a complete .npz file"),
        ({"images": IMAGES["train"], "train_labels": np.eye(9)}, "one array of images"),
        ({}, "no array for the train split"),
    ],
)
def test_an_archive_that_is_unclear_is_refused(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        BinarizedArrayDataModule("data.npz").setup("fit")


def test_a_damaged_archive_is_refused():
    np.savez_compressed("data.npz", x=np.arange(4000).reshape(40, 100) % 251)
    whole = Path("data.npz").read_bytes()
    for content in (b"", whole[:-30], whole[:90] + b"damage" + whole[96:]):
        Path("data.npz").write_bytes(content)
        with pytest.raises(ValueError, match=r"not a complete \.npz file"):
            BinarizedArrayDataModule("data.npz").setup("fit")


def test_options_that_clash_are_refused():
    with pytest.raises(ValueError, match="either val or val_size"):
        from_arrays(val_size=2)
    with pytest.raises(ValueError, match="test_labels is given without"):
        BinarizedArrayDataModule(IMAGES["train"], test_labels=LABELS["test"])


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (partial(BinarizedMNISTDataModule, val_size=2), write_mnist),
        (partial(BinarizedFashionMNISTDataModule, val_size=2), write_mnist),
        (partial(BinarizedOmniglotDataModule, val_size=2), write_chardata),
        (StaticMNISTDataModule, write_static_mnist),
    ],
)
def test_other_files_do_not_get_a_benchmarks_name(make, write):
    write(Path("data"))
    assert ready(make("data", download=False)).spec["protocol"]["dataset"] == "unverified images"


@pytest.mark.real_data
@pytest.mark.skipif(not (DEBIAN / "fashion-mnist").exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_and_mnist_are_told_apart(real_data):
    for source in (DEBIAN / "fashion-mnist", real_data / "MNIST"):
        shutil.copytree(source, Path("data", source.name))
    fashion, digits = (
        ready(kind("data", download=False)) for kind in (BinarizedFashionMNISTDataModule, BinarizedMNISTDataModule)
    )
    assert fashion.split_sizes == digits.split_sizes
    assert fashion.train_mean.mean() == pytest.approx(0.286, abs=1e-3)
    for datamodule, name in ((fashion, "Fashion-MNIST"), (digits, "MNIST")):
        assert (datamodule.spec["protocol"]["dataset"], datamodule.spec["protocol"]["benchmark"]) == (name, True)
    assert ready(BinarizedMNISTDataModule("data/fashion-mnist", download=False)).spec["protocol"]["dataset"] != "MNIST"


@pytest.mark.real_data
def test_digits_are_refused_as_fashion(real_data):
    with pytest.raises(ValueError, match="belongs to MNIST"):
        ready(BinarizedFashionMNISTDataModule(real_data / "MNIST", download=False), "test")
