"""How a run tells a person what it is doing."""

from typing import Any


class Observer:
    """Hears nothing. A subclass overrides what it wants to show."""

    def status(self, text: str) -> None:
        """What the run is waiting for now."""

    def note(self, text: str) -> None:
        """Something worth a line that stays."""

    def warn(self, text: str) -> None:
        """Something that is wrong, though the run goes on."""

    def started(self, first_step: int, last_step: int) -> None:
        """The workers are ready. It comes again after a restart, and when the last step moves."""

    def stepped(self, metrics: dict[str, Any]) -> None:
        """A step's line of metrics.jsonl."""
