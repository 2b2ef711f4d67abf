"""Trains a sentence classifier on text files: one file per class, one sentence per line.

    python examples/sentiment.py rt-polarity.neg rt-polarity.pos --out runs/sentiment

Every tenth line is held out for validation, and another tenth for testing. Further options go to `batchwell fit`, as in
`--model.encoder lstm`.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import yaml

from batchwell.cli import main as batchwell
from batchwell.datamodules.formats.text import read_lines

UNKNOWN = 0  # the token of words that training has seen at most once


def write_json_lines(files: list[Path], out: Path) -> int:
    """Writes train.jsonl, val.jsonl, test.jsonl and vocabulary.json, and returns the size of the vocabulary."""
    splits: dict[str, list[tuple[str, list[str], int]]] = {"train": [], "val": [], "test": []}
    for label, path in enumerate(files):
        for position, (number, line) in enumerate(read_lines(path.expanduser())):
            split = {0: "val", 5: "test"}.get(position % 10, "train")
            splits[split].append((f"{path.name}:{number}", line.lower().split(), label))
    counts = Counter(word for _, words, _ in splits["train"] for word in words)
    vocabulary = ["<unknown word>", *sorted(word for word, count in counts.items() if count > 1)]
    tokens = {word: token for token, word in enumerate(vocabulary)}
    out.mkdir(parents=True, exist_ok=True)
    (out / "vocabulary.json").write_text(json.dumps(vocabulary), encoding="utf-8")
    for split, sentences in splits.items():
        with (out / f"{split}.jsonl").open("w", encoding="utf-8") as file:
            for name, words, label in sentences:
                example = {"id": name, "tokens": [tokens.get(word, UNKNOWN) for word in words], "label": label}
                print(json.dumps(example), file=file)
    return len(vocabulary)


def write_config(data: Path, num_words: int, num_classes: int) -> Path:
    """Writes the configuration that the command line trains from."""
    slots = {
        "id": {"kind": "text"},
        "tokens": {"kind": "index", "dim": num_words, "levels": 1},
        "label": {"kind": "index", "dim": num_classes},
    }
    files = {split: str(data.absolute() / f"{split}.jsonl") for split in ("train", "val", "test")}
    config = {
        "seed_everything": 0,
        "data": {"class_path": "SlotDataModule", "init_args": {"slots": slots, **files, "batch_size": 100}},
        "model": {"class_path": "SequenceClassifier", "init_args": {"encoder": "conv", "dropout": 0.5}},
        "trainer": {"max_epochs": 3},
    }
    path = data / "sentiment.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    return path


def main(arguments: list[str] | None = None) -> None:
    """Converts the files, trains, and tests the checkpoint that did best in validation."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="one text file for each class")
    parser.add_argument("--out", type=Path, default=Path("runs/sentiment"), help="the run's folder")
    options, for_fit = parser.parse_known_args(arguments)
    if len(options.files) < 2:
        parser.error("give one file for each of at least two classes")
    out = options.out.expanduser()
    try:
        num_words = write_json_lines(options.files, out / "data")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    config = write_config(out / "data", num_words, len(options.files))
    batchwell(["fit", "--config", str(config), "--trainer.default_root_dir", str(out), *for_fit])
    batchwell(["test", "--config", str(out / "config.yaml"), "--ckpt_path", str(out / "checkpoints" / "best.ckpt")])


if __name__ == "__main__":
    main()
