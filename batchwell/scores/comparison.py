"""Grouping runs into tables of comparable scores, and into rows of runs that differ only by seed."""

import json
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

from batchwell.scores.columns import run_settings
from batchwell.scores.departures import IN_TRAINING, stored_departures
from batchwell.scores.published import BENCHMARKS, Figure

log = logging.getLogger(__name__)

_HEADLINES = ("nll", "per", "wer", "gap", "accuracy")
# What decides a score's meaning, besides the examples and the departures.
_SCORING_RULES = (
    "dataset",
    "release",
    "binarization",
    "scoring",
    "scored_phones",
    "text_normalization",
    "top_k",
    "split_size",
)


class Run(NamedTuple):
    """The scores of one split of a run, with their protocol and the run's config, which may be empty."""

    folder: str
    split: str
    scores: Mapping[str, float | None]
    protocol: Mapping[str, Any]
    config: Mapping[str, Any]

    @property
    def departures(self) -> list[str]:
        return stored_departures(self.protocol, self.split)


def compare(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """The tables, as plain values. Those of benchmarks come first, then the larger ones."""
    groups = sorted(_group(runs, _meaning), key=lambda group: (bool(group[0].departures), -len(group)))
    return [_table(group, _meaning(groups[0][0])) for group in groups]


def _table(runs: list[Run], first: dict[str, Any]) -> dict[str, Any]:
    meaning, protocol, split = _meaning(runs[0]), runs[0].protocol, runs[0].split
    groups = _group(runs, _settings)
    settings = [_settings(group[0]) for group in groups]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]
    benchmark = BENCHMARKS.get(str(protocol.get("dataset"))) if meaning["benchmark"] else None
    figures: Sequence[Figure] = ()
    # YouTube-8M is published on its validation shards, which are its test split too.
    if benchmark and split == "test" and benchmark.figures_need.items() <= protocol.items():
        figures = benchmark.figures
    return {
        "dataset": protocol.get("dataset"),
        "split": split,
        "metric": f"{split}/{benchmark.metric}" if benchmark else meaning["metrics"][0],
        "benchmark": meaning["benchmark"],
        "departures": list(dict.fromkeys(departure for run in runs for departure in run.departures)),
        "set_apart_because": _differences(meaning, first),
        "rows": [
            _row(group, {name: each.get(name) for name in differing})
            for group, each in zip(groups, settings, strict=True)
        ],
        "published": [figure._asdict() for figure in figures],
    }


def _row(runs: list[Run], settings: dict[str, Any]) -> dict[str, Any]:
    # A copy of a run is no further sample, and would shrink the deviation.
    distinct = [group[0] for group in _group(runs, lambda run: [_seeds(run), run.scores])]
    metrics = {}
    for name in dict.fromkeys(name for run in distinct for name in run.scores):
        values = [value for run in distinct if (value := run.scores.get(name)) is not None and isfinite(value)]
        metrics[name] = {
            "mean": statistics.fmean(values) if values else None,
            "std": statistics.stdev(values) if len(values) > 1 else None,
            "count": len(values),
        }
    seeds = [_seeds(run)[0] for run in distinct]
    for twins in _group((run for run in distinct if _seeds(run)[0] is not None), _seeds):
        if len(twins) > 1:
            log.warning(
                "%s have the same settings and seed, but not the same scores.", ", ".join(run.folder for run in twins)
            )
    return {
        "settings": settings,
        "count": len(distinct),
        "metrics": metrics,
        "seeds": seeds,
        "runs": [run.folder for run in runs],
    }


def _meaning(run: Run) -> dict[str, Any]:
    """All that two runs must share for their scores to be comparable."""
    protocol, departures = run.protocol, run.departures
    headlines = [name for name in (f"{run.split}/{metric}" for metric in _HEADLINES) if name in run.scores]
    meaning = {
        "split": run.split,
        "metrics": headlines[:1] or sorted(run.scores),
        **{name: protocol.get(name) for name in (*_SCORING_RULES, f"{run.split}_importance_samples")},
        "benchmark": not departures,
        "departures": sorted(departure for departure in departures if not departure.startswith(IN_TRAINING)),
        "examples": protocol.get("split_digest") if departures else None,  # a benchmark's are verified
    }
    if "versions" not in protocol:  # nothing says which of its steps were harmless
        meaning |= {name: protocol.get(name) for name in ("transforms", "device_transforms")}
    return meaning


def _differences(meaning: dict[str, Any], first: dict[str, Any]) -> list[str]:
    differing = [name for name in {**first, **meaning} if meaning.get(name) != first.get(name)]
    if basic := [name for name in differing if name in ("split", "dataset")]:
        differing = basic
    reasons = []
    for name in differing:
        if name == "examples" and meaning[name] and first[name]:
            reasons.append("It scores other examples than the first table.")
        elif name == "departures" or (name == "benchmark" and "departures" not in differing):
            reasons.append("It departs from the benchmark in other ways than the first table.")
        elif name not in ("examples", "benchmark"):
            reasons.append(f"Its {name} is {meaning.get(name)}, and the first table's is {first.get(name)}.")
    if differing and not reasons:
        reasons.append("It is not known to score the same examples as the first table.")
    return reasons


def _settings(run: Run) -> dict[str, Any]:
    return run_settings(run.protocol, run.config)


def _seeds(run: Run) -> list[Any]:
    stage = (run.protocol.get("training") or [{}])[-1]
    return [stage.get("seed", run.config.get("seed_everything")), stage.get("data_seed")]


def _group(runs: Iterable[Run], key: Callable[[Run], object]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(key(run), sort_keys=True, default=str)].append(run)
    return list(groups.values())
