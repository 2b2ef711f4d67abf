"""Prints each requirement of batchwell and of its users' extras at its floor, for pip."""

import re
import sys
import tomllib
from pathlib import Path

# These fit the floors. pip would try hundreds of others first, or settle on one that is years old.
TEST_TOOLS = ["aiobotocore==2.19.0", "boto3==1.36.3", "datasets==4.1.1"]


def floors():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [
        each
        for name, extra in project["optional-dependencies"].items()
        if name not in ("dev", "bench", "docs")
        for each in extra
    ]
    for requirement in [*project["dependencies"], *extras]:
        if not requirement.startswith("batchwell"):
            match = re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement)
            assert match, f"{requirement} has no floor"
            yield f"{match[1]}=={match[2]}"


if __name__ == "__main__":
    sys.stdout.write("\n".join([*floors(), *TEST_TOOLS]) + "\n")
