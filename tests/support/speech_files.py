import json
from pathlib import Path

import numpy as np
import soundfile
import torch

from batchwell.batch.containers import Ragged
from tests.support.helpers import GOLDEN, write_json_lines

UTTERANCE = "TRAIN/DR1/FVMH0/SX3"
PROTOCOL = json.loads((GOLDEN / "timit_protocol.json").read_text())
PHONES, TO_39 = PROTOCOL["phones_61"], PROTOCOL["map_61_to_39"]
FUEL, PYTABLES = GOLDEN / "fuel_timit_tiny.hdf5", GOLDEN / "fuel_timit_tiny_pytables.h5"
EXPECTED = json.loads((GOLDEN / "fuel_timit_tiny_expected.json").read_text())  # what both files hold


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
    return write_json_lines(path, sorted(entries, key=lambda entry: entry["id"]))


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(-9000, 9000, count, dtype=np.int16)


def write_speech(texts, folder="clips", lengths=None, seed=0):
    """A recording of noise for each text, by three speakers in turn, as a list of dicts."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    entries = []
    for row, text in enumerate(texts):
        path, count = folder / f"u{row}.flac", lengths[row] if lengths else 6000 + 517 * (row % 7)
        soundfile.write(path, noise(count, [seed, row]) // (1 + 4 * (row % 3)), 16_000)
        entries.append({"audio_filepath": str(path), "text": text, "id": f"u{row}", "speaker": f"s{row % 3}"})
    return entries


class Tones(torch.nn.Module):
    """An encoder that marks which multiple of 800 Hz, if any, sounds in each 20 ms."""

    def forward(self, waveform, lengths):
        levels = torch.fft.rfft(waveform.unfold(1, 320, 320)).abs()[..., 0:65:16]
        levels[..., 0] = 10
        return torch.eye(5)[levels.argmax(2)], lengths // 320


def write_pretrained(folder, kind="Wav2Vec2", **options):
    """A tiny random model with the real ones' frame rate."""
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **convolutions, initializer_range=0.3, **options)
    (network := transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return network.eval()


def write_an4(root, ending="sph", train_speakers=11):
    """A corpus of noise in AN4's layout, with ten utterances per training speaker, listed by falling speaker."""
    (root / "etc").mkdir(parents=True)
    for half, count, sentences in (("train", train_speakers, 10), ("test", 2, 3)):
        names = [(f"f{half}{n:02}", f"an{k}-f{half}{n:02}-b") for n in reversed(range(count)) for k in range(sentences)]
        form = "<s> {} </s> ({})\n" if half == "train" else "{} ({})\n"
        for row, (speaker, name) in enumerate(names):
            (folder := root / "wav" / half / speaker).mkdir(parents=True, exist_ok=True)
            kind = {"sph": "NIST"}.get(ending, ending)
            soundfile.write(folder / f"{name}.{ending}", noise(3500 + row, [count, row]), 16_000, format=kind)
        (root / "etc" / f"an4_{half}.fileids").write_text("".join(f"{half}/{one}/{name}\n" for one, name in names))
        lines = (form.format(("GO", "A B", "NO")[row % 3], name) for row, (_, name) in enumerate(names))
        (root / "etc" / f"an4_{half}.transcription").write_text("".join(lines))
    return root
