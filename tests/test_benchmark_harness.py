import sys

import pytest

from benchmarks.harness import Side, Work, compare


def counting(stop, start=0):
    return Work(lambda: sum(range(start, stop)), lambda: {"total": sum(range(start, stop))})


def side(name, target=None, python=sys.executable, **options):
    return Side(name, "tests.test_benchmark_harness:counting", target, python, options)


def run(*peers):
    return compare("Sums", side("ours"), peers, amount=99, unit="terms/s", arguments={"stop": 99}, passes=2)


def test_table_says_which_targets_are_met_and_which_peers_did_not_run():
    rows = run(side("easy", 0), side("hard", 1e9), side("away", python="no/such/python")).splitlines()[-3:]
    assert [row.split(" | ")[0] for row in rows] == ["| easy", "| hard", "| away"]
    assert "0x, met" in rows[0]
    assert "**missed**" in rows[1]
    assert "not run" in rows[2]


def test_peer_that_does_other_work_is_refused():
    with pytest.raises(ValueError, match="lazy does other work"):
        run(side("lazy", start=50))


def test_side_that_crashes_is_named():
    with pytest.raises(ChildProcessError, match="broken"):
        run(side("broken", start="a"))
