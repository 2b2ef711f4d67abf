"""What is scored is the data as it is now, and its overlap with training is seen."""

import os
import random
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from torch.utils.data import Subset

from batchwell.callbacks import ResultsWriter
from batchwell.datamodules import BinarizedArrayDataModule, SlotDataModule, SpeechDataModule
from batchwell.datamodules.loading.keys import row_keys
from batchwell.datamodules.slots import collated as sources
from batchwell.datamodules.speech.sound_file import open_sound
from batchwell.models import SequenceClassifier
from batchwell.transforms import Slot
from tests.support.commands import results
from tests.support.helpers import quiet_trainer, ready
from tests.support.jobs import assert_carries_on, train
from tests.support.speech_files import write_speech

SLOTS = {"tokens": Slot("index", 1000, levels=1), "label": Slot("index", 2)}
IS_RANDOM = pytest.mark.filterwarnings("ignore:The .* dataset gives other values")


def examples(size):
    return [{"tokens": [n, n], "label": n % 2} for n in range(size)]


def served(datamodule, field):
    return [value for batch in ready(datamodule, "test").test_dataloader() for value in batch[field].tolist()]


def replace_unseen(path, write):
    """Gives a file other contents of the same size and modification time."""
    before = Path(path).stat()
    time.sleep(0.02)  # the change time has the resolution of the kernel's clock tick
    write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path(path).stat().st_size == before.st_size


def test_a_replaced_table_is_read_anew():
    Path("t.csv").write_text("tokens,label\n1,0\n2,0\n")
    datamodule = SlotDataModule(SLOTS, test="t.csv")
    assert served(datamodule, "label") == [0, 0]
    replace_unseen("t.csv", lambda path: Path(path).write_text("tokens,label\n1,1\n2,0\n"))
    assert served(datamodule, "label") == served(SlotDataModule(SLOTS, test="t.csv"), "label") == [1, 0]


def test_a_replaced_file_of_labels_is_read_anew():
    np.save("labels.npy", [0, 0])
    datamodule = BinarizedArrayDataModule(test=np.zeros((2, 4)), test_labels="labels.npy")
    assert served(datamodule, "label") == [0, 0]
    replace_unseen("labels.npy", lambda path: np.save(path, [0, 1]))
    assert served(datamodule, "label") == [0, 1]


def test_replaced_audio_is_read_anew():
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
    soundfile.write("a.wav", samples, 16_000, "FLOAT")
    make = partial(SpeechDataModule, test=[{"audio": "a.wav", "text": "a"}], normalize=False, phones=["a"])
    before = served(datamodule := make(), "features")
    replace_unseen("a.wav", lambda path: soundfile.write(path, samples[::-1] * 32768, 16_000, "FLOAT"))
    assert served(datamodule, "features") == served(make(cache_dir="empty"), "features") != before
    with open_sound(str(Path("a.wav").absolute())) as sound:
        assert sound.gain == 1 / 32768


def test_a_copy_has_the_same_fingerprint():
    Path("t.csv").write_text("tokens,label\n1,0\n2,0\n")
    datasets = [
        ready(SlotDataModule(SLOTS, train=path)).train_dataset for path in ("t.csv", shutil.copy("t.csv", "u.csv"))
    ]
    assert datasets[0].fingerprint == datasets[1].fingerprint


@pytest.mark.parametrize("kind", ["frame", "series", "list", "dataset"])
def test_examples_that_are_edited_in_place_are_served_as_they_are_now(kind):
    rows = [{"text": "a", "label": "no"} for _ in range(100)]
    given = {"frame": pd.DataFrame(rows), "series": pd.Series(rows), "list": rows, "dataset": Subset(rows, range(100))}
    slots = {"text": Slot("text", split="words"), "label": Slot("category", vocabulary=["no", "yes"])}
    datamodule = SlotDataModule(slots, train=rows[:1], test=given[kind])
    assert sum(served(datamodule, "label")) == 0
    given["frame"].loc[3, "label"] = "yes"
    given["series"].at[3] = rows[3] = {"text": "a", "label": "yes"}
    assert np.flatnonzero(served(datamodule, "label")).tolist() == [3]


