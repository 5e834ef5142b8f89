"""Puts the script, the style and the runs' data into one HTML file."""

import base64
import time
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from string import Template

from distrl.cli.reporting.blocks import pack, to_json
from distrl.cli.reporting.runs import Run
from distrl.cli.reporting.samples import Samples

_ASSETS = files(__package__) / "assets"
# A page without files beside it cannot import modules, so these are joined into one.
_SCRIPTS = ("dom", "state", "store", "series", "chart", "curves", "table", "group", "samples", "prompts", "settings")
_MARK = b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="distrl report">\n'


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK


def render(runs: list[Run], samples: Samples) -> bytes:
    """The text comes last, so the curves show while the browser still reads it."""
    index = {
        "runs": [run.read(samples) for run in runs],
        "previews": samples.prompts.previews(),
        "starts": {"prompts": samples.prompts.blocks.starts, "completions": samples.completions.starts},
        "share": samples.share,
        "written": time.time(),
    }
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in (*_SCRIPTS, "main"))])
    style = _asset("page.css")
    # The browser itself then refuses any request, and any script but ours.
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; base-uri 'none'"
    head = Template(_asset("page.html")).substitute(
        policy=policy, style=style, script=script, index=pack(to_json(index)).decode()
    )
    # A browser reads a comment faster than any other text.
    blocks = (
        b'<data id="%s-%d"><!--%s--></data>\n' % (kind, number, block)
        for kind, store in ((b"prompts", samples.prompts.blocks), (b"completions", samples.completions))
        for number, block in enumerate(store.packed())
    )
    return b"".join([_MARK, head.encode(), *blocks])


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(sha256(text.encode()).digest()).decode()}'"
