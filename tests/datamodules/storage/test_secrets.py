"""The secrets that reach remote shards are in no file and no message."""

import logging
import pickle
import traceback
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from batchwell.callbacks import ResultsWriter
from batchwell.cli import main
from batchwell.datamodules import BinarizedMNISTDataModule, YouTube8MDataModule
from batchwell.datamodules.storage.credentials import Credentials
from batchwell.models import VideoClassifier
from batchwell.saving.redaction import HIDDEN
from tests.support.helpers import assert_same_batches, quiet_trainer, ready
from tests.support.image_files import publish_mnist, write_mnist
from tests.support.shards import made_up_videos, opened, write_shard
from tests.support.web import serve

PASSWORD = "hunter2"


@pytest.fixture
def web(tmp_path, monkeypatch, waits):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    write_shard(tmp_path / "site/train0.tfrecord", made_up_videos(6, level="video"))
    with serve(tmp_path / "site") as server:
        server.secret = f"amy:{PASSWORD}"
        server.private = server.url.replace("//", f"//{server.secret}@")
        yield server


def files_with_the_password(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def whole_message(error):
    return "".join(traceback.format_exception(error)) + repr(error.__context__)


def test_a_run_writes_and_logs_no_password_and_loads_with_netrc(web, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    data = YouTube8MDataModule(web.private, val_files=f"{web.private}/train*", cache_dir="cache")
    trainer = quiet_trainer(max_steps=1, callbacks=[ResultsWriter()])
    trainer.fit(VideoClassifier(), data)
    trainer.save_checkpoint("model.ckpt")
    assert files_with_the_password(tmp_path) == []
    assert PASSWORD not in caplog.text

    loaded = YouTube8MDataModule.load_from_checkpoint("model.ckpt")
    assert "the environment must give those of data_dir, val_files" in caplog.text
    with pytest.raises(PermissionError, match=r"HTTP 401.*saves no secrets.*netrc"):
        loaded.prepare_data()
    Path("netrc").write_text(f"machine 127.0.0.1 login amy password {PASSWORD}")
    loaded = ready(YouTube8MDataModule.load_from_checkpoint("model.ckpt"), "fit")
    assert_same_batches(loaded.val_dataloader(), data.val_dataloader())


@pytest.mark.parametrize("password", ["n%65w", "n*[e]/w?#", "n@w", ""])
def test_another_password_changes_neither_the_cache_nor_a_resume(web, password):
    before = opened(web.private)
    web.secret = f"amy:{password.replace('%65', 'e')}"
    after = opened(web.url.replace("//", f"//amy:{password}@"))
    assert after.indexes["train"].entry.folder == before.indexes["train"].entry.folder
    assert after.train_dataloader().state_dict() == before.train_dataloader().state_dict()
    assert pickle.loads(pickle.dumps(after.train_dataset))[0]["id"] == "v0"


def test_a_login_goes_to_its_own_host_alone(web, tmp_path):
    Path("netrc").write_text("machine elsewhere login a password b\ndefault login c password d")
    with serve(tmp_path / "site") as other:
        Path("site/train.list").write_text(f"train0.tfrecord\n{other.url}/train0.tfrecord")
        assert len(opened(web.private, train_files="train.list").train_dataset) == 12
    assert other.logins == {""}


def test_each_folder_keeps_its_login_and_other_file_systems_get_it_in_the_url():
    credentials = Credentials()
    for user in "ab":
        assert credentials.strip(f"https://{user}:1@host/{user}/train*") == f"https://host/{user}/train*"
    assert [credentials.account(f"https://host/{user}/train0")[1] for user in "ab"] == ["a:1", "b:1"]
    chained = "simplecache::sftp://a:1@host/b"
    assert credentials.strip(chained) == "simplecache::sftp://a@host/b"
    assert credentials.connection("simplecache::sftp://a@host/b/c", {}) == ("simplecache::sftp://a:1@host/b/c", {})


def test_the_user_may_chain_a_url(web):
    options = {"storage_options": {"cache_storage": "copies"}, "train_files": "train0.tfrecord"}
    assert len(opened(f"simplecache::{web.private}", **options).train_dataset) == 6


@pytest.mark.parametrize("line", ["simplecache::{}/train0.tfrecord", "train0.tfrecord::simplecache"])
def test_a_file_list_may_not_chain_a_url(web, line):
    Path("site/train.list").write_text(line.format(web.private))
    with pytest.raises(ValueError, match=r"line 1, names the chained URL") as caught:
        opened(web.private, train_files="train.list")
    assert PASSWORD not in whole_message(caught.value)


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_signed_url_is_read_and_not_kept(web, tmp_path, is_relative):
    Path("names.csv").write_text("Index,Name\n0,Kite\n")
    web.secret, name = PASSWORD, f"train0.tfrecord?sig={PASSWORD}"
    data = YouTube8MDataModule(
        web.url if is_relative else tmp_path,
        train_files=name if is_relative else f"{web.url}/{name}",
        val_files=None,
        predict_files=None,
        vocabulary=tmp_path / "names.csv",
        cache_dir="cache",
    )
    dataset = ready(data, "fit").train_dataset
    assert dataset[5]["id"] == "v5"
    assert files_with_the_password(tmp_path) == []
    web.faults = {("GET", f"/{name}"): [500] * 4}
    with pytest.raises(OSError, match=r"after 4 tries.*500") as caught:
        dataset[5]
    assert PASSWORD not in whole_message(caught.value)


@pytest.mark.parametrize(
    "options", [{"train_files": "misspelt*"}, {"vocabulary": "none.csv"}, {"train_files": ["train*", "!{}/train*"]}]
)
def test_an_error_quotes_no_password(web, options):
    if isinstance(options.get("train_files"), list):
        options = {"train_files": [each.format(web.private) for each in options["train_files"]]}
    with pytest.raises((ValueError, OSError)) as caught:
        dict(opened(web.private, **options).spec)
    assert PASSWORD not in whole_message(caught.value)


def test_a_mirror_gets_its_password_and_no_message_does(web, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    write_mnist(tmp_path / "site", name="{}-{}-idx{}-ubyte.gz")
    publish_mnist(tmp_path / "site", monkeypatch)
    assert len(ready(BinarizedMNISTDataModule("a", mirrors=[web.private]), "test").test_dataset) == 10
    web.secret = "another"
    with pytest.raises(FileNotFoundError, match=r"HTTP 401.*netrc") as failure:
        BinarizedMNISTDataModule("b", mirrors=[web.private]).prepare_data()
    monkeypatch.setenv("BATCHWELL_TRACEBACK", "1")
    with pytest.raises(OSError, match=r"HTTP 401.*netrc") as caught:
        main(["download", "youtube8m", "got", f"--mirror={web.private}"])
    assert "Downloading http" in caplog.text
    assert PASSWORD not in whole_message(failure.value) + caplog.text + whole_message(caught.value)


def checkpoint_of(data):
    trainer = quiet_trainer(max_steps=1, logger=CSVLogger("logs"), log_every_n_steps=1)
    trainer.fit(VideoClassifier(), data)
    trainer.save_checkpoint("model.ckpt")
    return "model.ckpt"


def test_harmless_storage_options_are_saved_and_joined_with_those_given(web, tmp_path):
    options = {"endpoint_url": web.url, "key": "a", "secret": PASSWORD}
    path = checkpoint_of(YouTube8MDataModule("site", val_files=None, storage_options=options))
    assert files_with_the_password(tmp_path) == []
    assert YouTube8MDataModule.load_from_checkpoint(path).storage.options == {"endpoint_url": web.url}
    loaded = YouTube8MDataModule.load_from_checkpoint(path, storage_options={"key": "b", "secret": "c"})
    assert loaded.storage.options == {"endpoint_url": web.url, "key": "b", "secret": "c"}


class SavesHyperparameters(YouTube8MDataModule):
    def __init__(self, data_dir, password):
        super().__init__(data_dir, val_files=None)
        self.save_hyperparameters()


def test_a_subclass_that_saves_its_hyperparameters_logs_no_secret(web, tmp_path):
    data = SavesHyperparameters(web.private, PASSWORD)
    checkpoint = torch.load(path := checkpoint_of(data))
    assert data.hparams["password"] == PASSWORD
    assert HIDDEN in Path("logs/lightning_logs/version_0/hparams.yaml").read_text()
    assert files_with_the_password(tmp_path / "logs") == []

    torch.save(checkpoint | {data.CHECKPOINT_HYPER_PARAMS_KEY: dict(data.hparams_initial)}, path)
    with pytest.raises(ValueError, match="cannot hold this run's password"):
        SavesHyperparameters.load_from_checkpoint(path)
    assert SavesHyperparameters.load_from_checkpoint(path, password="a").hparams == {
        "data_dir": web.url,
        "password": "a",
    }
