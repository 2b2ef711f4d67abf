"""The values of Paddle's FeatureReader and of Google's starter code."""

import json

import numpy as np
import pytest
import torch

from batchwell.models.metrics import YouTube8MMetrics
from batchwell.transforms import Dequantize, Noise
from tests.support.shards import GOLDEN, opened

RUNS = json.loads((GOLDEN / "expected.json").read_text())
with np.load(GOLDEN / "expected.npz") as expected, np.load(GOLDEN / "source.npz") as source:
    VALUES, INPUTS = dict(expected), dict(source)
SOURCE = json.loads((GOLDEN / "source.json").read_text())
OFFICIAL = json.loads((GOLDEN / "expected_official_reader.json").read_text())["frame"]
METRICS = json.loads((GOLDEN / "metrics.json").read_text())["cases"]

FRAME_FILES = sorted(path.name for pattern in ("frame*", "segment*", "*.pkl") for path in GOLDEN.glob(pattern))
MODES = {"train": ("fit", "train"), "valid": ("validate", "val"), "infer": ("predict", "predict")}
MODELS = {
    "LSTM": {},
    "NEXTVLAD": {"dequantize": False},
    "ATTENTIONCLUSTER5": {"num_segments": 5},
    "ATTENTIONCLUSTER100": {"num_segments": 100},
}


def read_golden(name, mode="valid", **options):
    """The file's one batch, with the 2017 file's ids and top class renamed to those of the others."""
    stage, split = MODES[mode]
    old = "2017" in name
    datamodule = opened(GOLDEN, stage, **{f"{split}_files": name}, num_classes=4716 if old else 3862, **options)
    (batch,) = datamodule.loader(split)
    batch["id"] = [video_id.removesuffix("-_madeu") for video_id in batch["id"]]
    if "labels" in batch:
        classes = [row.nonzero().flatten().tolist() for row in batch["labels"]]
        batch["labels"] = [[3861 if old and label == 4715 else label for label in row] for row in classes]
    return batch


@pytest.mark.parametrize("run", [run for run in RUNS if run.split("_")[0] in MODELS])
@pytest.mark.parametrize("name", FRAME_FILES)
def test_frames_equal_the_original_readers(name, run, monkeypatch):
    model, mode = run.split("_")
    if f"{run}_uniform" in VALUES:
        draws = torch.from_numpy(VALUES[f"{run}_uniform"][np.argsort(RUNS[run]["order"])])
        monkeypatch.setattr(Noise, "uniform", lambda noise, count: draws[noise.index])
    batch = read_golden(name, mode, **MODELS[model])

    videos = RUNS[run]["videos"]
    assert sorted(batch["id"]) == sorted(video["id"] for video in videos)
    rows = [batch["id"].index(video["id"]) for video in videos]
    assert [batch["labels"][row] if "labels" in batch else None for row in rows] == [v["labels"] for v in videos]
    for field in ("rgb", "audio"):
        frames = [batch[field][row, : batch[f"{field}_lengths"][row]].double() for row in rows]
        assert [list(values.shape) for values in frames] == [video[f"{field}_shape"] for video in videos]
        columns = torch.cat(frames)[:, VALUES[f"{field}_columns"]]
        np.testing.assert_allclose(columns, VALUES[f"{run}_{field}"], rtol=0, atol=1e-6)
        for values, video in zip(frames, videos, strict=True):
            assert float(values.mean()) == pytest.approx(video[f"{field}_sum"] / values.numel(), abs=1e-6)


@pytest.mark.parametrize("name", FRAME_FILES)
def test_every_byte_is_the_sources(name):
    batch = read_golden(name, dequantize=False, pad=False)
    for field in ("rgb", "audio"):
        np.testing.assert_array_equal(batch[field].values, INPUTS[field])
        np.testing.assert_array_equal(batch[field].lengths, INPUTS["num_frames"])


def test_video_level_records_are_the_sources():
    batch = read_golden("video.tfrecord")
    assert batch["id"] == [video["id"] for video in SOURCE]
    assert batch["labels"] == [sorted(video["labels"]) for video in SOURCE]
    np.testing.assert_array_equal(batch["rgb"], INPUTS["mean_rgb"])
    np.testing.assert_array_equal(batch["audio"], INPUTS["mean_audio"])


def test_padded_frames_equal_googles_reader():
    batch = read_golden("frame.tfrecord")
    assert batch["rgb_lengths"].tolist() == OFFICIAL["num_frames"]
    assert batch["labels"] == OFFICIAL["labels"]
    sums = torch.cat([batch["rgb"], batch["audio"]], dim=2).double().sum((1, 2))  # padding included
    sizes = 1152 * np.array(OFFICIAL["num_frames"])
    np.testing.assert_allclose(sums.numpy() / sizes, OFFICIAL["sums"] / sizes, rtol=0, atol=1e-6)


def test_every_byte_dequantizes_as_in_the_original():
    values = Dequantize("x")({"x": torch.arange(256, dtype=torch.uint8)})["x"]
    np.testing.assert_allclose(values, VALUES["dequantize_table"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 3, 100])
@pytest.mark.parametrize("case", METRICS, ids=lambda case: case["name"])
def test_metrics_equal_googles(case, batch_size):
    scores = torch.tensor(case["predictions"])
    labels = torch.tensor([[float(number in row) for number in range(case["num_classes"])] for row in case["labels"]])
    found = {}
    for top_k in (5, 20):
        metrics = YouTube8MMetrics(case["num_classes"], top_k)
        for part in zip(scores.split(batch_size), labels.split(batch_size), strict=True):
            metrics.update(*part)
        found |= {name: float(value) for name, value in metrics.compute().items()}
        found[f"gap_at_{top_k}"] = found.pop("gap")
    expected = case | {"map": case["map_nonempty_classes"] or 0.0}  # the starter gives NaN where no class occurs
    assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-6)
