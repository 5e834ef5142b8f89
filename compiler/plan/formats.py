"""One rule for every file that distrl stores: an older version is brought up to date, and a newer one is refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Document = dict[str, Any]
Step = Callable[[Document], None]  # changes the JSON document in place


class NewerFormatError(Exception):
    """The file is whole, and was written by a later release."""


@dataclass(frozen=True)
class Format:
    version: int
    # What turns the version before each one into it. A version that only adds fields with defaults needs none.
    steps: Mapping[int, Sequence[Step]] = field(default_factory=dict)

    def version_of(self, document: object, name: object) -> int:
        """Raises ValueError if the document gives none."""
        found = document.get("format_version") if isinstance(document, dict) else None
        if not isinstance(found, int) or isinstance(found, bool) or found < 1:
            raise ValueError("it has no `format_version`")
        if found > self.version:
            raise NewerFormatError(
                f"{name} has format version {found}, and this distrl reads up to {self.version}; upgrade distrl"
            )
        return found

    def upgrade(self, document: Document, name: object) -> None:
        for version in range(self.version_of(document, name) + 1, self.version + 1):
            for step in self.steps.get(version, ()):
                step(document)
            document["format_version"] = version
