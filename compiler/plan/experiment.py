"""How long a run lasts, what it reads and what it records."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SITE_FOLDER = "distrl-site"  # beside data that stays on a pool, unless it has a `checkpoint_folder`


def site_beside(path: str) -> Path:
    """For a glob, in the last folder that it names in full."""
    return next(it for it in Path(path).parents if not set("*?") & set(str(it))) / SITE_FOLDER


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    every: int | None = None  # steps
    seconds: float | None = None  # between saves; None leaves it to the run
    keep: int | None = 2  # None is all
    best: str | None = None  # an evaluation's metric, whose best step is kept too
    best_is_lowest: bool = False
    final: bool = True
    allow_changed_data: bool = False

    @property
    def any(self) -> bool:
        """Whether the run saves without being asked to stop."""
        return bool(self.final or self.every or self.seconds or self.best)


@dataclass(frozen=True, kw_only=True)
class Log:
    samples: int | None = 4  # completions of each scoring call that go into samples.jsonl; None is all
    tensorboard: bool = False
    wandb: str | None = None  # a Weights & Biases project, or "team/project"
    wandb_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Experiment:
    name: str
    steps: int | None = None  # with 0, it only evaluates
    passes: float | None = None  # over `training_data`, whose size is known only when it is read
    training_data: str | None = None
    seed: int = 0
    restarts: int = 0
    timeout: float = 1800.0  # seconds for which a call may go without progress
    checkpoint: Checkpoints = Checkpoints()
    log: Log = Log()


@dataclass(frozen=True, kw_only=True)
class Data:
    kind: Literal["prompts", "examples", "pairs", "random"]
    model: str | None  # whose tokenizer and vocabulary encode it; None when only workers read it
    paths: tuple[str, ...] = ()  # absolute files, folders and globs, or URLs; of a mixture, those of all its sources
    split: str | None = None
    subset: str | None = None
    batch: int | None  # None is all rows
    max_tokens: int
    overlong: Literal["error", "drop", "truncate_left", "truncate_right"] = "error"
    shuffle: bool = True
    stays_on: str | None = None
    checkpoint_folder: str | None = None  # on that pool's nodes
    columns: dict[str, str] = field(default_factory=dict)  # our name for a column, to the file's
    needs: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the columns that each reward role requires
    nullable: dict[str, tuple[str, ...]] = field(default_factory=dict)  # those that it requires, but not in every row
    numeric: tuple[str, ...] = ()  # the columns that the pipeline computes with
    chat_template: str | None = None  # its text, in place of the model's
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, "Data"] = field(default_factory=dict)  # of a mixture, each with all that its rows are read by
    # Of a source:
    weight: float | None = None
    rewards: tuple[str, ...] | None = None  # the roles that score it; None is all

    @property
    def parts(self) -> dict[str, "Data"]:
        """A mixture's sources. Other data is its own one part, without a name."""
        return self.sources or {"": self}

    def scored_by(self, role: str) -> list[str]:
        """The names of the parts."""
        return [name for name, part in self.parts.items() if part.rewards is None or role in part.rewards]


@dataclass(frozen=True, kw_only=True)
class Health:
    tolerance: float = 0.05
    every: int = 10
    on_slow: Literal["warn", "stop"] = "warn"
