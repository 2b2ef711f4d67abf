import io
import shutil

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from batchwell.datamodules import (
    BinarizedArrayDataModule,
    BinarizedMNISTDataModule,
    BinarizedOmniglotDataModule,
    MNISTSampleDataModule,
    StaticMNISTDataModule,
    load_dataset_from_name,
)
from batchwell.models import VAE
from batchwell.transforms import PerExample
from tests.support.helpers import quiet_trainer, ready
from tests.support.image_files import amat_bytes, idx_bytes, save, write_chardata, write_mnist, write_static_mnist


def column(loader, name="image"):
    """A field of every example, in the dataset's order."""
    batches = list(loader)
    return torch.cat([batch[name] for batch in batches])[torch.cat([batch["index"] for batch in batches]).argsort()]


@pytest.mark.parametrize("folder", ["MNIST", "MNIST/raw", "."])
@pytest.mark.parametrize(
    "name", ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte.gz"]
)
def test_mnist_is_found_and_split_at_its_end(tmp_path, monkeypatch, folder, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    parts = write_mnist(tmp_path / "my données [1]" / folder, name=name)
    datamodule = ready(BinarizedMNISTDataModule("~/my données [1]", val_size=4, binarization="none"))
    (train, labels), (test, _) = parts["train"], parts["t10k"]
    for split, images in (("train", train[:26]), ("val", train[26:]), ("test", test)):
        expected = torch.from_numpy(images)[:, None] / 255
        assert torch.equal(column(datamodule.loader(split)), expected)
        assert torch.equal(datamodule.dataset(split)[1]["image"], expected[1])
    assert column(datamodule.val_dataloader(), "label").tolist() == labels[26:].tolist()
    departures = " ".join(datamodule.spec["protocol"]["departures"])
    assert "not the published file" in departures
    assert "another protocol" in departures


def test_statistics_are_of_the_training_split_alone(tmp_path):
    images = write_mnist(tmp_path)["train"][0]
    images[:26, 0, 0], images[:26, 0, 1] = 0, 255
    save(tmp_path / "train-images-idx3-ubyte", idx_bytes(images))
    datamodule = load_dataset_from_name("MNIST", tmp_path, val_size=4)
    mean = images[:26].mean(axis=0)[None] / 255
    np.testing.assert_allclose(datamodule.train_mean, mean, atol=1e-7)
    clipped = mean.clip(0.001, 0.999)
    np.testing.assert_allclose(datamodule.train_bias, np.log(clipped / (1 - clipped)), atol=1e-5)
    assert datamodule.data_dim == 784
    assert datamodule.split_sizes == {"train": 26, "val": 4, "test": 10, "predict": 10}
    with pytest.raises(ValueError, match="MNIST, BinFixMNIST, OMNI"):
        load_dataset_from_name("mnist")


def test_a_view_in_place_of_the_training_split_has_its_own_mean():
    images = np.random.default_rng(0).random((9, 2, 2), np.float32)
    datamodule = ready(BinarizedArrayDataModule(images, val_size=2))
    datamodule.datasets["train"] = datamodule.train_dataset.select([5, 1])
    np.testing.assert_allclose(datamodule.train_mean[0], images[[5, 1]].mean(axis=0), rtol=1e-6)
    assert column(datamodule.train_dataloader()).shape == (2, 1, 2, 2)


@pytest.mark.parametrize(("hook", "successor"), [("columns", "open_part"), ("departures", "describe")])
def test_an_override_of_a_hook_that_is_gone_is_refused(hook, successor):
    with pytest.raises(TypeError, match=f"defines {hook}.*Use {successor}"):
        type("Old", (BinarizedMNISTDataModule,), {hook: lambda self: None})


def test_training_noise_is_fresh_and_evaluation_noise_is_fixed(tmp_path):
    write_mnist(tmp_path)
    one = ready(BinarizedMNISTDataModule(tmp_path, val_size=4, seed=1))
    other = ready(BinarizedMNISTDataModule(tmp_path, val_size=4, seed=2, batch_size=3, transforms=[dict.copy]))
    first = column(one.train_dataloader())
    assert first.dtype == torch.float32
    assert first.unique().tolist() == [0, 1]
    assert not torch.equal(first, column(one.train_dataloader()))
    for split in ("val", "test"):
        assert torch.equal(column(one.loader(split)), column(other.loader(split)))


def test_a_torchvision_step_sees_grey_images_and_the_result_is_binary(tmp_path):
    write_mnist(tmp_path)
    datamodule = ready(BinarizedMNISTDataModule(tmp_path, val_size=4, transforms=[PerExample(v2.Resize(14))]))
    assert column(datamodule.test_dataloader()).unique().tolist() == [0, 1]
    assert datamodule.data_dim == 196
    assert VAE(spec=datamodule.spec).sample(2).shape == (2, 1, 14, 14)


def test_val_size_zero_trains_on_everything(tmp_path):
    write_mnist(tmp_path)
    datamodule, trainer = BinarizedMNISTDataModule(tmp_path, val_size=0), quiet_trainer(max_epochs=1)
    trainer.fit(VAE(hidden_sizes=[4]), datamodule)
    assert (datamodule.split_sizes, trainer.global_step, trainer.limit_val_batches) == ({"train": 30}, 2, 1.0)


@pytest.mark.parametrize("val_size", [-1, 30, 31, 0.5, None])
def test_an_impossible_val_size_is_refused(tmp_path, val_size):
    write_mnist(tmp_path)
    with pytest.raises(ValueError, match="val_size"):
        ready(BinarizedMNISTDataModule(tmp_path, val_size=val_size))


def test_a_stage_needs_only_its_own_files(tmp_path):
    write_mnist(tmp_path)
    for path in tmp_path.glob("train-*"):
        path.unlink()
    datamodule = ready(BinarizedMNISTDataModule(tmp_path, download=False), "test")
    assert len(datamodule.test_dataset) == 10
    with pytest.raises(FileNotFoundError, match="train-images-idx3-ubyte"):
        datamodule.setup("fit")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:9], "truncated"),
        (lambda content: content + b"\0", "too long"),
        (lambda content: idx_bytes(np.zeros(30)), "magic number 2049"),
        (lambda content: b"\x1f\x8b\x08\0" + content, r"end its name in \.gz"),
        (lambda content: content[:4] + b"\xff" * 12, "claims the shape"),
        (lambda content: idx_bytes(np.zeros((29, 28, 28))), "29 images but 30"),
    ],
)
def test_a_bad_idx_file_is_refused(tmp_path, damage, message):
    write_mnist(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ready(BinarizedMNISTDataModule(tmp_path, val_size=4))


def savetxt(images):
    np.savetxt(buffer := io.BytesIO(), images.reshape(len(images), -1), delimiter="\t")
    return buffer.getvalue()


@pytest.mark.parametrize(
    "spell",
    [
        amat_bytes,
        lambda images: amat_bytes(images, " \r\n"),
        lambda images: b"\xef\xbb\xbf" + amat_bytes(images, "\n\n"),
        lambda images: amat_bytes(images).rstrip(),
        savetxt,
    ],
)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_fixed_mnist_reads_the_same_however_it_is_spelt(tmp_path, spell, suffix):
    parts = write_static_mnist(tmp_path / "BinaryMNIST", spell, suffix)
    datamodule = load_dataset_from_name("BinFixMNIST", tmp_path)
    for split, images in zip(("train", "val", "test"), parts.values(), strict=True):
        assert torch.equal(column(datamodule.loader(split)), torch.from_numpy(images)[:, None].float())
    orders = [next(iter(datamodule.test_dataloader()))["index"].tolist() for _ in range(2)]
    assert orders[0] == orders[1] != sorted(orders[0])
    assert datamodule.spec["protocol"]["binarization"] == "fixed"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-100], "line 12 has 734 values"),
        (lambda text: text[:1572] + b"2" + text[1573:], "line 2, value 3 is '2'"),
        (lambda text: b"0.5" + text[1:], "line 1, value 1 is '0.5'"),
        (lambda text: b"", "no image"),
    ],
)
def test_a_bad_amat_file_is_refused(tmp_path, damage, message):
    write_static_mnist(tmp_path)
    path = tmp_path / "binarized_mnist_train.amat"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"binarized_mnist_train.amat.*{message}"):
        ready(StaticMNISTDataModule(tmp_path))


