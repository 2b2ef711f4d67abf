import re
import sys

import pytest

from benchmarks.harness import Side, Work, compare


def counting(stop, start=0):
    return Work(lambda: sum(range(start, stop)), lambda: {"total": sum(range(start, stop))})


def side(name, python=sys.executable, **options):
    return Side(name, "tests.test_benchmark_harness:counting", python, options)


def run(*peers):
    return compare("Sums", side("ours"), peers, amount=99, unit="terms/s", arguments={"stop": 99}, passes=2)


def test_table_gives_each_peers_ratio_and_says_which_did_not_run():
    rows = run(side("near"), side("away", python="no/such/python")).splitlines()[-2:]
    assert [row.split(" | ")[0] for row in rows] == ["| near", "| away"]
    assert re.fullmatch(r"\d+\.\d\dx", rows[0].split(" | ")[2])
    assert "not run" in rows[1]


def test_peer_that_does_other_work_is_refused():
    with pytest.raises(ValueError, match="lazy does other work"):
        run(side("lazy", start=50))


def test_side_that_crashes_is_named():
    with pytest.raises(ChildProcessError, match="broken"):
        run(side("broken", start="a"))


@pytest.mark.matrix
def test_the_cuda_benchmark_saves_each_row_and_survives_a_part_that_fails(monkeypatch):
    # Not at the top, since each side of the other tests imports this file.
    from benchmarks import cuda
    from tests.support.helpers import read_json_lines

    monkeypatch.setattr(cuda, "JOBS", {name: cuda.JOBS[name] for name in ("mnist-iwae", "youtube8m-logistic")})
    with pytest.raises(SystemExit, match="failed: mnist-dreg"):  # there is no MNIST here
        cuda.main(["mnist-dreg", "feeding", "models", "--device=cpu", "--minutes=0.02", "--output=rows.jsonl"])
    rows = read_json_lines("rows.jsonl")
    assert [row["part"] for row in rows] == ["feeding"] * 4 + ["models"] * 2
    assert all(row["steps"] >= 2 and row["share between steps"] < 0.9 for row in rows[4:])