@pytest.mark.parametrize("in_file", [None, "test", "test_labels"])
def test_arrays_that_are_edited_in_place_are_served_as_they_are_now(in_file):
    arrays = {"test": np.zeros((3, 1)), "test_labels": np.zeros(3, int)}
    np.save("stored.npy", arrays[in_file or "test"])
    datamodule = BinarizedArrayDataModule(**arrays | ({in_file: "stored.npy"} if in_file else {}))
    opened = ready(datamodule, "test").test_dataset
    assert ready(datamodule, "test").test_dataset is opened
    for option, field in {"test": "image", "test_labels": "label"}.items():
        arrays[option][1] = 1
        assert np.ravel(served(datamodule, field)).tolist() == [0, option != in_file, 0]


def test_recordings_that_are_edited_in_place_are_served_as_they_are_now():
    first, second, third = write_speech(["a", "a", "b"])
    datamodule = SpeechDataModule(test=(listed := [first, second]), phones=["a", "b"], normalize=False)
    assert served(datamodule, "phonemes") == [[0], [0]]
    listed[1] = second | {"text": "b"}
    listed.append(third)
    assert sorted(served(datamodule, "phonemes")) == [[0], [1], [1]]


@pytest.mark.parametrize("wrap", [list, pd.DataFrame, lambda rows: Subset(rows, range(len(rows)))])
def test_a_resume_notices_one_edited_example_unless_its_checkpoint_is_older_than_the_digest(tmp_path, wrap):
    def job():
        return SequenceClassifier(), SlotDataModule(SLOTS, train=wrap(rows), batch_size=10)

    rows = examples(40)
    whole = train(job, save_in=tmp_path, max_epochs=2)
    resume = partial(train, job, resume=whole.checkpoints["e1b1"], max_epochs=2)
    assert_carries_on(resume(), whole, "e1b1")
    rows[3]["label"] = 0
    with pytest.raises(ValueError, match="the examples' digest was"):
        resume()
    rows[3]["label"] = 1
    checkpoint = torch.load(whole.checkpoints["e1b1"], weights_only=True)
    for state in (
        checkpoint["SlotDataModule"]["loader"],
        *checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"],
    ):
        state["data settings"].pop("the examples' digest", None)
    torch.save(checkpoint, whole.checkpoints["e1b1"])
    assert_carries_on(resume(), whole, "e1b1")


class Noisy:
    """Draws from every global generator."""

    def __len__(self):
        return 200

    def __getitem__(self, n):
        drawn = [random.randrange(1000), np.random.randint(1000), torch.randint(1000, ()).item()]  # noqa: NPY002
        return {"tokens": [n, *drawn], "label": n % 2}


@IS_RANDOM
@pytest.mark.parametrize("whole", [examples(200), Noisy()], ids=["plain", "augmented"])
@pytest.mark.parametrize(("first", "count"), [(70, 30), (100, 0)])
def test_overlap_between_map_style_datasets_is_a_departure(whole, first, count, caplog):
    datamodule = SlotDataModule(SLOTS, train=Subset(whole, range(100)), test=Subset(whole, range(first, first + 50)))
    model, trainer = SequenceClassifier(), quiet_trainer(max_epochs=1, callbacks=[ResultsWriter()])
    trainer.fit(model, datamodule)
    trainer.test(model, datamodule, verbose=False)
    found = [each for each in results(".")["protocols"]["test"]["departures"] if "trained on" in each]
    assert found == (["The model was trained on at least 30 of the 50 examples that are scored."] if count else [])
    assert ("Training shares 30 of the 50 examples of the test split" in caplog.text) == bool(count)


