import json

import lightning
import torch

from batchwell.batch import Ragged

UTTERANCE = "TRAIN/DR1/FVMH0/SX3"


def ready(datamodule, stage=None):
    datamodule.prepare_data()
    datamodule.setup(stage)
    return datamodule


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **options})


def assert_same_batch(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, list):
            assert found[name] == value
        else:
            torch.testing.assert_close(found[name], value, check_device=False, **(tolerance or {"rtol": 0, "atol": 0}))


def random_batch(frames=(9, 1, 14, 5), labels=(3, 1, 4, 0), width=6, num_phones=5):
    """A ragged batch with every field of an aligned one."""
    phonemes = [torch.randperm(num_phones)[:count] for count in labels]
    positions = [
        torch.randint(count, (length,)).sort().values if count else torch.full((length,), -100)
        for length, count in zip(frames, labels, strict=True)
    ]
    frame_labels = [own[where] if len(own) else where for own, where in zip(phonemes, positions, strict=True)]
    return {
        "features": Ragged.from_list([torch.randn(length, width) for length in frames]),
        "phonemes": Ragged.from_list(phonemes),
        "frame_labels": Ragged.from_list(frame_labels),
        "alignment": Ragged.from_list(positions),
        "id": [f"u{row}" for row in range(len(frames))],
        "index": torch.arange(len(frames)),
    }


def write_manifest(path, entries):
    path.write_text("".join(f"{json.dumps(entry, ensure_ascii=False)}\n" for entry in entries), encoding="utf-8")
    return path


def manifest_of(folder, path):
    """Lists the utterances below a folder of the synthetic corpus, as TIMITDataModule would."""
    entries = [
        {
            "audio_filepath": str(labels.with_suffix(".WAV")),
            "text": " ".join(labels.read_text().split()[2::3]),
            "id": f"{labels.parent.name}_{labels.stem}".lower(),
        }
        for labels in folder.rglob("S[IX]*.PHN")
    ]
    return write_manifest(path, sorted(entries, key=lambda entry: entry["id"]))
