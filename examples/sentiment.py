"""Turns text files, one per class with one sentence per line, into the tables that sentiment.yaml trains on.

    python examples/sentiment.py rt-polarity.neg rt-polarity.pos
    batchwell fit --config examples/sentiment.yaml

Every tenth line is held out for validation, and another tenth for testing.
"""

import csv
import sys
from pathlib import Path

from batchwell.datamodules.formats.text import read_lines


def write_tables(files: list[Path]) -> None:
    """Writes train.csv, val.csv and test.csv here. A class is named after its file."""
    tables = {split: [("text", "label")] for split in ("train", "val", "test")}
    for path in files:
        for position, (_, line) in enumerate(read_lines(path)):
            tables[{0: "val", 5: "test"}.get(position % 10, "train")].append((line, path.name))
    for split, rows in tables.items():
        with Path(f"{split}.csv").open("x", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    write_tables([*map(Path, sys.argv[1:])]) if sys.argv[2:] else sys.exit(__doc__)
