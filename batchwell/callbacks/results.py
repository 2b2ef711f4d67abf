"""Saving each score beside the protocol that produced it."""

import json
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from batchwell.files import write_whole
from batchwell.plain import without_numpy

RESULTS_VERSION = 1


class ResultsWriter(Callback):
    """Merges validation and test scores into `results.json`, and prints them.

    The file has `metrics`; `protocol`, that of the latest scores; and `protocols`, which keeps that of
    the `val` and of the `test` scores, since they may come from different commands. A score that is not
    finite is saved as null.

    Args:
        path: By default `results.json` in the Trainer's `default_root_dir`.
    """

    def __init__(self, path: str | None = None) -> None:
        self.path = path
        self._loaded_step: int | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._loaded_step = checkpoint.get("global_step")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loaded_step = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, "val")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._report(trainer, "val")
        elif not trainer.sanity_checking:
            self._write(trainer, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, "test")

    def _report(self, trainer: Trainer, split: str) -> None:
        if not trainer.is_global_zero:
            return
        if trainer.state.fn != "fit" or not self._path(trainer).exists():
            self._write(trainer, split)
        protocol = self._protocol(trainer, split)
        departures = protocol.pop("departures", [])
        lines = [f"{name:<24}{value:.4f}" for name, value in _scores(trainer, split).items()]
        lines.append("Protocol: " + ", ".join(f"{name}={value}" for name, value in protocol.items()))
        lines += [f"Not comparable with published scores: {departure}" for departure in departures]
        trainer.print("\n" + "\n".join([*lines, f"Saved in {self._path(trainer)}"]))

    def _write(self, trainer: Trainer, split: str) -> None:
        if not trainer.is_global_zero:
            return
        path = self._path(trainer)
        try:
            results = json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
        except ValueError as error:
            raise ValueError(
                f"{path} is not valid JSON ({error}), so the scores cannot be added. Move it away."
            ) from error
        # An earlier score of this split must not stand beside the new protocol.
        kept = {name: value for name, value in results.get("metrics", {}).items() if not name.startswith(f"{split}/")}
        scores = {name: value if math.isfinite(value) else None for name, value in _scores(trainer, split).items()}
        protocol = self._protocol(trainer, split)
        protocols = {**results.get("protocols", {}), split: protocol}
        results.update(version=RESULTS_VERSION, metrics={**kept, **scores}, protocol=protocol, protocols=protocols)
        with write_whole(path) as partial:
            partial.write_text(json.dumps(results, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def _protocol(self, trainer: Trainer, split: str) -> dict[str, Any]:
        data = getattr(getattr(trainer, "datamodule", None), "spec", {})
        model = trainer.lightning_module
        protocol = without_numpy({**data.get("protocol", {}), **getattr(model, "protocol", {})})
        departures = list(protocol.get("departures", []))
        if split in data.get("splits", {}):
            protocol["split_size"] = data["splits"][split]
        limit = trainer.limit_test_batches if split == "test" else trainer.limit_val_batches
        if isinstance(limit, int) or limit < 1:
            departures.append(f"limit_{split}_batches={limit} may leave examples out.")
        trained_on = (getattr(model, "spec", None) or {}).get("protocol", {})
        departures += [f"In training: {each}" for each in trained_on.get("departures", []) if each not in departures]
        if trainer.state.fn != "fit" and trainer.ckpt_path:
            protocol["checkpoint"] = Path(trainer.ckpt_path).name
        protocol["training_steps"] = trainer.global_step if self._loaded_step is None else self._loaded_step
        return {**protocol, "departures": departures, "benchmark": protocol.get("benchmark", False) and not departures}

    def _path(self, trainer: Trainer) -> Path:
        return Path(self.path).expanduser() if self.path else Path(trainer.default_root_dir, "results.json")


def _scores(trainer: Trainer, split: str) -> dict[str, float]:
    metrics = trainer.callback_metrics.items()
    return {name: float(value) for name, value in metrics if trainer.state.fn != "fit" or name.startswith(split)}
