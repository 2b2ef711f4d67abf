"""A user's own dataset and datamodule: what the hooks may give, and what is refused."""

import numpy as np
import pytest
import torch

from batchwell import Ragged
from batchwell.datamodules import ArrayWriter, BaseDataModule, BatchDataset, CacheEntry, FixedSize, Plan, Steps, digest
from batchwell.errors.refusals import is_refusal
from batchwell.transforms import AddBoundaries, Collate, Dequantize, Pad, SortByLength, StripBoundaries
from tests.support.helpers import assert_same_batches, indices, ready
from tests.support.samples import TWELVE_SLOTS, random_samples


def own(dataset=(), **hooks):
    """A datamodule of six rows, with these members of the dataset and of the datamodule."""
    members = {"__len__": lambda self: 6, "read": lambda self, rows: {"x": torch.from_numpy(rows)}, **dict(dataset)}
    rows = type("Rows", (BatchDataset,), members)
    return type("Own", (BaseDataModule,), {"load_split": lambda self, split: rows(), **hooks})(batch_size=2)


def gives(value):
    return lambda self, *args: value


def batching(in_order):
    return gives(type("Rule", (FixedSize,), {"in_order": lambda self, examples: in_order(examples)})(2))


def by_first(examples):
    return Plan.cut(examples, np.array([examples[0] + 1] + [1] * (5 - examples[0])))


