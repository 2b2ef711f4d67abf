"""The command `compare`."""

import argparse
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchwell.cli import COMMANDS
from batchwell.runs.saved_config import is_saved_config, read_config
from batchwell.scores.comparison import Run, compare
from batchwell.scores.results import UNCERTAINTIES, Results

log = logging.getLogger(__name__)

# An underscore between two letters is no markup, and is common in the names of options.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")


def main(command: str, args: Sequence[str]) -> None:
    """Prints the scores of runs as tables."""
    parser = argparse.ArgumentParser(f"batchwell {command}", description=COMMANDS[command][1])
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run's folder, or a folder above some.")
    parser.add_argument("--split", choices=("val", "test"), help="By default test, or val for a run without.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of Markdown.")
    options = parser.parse_intermixed_args(args)
    folders = {folder.resolve(): folder for given in options.runs for folder in _run_folders(given)}
    runs = [run for folder in folders.values() if (run := _read_run(folder, options.split))]
    if not runs:
        raise ValueError("None of these runs has a score. batchwell test takes them.")
    tables = compare(runs)
    print(
        json.dumps({"tables": tables}, indent=2, default=str) if options.json else "\n\n".join(map(_markdown, tables))
    )


def _run_folders(path: Path) -> list[Path]:
    if path.is_file():
        path = path.parent
    found = []
    for folder, subfolders, names in os.walk(path, followlinks=True):
        # Links are followed, save those that lead back up.
        here = Path(folder).resolve()
        subfolders[:] = sorted(name for name in subfolders if not here.is_relative_to((here / name).resolve()))
        if "results.json" in names or is_saved_config(Path(folder, "config.yaml")):
            found.append(Path(folder))
    if not found:
        raise FileNotFoundError(f"There is no run in {path}: no folder there has a results.json.")
    return found


def _read_run(folder: Path, split: str | None) -> Run | None:
    try:
        results = Results(folder / "results.json")
        config = read_config(folder / "config.yaml") if is_saved_config(folder / "config.yaml") else {}
    except ValueError as error:
        log.warning("Leaving out %s: %s", folder, error)
        return None
    for each in [split] if split else ["test", "val"]:
        if (scores := results.scores(each)) and (protocol := results.protocol(each)):
            return Run(str(folder), each, scores, protocol, config)
    log.warning("Leaving out %s, which has no %s score.", folder, split or "test or validation")
    return None


def _markdown(table: dict[str, Any]) -> str:
    rows = table["rows"]
    title = f"{table['dataset'] or 'Other data'}, {table['split']} split"
    parts = [f"## {_text(title)}" + ("" if table["benchmark"] else " (not the benchmark)")]
    notes = [*table["set_apart_because"], *table["departures"]]
    parts += ["\n".join(f"- {_text(note)}" for note in notes)] if notes else []
    metrics = sorted(
        {name for row in rows for name in row["metrics"] if not name.endswith(UNCERTAINTIES)},
        key=lambda name: (name != table["metric"], name),
    )
    header = [*map(_text, [*rows[0]["settings"], *metrics]), "runs", "folder"]
    cells = [
        [
            *(_text(value) for value in row["settings"].values()),
            *(_score(row["metrics"].get(name), row["count"]) for name in metrics),
            str(row["count"]),
            _text(row["runs"][0] + ", ..." * (len(row["runs"]) > 1)),
        ]
        for row in rows
    ]
    parts.append("\n".join(_lines(header, cells)))
    if figures := table["published"]:
        cells = [
            [_text(each["system"]), _number(each["score"], each["score"]), _text(each["source"])] for each in figures
        ]
        parts.append("\n".join(_lines(["Published", _text(table["metric"]), "Source"], cells)))
    return "\n\n".join(parts)


def _lines(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(cells)} |"


def _score(score: dict[str, Any] | None, num_runs: int) -> str:
    if score is None or score["mean"] is None:
        return "" if score is None else "not finite"
    text = _number(score["mean"], score["mean"])
    text += "" if score["std"] is None else f" ± {_number(score['std'], score['mean'])}"
    return text if score["count"] == num_runs else f"{text} ({score['count']} of them)"


def _number(value: float, scale: float) -> str:
    return f"{value:.2f}" if abs(scale) >= 10 else f"{value:.4f}"


def _text(value: object) -> str:
    """A value as Markdown that shows it literally, on one line."""
    if not isinstance(value, str):
        value = "" if value in (None, {}) else json.dumps(value, ensure_ascii=False, default=str)
    shown = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in value)
    return _MARKUP.sub(r"\\\g<0>", shown)
