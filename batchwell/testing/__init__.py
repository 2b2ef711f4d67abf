"""Holds any datamodule to batchwell's promises."""

from batchwell.testing.checks import check_datamodule

__all__ = ["check_datamodule"]
