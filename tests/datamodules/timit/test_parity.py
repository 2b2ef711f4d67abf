"""Speakers, phone sets and token counts, against timit_protocol.json."""

from pathlib import Path

import pytest

from batchwell.datamodules import TIMITDataModule
from batchwell.datamodules.speech.phone_sets import fold
from batchwell.datamodules.timit.splits import TimitSplits
from batchwell.datamodules.timit.tree import TimitFiles
from batchwell.models.metrics import PhoneErrorRate
from batchwell.scores.facts.speech import TIMIT_SIZES
from tests.support.speech_files import PROTOCOL


def whole_corpus():
    held_out = PROTOCOL["core_test_speakers"] + PROTOCOL["dev_speakers"]
    counts = PROTOCOL["speaker_counts"]
    under_test = held_out + [f"test{n}" for n in range(counts["complete_test"] - len(held_out))]
    speakers = [(name, True) for name in under_test] + [(f"train{n}", False) for n in range(counts["train"])]
    sentences = PROTOCOL["excluded_sentences"] + [f"sx{n}" for n in range(8)]
    return [
        TimitFiles(name, sentence, test, Path(), "a.phn", "a.wav") for name, test in speakers for sentence in sentences
    ]


@pytest.mark.parametrize("size", [61, 48, 39])
def test_phone_sets(size):
    assert TIMITDataModule(phone_set=size).phones == PROTOCOL[f"phones_{size}"]


@pytest.mark.parametrize(("source", "target"), [(61, 48), (61, 39), (48, 39)])
def test_foldings(source, target):
    expected = PROTOCOL[f"map_{source}_to_{target}"]
    assert {phone: fold(phone, target) for phone in expected} == expected


@pytest.mark.parametrize("include_sa", [False, True])
@pytest.mark.parametrize("test_set", ["core", "complete"])
def test_standard_splits(test_set, include_sa):
    corpus, splits = whole_corpus(), TimitSplits(test_set, None, None, include_sa)
    train, val, test = (splits.choose(corpus, split, Path()) for split in ("train", "val", "test"))
    counts = PROTOCOL["utterance_counts_with_sa" if include_sa else "utterance_counts"]
    assert [len(train), len(val), len(test)] == [counts["train"], counts["dev"], counts[f"{test_set}_test"]]
    assert sorted({files.speaker for files in val}) == PROTOCOL["dev_speakers"]
    assert {files.speaker for files in test} >= {*PROTOCOL["core_test_speakers"]}
    assert not any(files.under_test for files in train)
    assert splits.standard_sizes(corpus) == TIMIT_SIZES[test_set]


def test_one_missing_utterance_is_counted():
    assert TimitSplits("core", None, None, False).standard_sizes(whole_corpus()[:-1]) == (3695, 400, 192)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("scoring", "key"), [("kaldi", "kaldi_39"), ("speechbrain", "speechbrain_39"), ("qcnn", "original_40")]
)
def test_reference_tokens_of_the_sample(real_data, scoring, key):
    data = TIMITDataModule(real_data / "timit-sample", phone_set=61)
    data.prepare_data()
    data.setup()
    references = [example["phonemes"].tolist() for example in data.train_dataset]
    metric = PhoneErrorRate(data.phones, data.spec["scored_as"], scoring)
    metric.update(references, references)
    expected = PROTOCOL["nltk_sample_non_sa_tokens"]
    assert (len(references), sum(map(len, references))) == (expected["utterances"], expected["raw_61"])
    assert metric.reference_phones == expected[key]
