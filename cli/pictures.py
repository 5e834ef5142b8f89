"""Saves figures, over an earlier picture of distrl's but no other file."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from distrl.runtime.files import refuse_foreign, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 130
_POINTS_PER_INCH = 72
_VECTOR_SIZE = re.compile(rb'(?:viewBox="|/MediaBox \[ )0 0 (\d+(?:\.\d+)?) (\d+(?:\.\d+)?)')

Fits = Callable[[float, float], bool]  # whether the command draws figures of that width and height, in inches


def check_replaceable(path: Path, fits: Fits, remedy: str) -> None:
    """Not every format can carry a mark, so a picture is known by its maker, resolution and size."""
    refuse_foreign([path], lambda it: (size := _inches(it)) is not None and fits(*size), remedy)


def save(figure: "Figure", path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:], dpi=_DPI)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())


def _inches(path: Path) -> tuple[float, float] | None:
    from PIL import Image

    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        is_ours = round(image.info.get("dpi", (0,))[0]) == _DPI and (image.format != "PNG" or "Software" in image.info)
        return (image.width / _DPI, image.height / _DPI) if is_ours else None
    content = path.read_bytes() if path.suffix.lower() in (".svg", ".pdf") else b""
    if b"Matplotlib v" in content and (found := _VECTOR_SIZE.search(content)):
        return float(found[1]) / _POINTS_PER_INCH, float(found[2]) / _POINTS_PER_INCH
    return None