@IS_RANDOM
def test_taking_keys_leaves_the_global_generators_alone():
    def draws(take_keys):
        datamodule = ready(SlotDataModule(SLOTS, train=Noisy()))
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
        if take_keys:
            assert len(datamodule.example_keys("train")) == 200
        return Noisy()[0]

    assert draws(take_keys=True) == draws(take_keys=False)


@pytest.mark.parametrize(("limit", "value", "size"), [("EXAMPLES", 100, 100), ("BYTES", 1, 512)])
def test_a_large_training_set_is_read_once_and_in_part(monkeypatch, caplog, limit, value, size):
    class Counted(Subset):
        def __getitems__(self, numbers):
            reads.extend(numbers)
            return super().__getitems__(numbers)

    monkeypatch.setattr(sources, f"_MAX_SAMPLE_{limit}", value)
    rows, reads = examples(1000), []
    datamodule = ready(SlotDataModule(SLOTS, train=Counted(rows, range(1000)), val=rows[500:]), "fit")
    datamodule.train_dataloader()
    keys = datamodule.example_keys("train")
    assert len(keys) == size < len(reads) < size + 20
    assert 0.35 * size < (count := datamodule.count_shared("val", keys)) < 0.65 * size
    assert f"Training shares at least {count} of the 500" in caplog.text


def test_the_sample_is_of_the_subset_that_is_trained_on(monkeypatch):
    monkeypatch.setattr(sources, "_MAX_SAMPLE_EXAMPLES", 20)
    whole = Subset(examples(500), range(500))
    datamodule = ready(SlotDataModule(SLOTS, train=whole, test=whole, train_subset=20))
    trained = sorted(n for batch in datamodule.train_dataloader() for n in batch["index"].tolist())
    assert np.isin(datamodule.example_keys("test"), datamodule.example_keys("train")).nonzero()[0].tolist() == trained


def test_the_keys_that_version_0_2_recorded_are_still_counted_and_no_example_twice():
    datamodule = ready(SlotDataModule(SLOTS, test=Subset(examples(50), range(50))), "test")
    recorded = row_keys("5b23eb8a7507616be6b1", np.arange(50))  # the fingerprint that it gave this dataset
    assert datamodule.count_shared("test", recorded) == 50
    assert datamodule.count_shared("test", np.concatenate([recorded, datamodule.example_keys("test")])) == 50


class Drawn:
    """Gives a random example whatever the index, as datasets of pairs and mixtures do."""

    def __init__(self):
        self.rng, self.classes = np.random.default_rng(0), "ab"

    def __len__(self):
        return 64

    def __getitem__(self, index):
        n = int(self.rng.integers(2))
        return {"value": n, "text": self.classes[n], "label": self.classes[n]}


@IS_RANDOM
def test_a_random_datasets_symbols_stay_with_its_other_values():
    text = Slot("text", split="words", vocabulary=["a", "b"])
    slots = {"value": Slot("index", 2), "text": text, "label": Slot("category")}
    datamodule = ready(SlotDataModule(slots, train=(drawn := Drawn()), batch_size=64), "fit")
    (batch,) = datamodule.train_dataloader()
    assert batch["value"].tolist() == batch["label"].tolist() == batch["text"].values.tolist()
    assert datamodule.example_keys("train") is None
    drawn.classes = "ac"
    with pytest.raises(ValueError, match="training never saw the class 'c'"):
        list(datamodule.train_dataloader())


def test_a_benchmarks_settings_do_not_reach_the_users_own_files():
    images = ready(BinarizedArrayDataModule(np.zeros((500, 28, 28))))
    assert (images.split_sizes, images.spec["protocol"]["dataset"]) == ({"train": 500}, "own images")
    speech = ready(SpeechDataModule(write_speech(["aa ao q", "h# ix"] * 2)))
    assert speech.spec["scored_as"] == speech.phones == ["aa", "ao", "h#", "ix", "q"]
    assert (speech.split_sizes, speech.spec["protocol"]["dataset"]) == ({"train": 4}, "manifests")
