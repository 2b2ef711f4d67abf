import json
from pathlib import Path

import pytest

from batchwell.callbacks import KaggleWriter
from batchwell.cli import main
from batchwell.datamodules import YouTube8MDataModule
from batchwell.models import VideoClassifier
from batchwell.models.metrics import YouTube8MMetrics
from batchwell.synthetic.youtube8m import TOPICS, write_youtube8m
from tests.support.helpers import read_json_lines, ready

SMALL = "--model.embedding_size 8 --model.lstm_size 4 --model.hidden_sizes [8,8] --model.num_clusters 2"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_youtube8m(tmp_path_factory.mktemp("videos"), train_videos=6, val_videos=5, test_videos=3)


def fit(name, corpus):
    options = f"{SMALL} --model.learning_rate 0.03 --trainer.max_epochs 1 --trainer.accelerator cpu"
    options += " --trainer.default_root_dir run"
    main(["fit", "--config", f"youtube8m-{name}", "--data.data_dir", str(corpus), *options.split()])


@pytest.mark.parametrize("name", ["lstm", "attention-cluster", "nextvlad", "logistic", "moe", "sample"])
@pytest.mark.matrix
def test_each_config_fits_and_tests_on_the_synthetic_corpus(corpus, name):
    fit(name, corpus)
    main(["test", "--config", "run/config.yaml"])
    results = json.loads(Path("run/results.json").read_text())
    checkpoint, metrics = "run/checkpoints/last.ckpt", YouTube8MMetrics()
    (batch,) = ready(YouTube8MDataModule.load_from_checkpoint(checkpoint), "test").test_dataloader()
    metrics.update(VideoClassifier.load_from_checkpoint(checkpoint).eval()(batch).sigmoid(), batch["labels"])
    for score, value in metrics.compute().items():
        assert results["metrics"][f"test/{score}"] == pytest.approx(value.item())
    assert results["protocol"]["departures"] == ["The data is synthetic."]


def test_predict_writes_json_lines_and_on_request_kaggles_csv(corpus):
    fit("logistic", corpus)
    main(["predict", "--config", "run/config.yaml", "--trainer.callbacks+=KaggleWriter"])
    rows = read_json_lines("run/predictions.jsonl")
    header, *lines = Path("run/submission.csv").read_text().splitlines()
    assert header == "VideoId,LabelConfidencePairs"
    assert [row["index"] for row in rows] == [0, 1, 2]
    for row, line in zip(rows, lines, strict=True):
        video_id, pairs = line.split(",")
        assert (video_id, len(row["classes"])) == (row["id"], 20)
        assert list(map(int, pairs.split()[::2])) == row["classes"]
        assert list(map(float, pairs.split()[1::2])) == pytest.approx(sorted(row["scores"], reverse=True), rel=1e-5)
        assert row["names"] == [TOPICS[label] if label < 16 else f"class {label}" for label in row["classes"]]


@pytest.mark.parametrize("video_id", ["a,b", "=1+1", "a b", "ab\n", "é", ""])
def test_kaggles_csv_refuses_an_id_that_it_cannot_hold(video_id):
    with pytest.raises(ValueError, match="cannot go into Kaggle's CSV"):
        KaggleWriter().line({"id": video_id, "classes": [1], "scores": [0.5]})
