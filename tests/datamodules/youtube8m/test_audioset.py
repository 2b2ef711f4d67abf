import csv
import json
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from batchwell.cli import main
from batchwell.datamodules import AudioSetDataModule
from batchwell.models.layers.video_pooling import ClassAttention
from batchwell.models.metrics import AudioSetMetrics
from tests.support.helpers import QUIET, ready
from tests.support.shards import served_ids, write_audioset


def test_the_batch_the_names_and_the_archives_own_folder(tmp_path):
    write_audioset(tmp_path / "audioset_v1_embeddings")
    data = ready(AudioSetDataModule(tmp_path), "test")
    (batch,) = data.test_dataloader()
    assert list(batch) == ["audio", "labels", "id", "index", "audio_lengths", "audio_mask"]
    assert (batch["audio"].shape, batch["labels"].shape) == ((24, 10, 128), (24, 527))
    assert batch["audio_lengths"][:4].tolist() == [10, 9, 8, 10]
    assert batch["id"][0] == "-0eval0"
    assert data.class_names[:2] == ["Speech", "Bell, small"]
    assert data.spec["protocol"]["departures"] == ["The test split has 24 clips, the benchmark 20,371."]


def test_validation_is_a_fixed_share_whatever_the_seed_and_the_other_files(tmp_path):
    write_audioset(tmp_path, clips_per_file=100)

    def ids(**options):
        data = ready(AudioSetDataModule(tmp_path, val_share=0.2, **options), "fit")
        return set(served_ids(data.train_dataloader())), set(served_ids(data.val_dataloader()))

    train, val = ids()
    assert (len(train) + len(val), train & val) == (300, set())
    assert 40 < len(val) < 80
    (tmp_path / "eval").rename(tmp_path / "unbal_train")
    more_train, more_val = ids(train_files=["unbal_train", "bal_train"], seed=5)
    assert train < more_train
    assert val < more_val


def test_small_files_get_no_cache_entry_each(tmp_path):
    ready(AudioSetDataModule(write_audioset(tmp_path / "data"), val_share=0.5, cache_dir=tmp_path / "cache"))
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["youtube8m-splits"]


def test_a_copy_from_a_case_insensitive_disk_is_named_as_such(tmp_path):
    letters = "abcdefghijklmnopqr"
    write_audioset(tmp_path, [first + second for first in letters for second in letters], clips_per_file=1)
    with pytest.warns(UserWarning, match="lost files on a case-insensitive disk"):
        data = ready(AudioSetDataModule(tmp_path), "test")
    assert "case-insensitive" in data.spec["protocol"]["departures"][-1]


@pytest.mark.parametrize("levels", [3, 10**6], ids=["ties", "distinct"])
def test_the_scores_are_scikit_learns(levels):
    generator = torch.Generator().manual_seed(0)
    labels = torch.rand(300, 25, generator=generator) < 0.1
    scores = ((torch.rand(300, 25, generator=generator) + 0.3 * labels) * levels).round() / levels / 2
    labels[:, 7] = False
    metrics = AudioSetMetrics(25)
    for rows in torch.randperm(300, generator=generator).split(64):
        metrics.update(scores[rows], labels[rows])
    present = labels.any(0)
    precisions = average_precision_score(labels[:, present], scores[:, present], average=None)
    auc = roc_auc_score(labels[:, present], scores[:, present])
    expected = {"map": precisions.mean(), "auc": auc, "d_prime": 2**0.5 * NormalDist().inv_cdf(auc)}
    assert {name: value.item() for name, value in metrics.compute().items()} == pytest.approx(expected, abs=1e-6)
    assert metrics.class_table()["ap"] == pytest.approx([*precisions[:7], None, *precisions[7:]])


def test_attention_is_the_weighted_mean_of_the_real_frames_probabilities():
    layer, frames = ClassAttention(6, 3), torch.randn(2, 4, 6)
    found = layer(frames, torch.tensor([[True] * 4, [True, True, False, False]])).sigmoid()
    weights, probabilities = layer.attend(frames[1, :2]).sigmoid(), layer.decide(frames[1, :2]).sigmoid()
    torch.testing.assert_close(found[1], (weights * probabilities).sum(0) / weights.sum(0))


def test_the_config_learns_and_tabulates_each_class(tmp_path):
    flags = [
        "--model.hidden_sizes=[16,16]",
        "--trainer.max_epochs=12",
        "--model.learning_rate=0.03",
        "--data.batch_size=8",
        "--data.val_share=0.3",
    ]
    main(["fit", "--config=audioset-attention", f"--data.data_dir={write_audioset(tmp_path)}", *flags, *QUIET])
    main(["test", "--ckpt_path=best"])
    run = Path("runs/audioset-attention")
    scores = json.loads((run / "results.json").read_text())["metrics"]
    assert scores["test/map"] > 0.9
    rows = list(csv.DictReader((run / "classes.csv").read_text().splitlines()))
    assert [(row["name"], row["positives"]) for row in rows[1:5]] == [
        *(("Bell, small", "6"), ("'=Music", "6"), ("Dog", "6"), ("class 4", "0"))
    ]
    assert np.mean([float(row["ap"]) for row in rows if row["ap"]]) == pytest.approx(scores["test/map"], abs=1e-5)


@pytest.mark.real_data
@pytest.mark.matrix
def test_the_real_splits_are_whole(real_data):
    data = ready(AudioSetDataModule(real_data / "audioset", val_share=0, dequantize=False, pad=False))
    published = {"train": (22_160, 220_270, 52_882, 3_566_860_431), "test": (20_371, 202_439, 51_804, 3_273_868_653)}
    for split, expected in published.items():
        batch = data.dataset(split).read(np.arange(data.split_sizes[split]))
        frames = batch["audio"].values.numpy()
        assert (len(batch["id"]), len(frames), len(batch["labels"].values), frames.sum(dtype=np.int64)) == expected
    assert data.spec["protocol"]["benchmark"]
