"""What the tests of every family use."""

import json
from pathlib import Path

import torch
from lightning.pytorch import Trainer

GOLDEN = Path(__file__).parents[1] / "golden"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


def ready(datamodule, stage=None):
    datamodule.prepare_data()
    datamodule.setup(stage)
    return datamodule


def quiet_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**{"accelerator": "cpu", "enable_checkpointing": False, **quiet, **options})


def indices(loader):
    return [batch["index"].tolist() for batch in loader]


def assert_same_batch(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, list):
            assert found[name] == value
        else:
            torch.testing.assert_close(found[name], value, check_device=False, **(tolerance or {"rtol": 0, "atol": 0}))


def assert_same_batches(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same_batch(one, other)


def write_json_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows), encoding="utf-8")
    return path


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
