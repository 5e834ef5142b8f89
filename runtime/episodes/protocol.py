"""What a generator and the processes that play its episodes say to each other.

An episode is one row. It has turns, which the model samples, and segments: token sequences that it was sampled in.
"""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from numpy.typing import NDArray

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages


@dataclass(frozen=True)
class Setup:
    role: EnvironmentRole
    model: Model
    secrets: list[str]


@dataclass(frozen=True, kw_only=True)
class Start:
    id: int = 0  # of this try
    record: Record
    seed: int
    group_seed: int  # the same for all episodes of a prompt
    turn_tokens: int


@dataclass(frozen=True, kw_only=True)
class TurnRequest:
    id: int
    episode: int
    context: list[int]
    seed: int
    max_new_tokens: int
    stop: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Sampled:
    request: int
    tokens: list[int]
    log_probs: list[float]
    versions: list[int]
    is_cut: bool
    experts: NDArray[Any] | None = None  # of the context and all these but the last


class Fault(TypedDict):
    what: str  # such as "`search` raised KeyError"; it quotes no data
    detail: str  # a traceback, which may
    outcome: str


class Account(TypedDict):
    """Plain data, so that a step of the user's can keep episodes in its `state`."""

    turns: int
    tool_errors: int
    retries: int
    fell_back: bool
    reward: float | None  # beside those of its turns
    faults: list[Fault]
    other_conversations: list[Messages]  # an agent's, that the last one does not go on from
    attributes: Record  # the instance's public numbers and texts


@dataclass(kw_only=True)
class Episode:
    account: Account
    messages: Messages = field(default_factory=list)
    completion: str = ""
    truncated: bool = False
    segments: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    targets: list[bool] = field(default_factory=list)
    experts: list[NDArray[Any]] = field(default_factory=list)
    # One for each target:
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Ended:
    episode: int
    result: Episode | Fault


def new_account() -> Account:
    return Account(
        turns=0, tool_errors=0, retries=0, fell_back=False, reward=0.0, faults=[], other_conversations=[], attributes={}
    )
