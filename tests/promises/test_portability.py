"""What Windows does not have, taken away."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import FAMILIES

SCRIPT = """
import os, sys
from functools import partial
from pathlib import Path

import batchwell.commands.run
from tests.support.jobs import make_job, train

for name in ("pread", "preadv", "pwrite", "fork", "sysconf", "posix_fadvise", "getuid", "O_CLOEXEC", "O_DIRECTORY"):
    vars(os).pop(name, None)
sys.modules["resource"] = None
for family in sys.argv[2:]:
    print(family, train(partial(make_job, family, Path(sys.argv[1])), save_in=family, max_epochs=1).trainer.global_step)
"""


@pytest.mark.matrix
def test_every_family_trains_without_posix_calls(corpora, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "BATCHWELL_CACHE": str(tmp_path / "new")}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, corpora, *FAMILIES], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert "images 6" in result.stdout
    assert "video 6" in result.stdout
