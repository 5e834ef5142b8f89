"""Hooks for mkdocs. The pages link to files outside docs/, as the repository has them; these give each a page."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_DOCS = Path(__file__).resolve().parents[1]
_ROOT = _DOCS.parent
_SPECS = _ROOT / "specs"
_FROM_ROOT = ("CHANGELOG.md", "CONTRIBUTING.md")
_LANGUAGES = {".dsl": "dsl", ".py": "python"}
_LINK = re.compile(r"(?<=\]\()(?!\w+:)([^)#\s]+)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in _FROM_ROOT:
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / name)))
    files.append(File.generated(config, "specs/index.md", content=_examples()))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    folder = _ROOT if name in _FROM_ROOT else _DOCS
    return markdown if name == "specs/index.md" else _LINK.sub(lambda link: _in_site(folder, link[0]), markdown)


def _in_site(folder: Path, link: str) -> str:
    target = Path(os.path.normpath(folder / link))
    if target.is_relative_to(_SPECS):
        return "specs/index.md" + ("" if target == _SPECS else f"#{_anchor(target)}")
    return str(target.relative_to(_DOCS if target.is_relative_to(_DOCS) else _ROOT))


def _anchor(path: Path) -> str:
    """That of a heading which names the path."""
    return re.sub(r"[/.]", "", str(path.relative_to(_ROOT)))


def _examples() -> str:
    parts = ["# Example specs", "These files are in a clone of the repository, with their data in `specs/data`."]
    sources = sorted(path for path in _SPECS.rglob("*") if path.suffix in _LANGUAGES)
    for folder in sorted({path.parent for path in sources}):
        parts.append(f"## `{folder.relative_to(_ROOT)}`")
        for path in (path for path in sources if path.parent == folder):
            text = path.read_text(encoding="utf-8")
            parts += [f"### `{path.relative_to(_ROOT)}`", f"```{_LANGUAGES[path.suffix]}\n{text}```"]
    return "\n\n".join(parts)
