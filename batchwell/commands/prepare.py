"""The command `prepare`."""

from collections.abc import Sequence

from batchwell.commands.parsing import DataCLI, split_configs


def main(command: str, args: Sequence[str]) -> None:
    """Downloads, indexes and caches every split that is there, and opens each to be sure of it."""
    datamodule = DataCLI(command, *split_configs(args)).prepared_datamodule()
    for split, size in datamodule.split_sizes.items():
        print(f"{split:<9}{size:>11,} examples")
    print(f"The data is ready. Derived files are in {datamodule.cache_dir}")
