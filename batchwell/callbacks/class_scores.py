"""Writing each class's score on the test split."""

import csv
import io

from lightning.pytorch import Callback, LightningModule, Trainer

from batchwell.runs.outputs import optional_output, output_path, write_output
from batchwell.runs.protocol import is_cut_short

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class ClassScoreWriter(Callback):
    """Writes a model's `class_table`, a dict of columns, after a test.

    That of `VideoClassifier` has each class's number, name, count of positives and average precision. A name that a
    spreadsheet would run as a formula gets an apostrophe before it.

    Args:
        path: By default `classes.csv` in the Trainer's `default_root_dir`.
    """

    def __init__(self, path: str | None = None) -> None:
        self.path = path

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (table := getattr(pl_module, "class_table", None)) or not trainer.is_global_zero:
            return
        text, rows = io.StringIO(), zip(*table.values(), strict=True)
        csv.writer(text, lineterminator="\n").writerows([table, *(map(_cell, row) for row in rows)])
        path = output_path(self.path, trainer.default_root_dir, "classes.csv")
        is_trial = is_cut_short(trainer.test_dataloaders, trainer.num_test_batches)
        with optional_output("classes' scores"):
            path = write_output(path, [text.getvalue()], "scores", is_trial=is_trial, run=trainer.default_root_dir)
            trainer.print(f"Each class's score is in {path}")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
