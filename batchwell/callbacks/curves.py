"""A picture of a run's learning curves."""

import csv
import math
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger

from batchwell.callbacks.logs import log_picture
from batchwell.runs.outputs import note_output
from batchwell.saving.whole_files import write_whole

_COLUMNS = 3


class CurveWriter(Callback):
    """Draws `pictures/curves.png` after `fit`, from all versions of a `CSVLogger`'s logs, given the `plot` extra."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logger = next((each for each in reversed(trainer.loggers) if isinstance(each, CSVLogger)), None)
        if logger is None or not trainer.is_global_zero or not find_spec("matplotlib"):
            return
        logger.save()
        if not (curves := read_curves(Path(logger.root_dir))):
            return
        from matplotlib.figure import Figure

        columns = min(len(curves), _COLUMNS)
        rows = math.ceil(len(curves) / columns)
        figure = Figure((4 * columns, 3 * rows), layout="constrained")
        for number, (name, points) in enumerate(sorted(curves.items()), start=1):
            axes = figure.add_subplot(rows, columns, number, xlabel="step")
            axes.plot(list(points), list(points.values()), marker="." if len(points) < 60 else "", linewidth=1)
            axes.set_title(name, parse_math=False)
            axes.grid(alpha=0.3)
        path = Path(trainer.default_root_dir, "pictures", "curves.png")
        with write_whole(path) as partial:
            figure.savefig(partial, dpi=100)
        note_output(path, trainer.default_root_dir)
        log_picture(trainer, path)


def read_curves(folder: Path) -> dict[str, dict[int, float]]:
    """Each metric by step. Where a resumed run went over some steps again, its values replace the earlier ones."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for path in sorted(folder.glob("version_*/metrics.csv"), key=lambda path: (len(path.parent.name), path)):
        with path.open(newline="", errors="replace") as file:
            # A kill may have cut the last row short.
            rows = [row for row in csv.DictReader(file) if None not in row.values() and row.get("step", "").isdecimal()]
        first = int(rows[0]["step"]) if rows else float("inf")
        for name, points in curves.items():
            curves[name] = {step: value for step, value in points.items() if step <= first}
        for row in rows:
            for name in row.keys() - {"step", "epoch"}:
                if row[name]:
                    curves[name][int(row["step"])] = float(row[name])
    return {name: points for name, points in curves.items() if points}
