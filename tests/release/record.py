"""Pins what was new in the latest release. Run it only on that release, whose checkout comes first on the path:

PYTHONPATH=/path/to/release python tests/release/record.py
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

import batchwell

sys.path.insert(0, str(Path(__file__).parents[2]))  # for these tests, now that the release's batchwell is imported

from tests.release import cases, cases_0_2


def save(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items())
    (cases.PINS_0_2 / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record():
    cases.write_data(Path("data"))
    shutil.rmtree(cases.PINS_0_2, ignore_errors=True)
    cases.PINS_0_2.mkdir()
    places = [(name, world_size) for name in cases_0_2.DATAMODULES for world_size in (1, 2)]
    save("batches.json", {f"{name} on {size}": cases.first_batches(name, size) for name, size in places})
    resumed = {}
    for name in cases_0_2.RUNS:
        cases.start_run(name)
        cases.evaluate_run(name)
        skipped = shutil.ignore_patterns("logs", "pictures", "best.ckpt")
        shutil.copytree(f"runs/{name}", cases.PINS_0_2 / "runs" / name, ignore=skipped)
        resumed[name] = cases.resume_run(name)
    save("resumed.json", resumed)


if __name__ == "__main__":
    assert not batchwell.__file__.startswith(sys.path[0]), "Put the release's checkout first on PYTHONPATH."
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["BATCHWELL_CACHE"] = f"{folder}/cache"
        record()
