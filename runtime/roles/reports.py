"""The few numbers that workers and the driver send each other."""

from dataclasses import dataclass

from distrl.compiler.plan.conventions import Column


@dataclass(frozen=True, kw_only=True)
class TrainReport:
    """From one dp replica. `shares` add up over the replicas; the rest is the same in all."""

    shares: dict[str, float]
    norms: list[float]
    overflows: int  # fp16 updates that were skipped to lower the loss scale
    lr: float
    tokens: int
    balance: dict[str, float]  # of a mixture's experts


@dataclass(frozen=True, kw_only=True)
class DataReport:
    rows: int
    digest: str = ""
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class RewardNeeds:
    """What a reward's function asks of the data."""

    columns: tuple[Column, ...]
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """What the driver knows of a call of the user's function."""

    seed: int
    step: int
    refill: int
    data_rows: int
    types: dict[str, str]  # of the arguments that are values