@pytest.mark.parametrize(
    ("datamodule", "message"),
    [
        (own(max_frames=4), "max_frames=4 batches by length, but Rows has no lengths"),
        (own({"lengths": gives([1] * 6)}), "Rows.lengths must be an array of 6 whole numbers"),
        (own({"lengths": np.ones(5, int)}), "Rows.lengths must be an array of 6 whole numbers"),
        (own({"lengths": np.ones(6)}), "Rows.lengths must be an array of 6 whole numbers"),
        (own({"fingerprint": gives("abc")}), "Rows.fingerprint is a method"),
        (own({"fingerprint": object()}), "Rows.fingerprint holds a memory address"),
        (own({"read": lambda self, rows: {"x": rows}}), "Rows.read gave the type ndarray for 'x'.*torch.from_numpy"),
        (own({"read": gives({"x": "ab"})}), "Rows.read gave the type str for 'x'"),
        (own({"read": gives({"x": torch.zeros(6)})}), "asked for 1 example.*gave 6 of 'x'"),
        (own({"read": gives({"x": torch.zeros(())})}), "asked for 1 example.*gave 0 of 'x'"),
        (own({"read": gives([{"x": 1}])}), "Rows.read must return a dict of fields, but gave a list"),
        (own({"__len__": gives(0)}), "gave an empty Rows"),
        (own(load_split=gives([1, 2])), r"Own.load_split\('train'\) must return a BatchDataset.*SlotDataModule"),
        (own(steps=gives([Pad()])), "Own.steps must return a Steps"),
        (own(steps=gives(Steps(decode=Pad()))), "Steps.decode takes a list of transforms"),
        (own(steps=gives(Steps(decode=[Pad]))), "a function or an instance"),
        (own({"watched_files": "a.txt"}), "watched_files takes a list"),
        (own(describe=gives(None)), "Own.describe must return a dict"),
        (own(describe=gives({"a": {"b": object()}})), r"describe\(\)\['a'\]\['b'\] holds a object.*plain"),
        (own(describe=gives({"protocol": {"departures": "Mine."}})), "must be a list of sentences"),
        (own(describe=gives({"protocol": "Mine"})), "protocol in describe.* must be a dict"),
        (own(resume_settings=gives(None)), "Own.resume_settings must return a dict"),
        (own(batching=gives(2)), "Own.batching must return a Batching"),
        (own(batching=batching(lambda examples: [examples])), "Rule must return a Plan"),
        (own(batching=batching(lambda examples: Plan.cut(examples, np.array([2, 2])))), "exactly one batch"),
        (own(batching=batching(lambda examples: Plan.cut(examples, np.array([6, 0])))), "no batch empty"),
        (own(batching=batching(by_first)), r"Rule made \d batches in one epoch and \d in another"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misused_hook_is_named(datamodule, message):
    def use():
        ready(datamodule).state_dict()
        loader = datamodule.train_dataloader()
        loader.state_dict()
        return [list(loader) for _ in range(4)]

    with pytest.raises((TypeError, ValueError), match=message):
        use()


@pytest.mark.parametrize("convert", [list, torch.tensor, lambda lengths: np.array(lengths, np.uint8)])
def test_lengths_may_be_any_whole_numbers(convert):
    def batches(lengths):
        return indices(ready(own({"lengths": lengths}, max_frames=6)).train_dataloader())

    assert batches(convert([3, 0, 5, 2, 6, 1])) == batches(np.array([3, 0, 5, 2, 6, 1]))


def test_numpy_values_and_paths_in_describe_become_plain(tmp_path):
    described = {"mean": np.float32([0.5]), "file": tmp_path, "protocol": {"size": np.int64(3)}}
    spec = ready(own(describe=gives(described))).spec
    assert (spec["mean"], spec["file"], type(spec["protocol"]["size"])) == ([0.5], str(tmp_path), int)


def test_the_fields_that_a_transform_makes_are_described_as_they_are():
    datamodule = own()
    datamodule.transforms = [lambda batch: {**batch, "a": np.ones((len(batch["x"]), 3)), "n": batch["x"].tolist()}]
    fields = ready(datamodule).spec["fields"]
    assert fields["a"] == {"shape": [3], "dtype": "float64", "form": "array"}
    assert fields["n"] == {"shape": [], "dtype": "int", "form": "list"}


def test_a_dataset_that_the_user_put_in_place_stays():
    datamodule, mine = ready(own()), own({"__len__": gives(2)}).load_split("train")
    datamodule.datasets["train"] = mine
    assert ready(datamodule, "fit").train_dataset is mine


def labels(self, rows):
    return {"phonemes": Ragged.from_list([[0, *range(1, row + 1), 10] for row in rows])}


@pytest.mark.parametrize(
    ("step", "expected"),
    [(AddBoundaries(10), [[0, 1, 11, 11, 0], [0, 1, 2, 11, 11]]), (StripBoundaries(9), [[0], [0]])],
)
def test_pad_follows_a_decode_step_that_changed_the_lengths(step, expected):
    batch = next(iter(ready(own({"read": labels}, steps=gives(Steps(decode=[step, Pad()])))).val_dataloader()))
    assert batch["phonemes"].tolist() == expected


def test_dequantize_pads_to_the_lengths_that_it_finds():
    def doubled(batch):
        return {**batch, "x": Ragged.from_list([row.repeat(2) for row in batch["x"].to_list()])}

    frames = {"read": lambda self, rows: {"x": Ragged.from_list([[9] * (row + 1) for row in rows], dtype=torch.uint8)}}
    datamodule = ready(own(frames, steps=gives(Steps(decode=[doubled, Dequantize("x", pad=True)]))))
    assert next(iter(datamodule.val_dataloader()))["x"].count_nonzero(1).tolist() == [2, 4]


def test_pad_needs_no_value_from_the_device_after_a_step_that_kept_the_lengths():
    steps = Steps(decode=[lambda batch: {**batch, "phonemes": batch["phonemes"].map(torch.neg)}, Pad()])
    pipeline = ready(own(steps=gives(steps))).val_dataloader().pipeline
    host = {**labels(None, [0, 3]), "index": torch.arange(2)}
    assert pipeline.on_device(host, 0, torch.device("meta"))["phonemes"].shape == (2, 5)


@pytest.mark.parametrize("steps", [Steps(), Steps(after=[SortByLength("index1"), Pad()])], ids=["bare", "own steps"])
def test_reading_together_gives_the_same_batches_of_every_kind_of_field(steps):
    samples = random_samples(3, 6)

    def epoch(together):
        members = {"read": lambda self, rows: Collate(TWELVE_SLOTS)([samples[row] for row in rows])}
        return ready(own({**members, "read_together": together}, steps=gives(steps))).train_dataloader()

    assert_same_batches(epoch(6), epoch(0))


def test_an_array_is_written_in_pieces_of_one_layout(tmp_path):
    writer, rows = ArrayWriter(tmp_path / "a.npy"), np.arange(30, dtype=np.int16).reshape(15, 2)
    for piece in (rows[:0], rows[:9], rows[:0], np.asfortranarray(rows[9:])):
        writer.append(piece)
    with pytest.raises(ValueError, match=r"a\.npy holds rows of"):
        writer.append(rows.astype(np.float32))
    assert np.array_equal(np.load(tmp_path / "a.npy"), rows)


def test_a_describe_without_a_protocol_claims_no_benchmark():
    assert ready(own(describe=gives({"phones": ["a"]}))).spec["protocol"]["benchmark"] is False


def test_the_digest_of_objects_is_of_their_values():
    first, same, other = (np.array([f"a{n}", f"b{n}"], object) for n in (1, 1, 2))
    assert digest(first) == digest(same) != digest(other)


def test_a_missing_source_of_the_cache_is_batchwells_own_refusal(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"There is no file .*absent") as caught:
        CacheEntry(tmp_path, "kind", version=1, sources=["absent"])
    assert is_refusal(caught.value)
