"""MkDocs hooks that add the README, the examples and the API reference to the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
PACKAGES = [
    f"batchwell{name}"
    for name in (
        "",
        ".datamodules",
        ".transforms",
        ".models",
        ".models.layers",
        ".models.metrics",
        ".callbacks",
        ".decoding",
        ".testing",
        ".synthetic",
    )
]


def on_config(config: Any) -> None:
    """Lists one page of the reference for each package."""
    config.nav[-1]["API reference"] = [{package: f"api/{package}.md"} for package in PACKAGES]


def on_files(files: Files, config: Any) -> None:
    """Adds what lies outside `docs`."""
    examples = sorted(path for path in (ROOT / "examples").iterdir() if path.is_file())
    pages = {f"api/{package}.md": f"::: {package}" for package in PACKAGES}
    pages["examples/index.md"] = "# Examples\n\n" + "".join(f"- [{path.name}]({path.name})\n" for path in examples)
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md"):
        pages[name.replace("README", "index")] = re.sub(r'(\]\(|src=")docs/', r"\1", (ROOT / name).read_text("utf-8"))
    for path in [*examples, ROOT / "LICENSE", ROOT / "CITATION.cff"]:
        pages[path.relative_to(ROOT).as_posix()] = path.read_text("utf-8")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown: str, **context: Any) -> str:
    """Points the links that leave `docs` at the added files."""
    return markdown.replace("](../", "](").replace("](examples)", "](examples/index.md)").replace("](README", "](index")
