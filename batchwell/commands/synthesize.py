"""The command `synthesize`."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from batchwell.cli import COMMANDS
from batchwell.commands.parsing import Parser
from batchwell.synthetic.timit import write_timit
from batchwell.synthetic.youtube8m import write_youtube8m

# Each corpus's generator, and a config to try on it.
_CORPORA: dict[str, tuple[Callable[..., Path], str]] = {
    "timit": (write_timit, "timit-ctc"),
    "youtube8m": (write_youtube8m, "youtube8m-logistic"),
}


def main(command: str, args: Sequence[str]) -> None:
    """Writes a synthetic corpus. Its options are the generator's arguments."""
    parser = Parser(prog=f"batchwell {command}", description=COMMANDS[command][1])
    corpora = parser.add_subcommands(dest="corpus")
    for name, (write, _) in _CORPORA.items():
        options = Parser(description=(write.__doc__ or "").splitlines()[0])
        options.add_argument("folder", type=str, help="Where to write it.")
        options.add_function_arguments(write, skip={"folder"})
        corpora.add_subcommand(name, options, help=options.description)
    config = parser.parse_args(list(args))
    write, example = _CORPORA[config.corpus]
    folder = write(**config[config.corpus].as_dict())
    print("Wrote a synthetic corpus. Try it:")
    print(f"  batchwell fit --config {example} --data.data_dir {shlex.quote(str(folder))}")