def test_parsed_text_is_cached_until_the_file_changes(tmp_path):
    def cached_arrays():
        ready(StaticMNISTDataModule(tmp_path, cache_dir="cache"))
        return {path: path.stat().st_ctime_ns for path in (tmp_path / "cache").rglob("*.npy")}

    parts = write_static_mnist(tmp_path)
    assert cached_arrays() == cached_arrays() != {}
    save(tmp_path / "binarized_mnist_train.amat", amat_bytes(parts["train"][:3]))
    assert len(ready(StaticMNISTDataModule(tmp_path, cache_dir="cache")).train_dataset) == 3


def test_omniglot_stands_upright_in_the_published_split(tmp_path):
    parts = write_chardata(tmp_path / "OMNIGLOT", train=24_345)
    datamodule = load_dataset_from_name("OMNI", tmp_path)
    assert datamodule.split_sizes == {"train": 23_000, "val": 1345, "test": 10, "predict": 10}
    first = [datamodule.train_dataset[i] for i in range(5)]
    last = [datamodule.val_dataset[i] for i in range(-5, 0)]
    for example, row in zip(
        first + last, [17795, 4791, 14296, 974, 5953, 15377, 21602, 17730, 15725, 19966], strict=True
    ):
        assert np.array_equal(example["image"][0], parts["train"][row])
        assert (example["alphabet"], example["character"]) == (row % 50, row // 50 + 1)
    assert np.array_equal(datamodule.test_dataset[3]["image"][0], parts["test"][3])
    shutil.rmtree(tmp_path / "OMNIGLOT")


def test_a_truncated_chardata_is_refused(tmp_path):
    write_chardata(tmp_path)
    (tmp_path / "chardata.mat").write_bytes((tmp_path / "chardata.mat").read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"chardata\.mat is truncated"):
        ready(BinarizedOmniglotDataModule(tmp_path))


def test_the_sample_is_balanced_in_every_split_and_prefix():
    datamodule = ready(MNISTSampleDataModule(batch_size=50))
    assert datamodule.split_sizes == {"train": 4300, "val": 200, "test": 500, "predict": 500}
    for split in ("train", "val", "test"):
        assert len(column(datamodule.loader(split), "label").bincount().unique()) == 1
    assert next(iter(datamodule.test_dataloader()))["label"].bincount().tolist() == [5] * 10
    assert datamodule.spec["protocol"]["benchmark"] is False


@pytest.mark.parametrize(
    "convert",
    [np.asarray, torch.from_numpy, lambda a: a.astype(np.int64), lambda a: a / 255, lambda a: np.asfortranarray(a)],
)
def test_own_arrays_and_files_of_any_type_give_the_same_batches(tmp_path, convert):
    images = np.random.default_rng(0).integers(0, 256, (20, 5, 7), np.uint8)
    np.save(tmp_path / "test.npy", convert(images))
    expected = ready(BinarizedArrayDataModule(images, images, val_size=3, shuffle_seed=1))
    found = ready(BinarizedArrayDataModule(convert(images), tmp_path / "test.npy", val_size=3, shuffle_seed=1))
    for split in ("train", "val", "test"):
        assert torch.equal(column(found.loader(split)), column(expected.loader(split)))
    assert found.spec["fields"]["image"]["shape"] == [1, 5, 7]


def test_integers_of_zero_and_one_are_binary_images():
    images = np.eye(4, dtype=np.uint8)
    assert np.array_equal(column(ready(BinarizedArrayDataModule(images)).train_dataloader()), images)


@pytest.mark.parametrize(
    "images",
    [np.full((3, 4), 255.0), np.full((3, 4), np.nan), -np.ones((3, 4)), np.ones(3), np.ones((0, 4)), np.array([[{}]])],
)
def test_arrays_that_are_no_grey_images_are_refused(tmp_path, images):
    np.save(tmp_path / "train.npy", images)
    with pytest.raises(ValueError, match=r"train\.npy"):
        ready(BinarizedArrayDataModule(tmp_path / "train.npy"))
