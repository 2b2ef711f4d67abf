"""A Hugging Face audio dataset in `SpeechDataModule`. The audio is made up, and lies in the table as on the Hub."""

import io
from pathlib import Path

import numpy as np
import soundfile
from datasets import Dataset

from batchwell.datamodules import SpeechDataModule


def made_up_audio(seed: int) -> dict[str, object]:
    """A second of noise, as the bytes of a file."""
    soundfile.write(file := io.BytesIO(), np.random.default_rng(seed).normal(0, 0.1, 16_000), 16_000, format="FLAC")
    return {"bytes": file.getvalue(), "path": f"{seed}.flac"}


# For a real one: load_dataset(NAME, split="train").cast_column("audio", Audio(decode=False))
dataset = Dataset.from_dict(
    {"audio": [made_up_audio(0), made_up_audio(1)], "sentence": ["Hello, world!", "It's me."], "client_id": ["a", "b"]}
)

(folder := Path("clips")).mkdir(exist_ok=True)
entries = []
for number, row in enumerate(dataset):
    path = row["audio"]["path"]
    # batchwell reads files, so audio that lies in the table is written out, once and as it is.
    if row["audio"]["bytes"] and not (path := folder / f"{number}-{Path(path or '').name}").exists():
        path.write_bytes(row["audio"]["bytes"])
    entries.append({**row, "audio": path})

data = SpeechDataModule(entries, units="characters", text_normalization="basic")
data.prepare_data()
data.setup("fit")
batch = next(iter(data.train_dataloader()))
print(batch["text"], batch["speaker"], batch["features"].shape)
