"""Runs the command line as `python -m batchwell`."""

from batchwell.cli import main

if __name__ == "__main__":
    main()
