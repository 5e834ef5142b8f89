"""What the simulated GPU found."""

from dataclasses import dataclass, field

START = "start"  # in the place of a call: starting the roles, and resuming them


@dataclass(frozen=True, kw_only=True)
class PassCost:
    """Of one micro-batch, or of one decoding step, on one rank."""

    flops: float
    bytes_moved: float
    launches: float
    syncs: float
    roofline_seconds: float


@dataclass
class RankResult:
    peaks: dict[str, int] = field(default_factory=dict)  # bytes, by the calls that it takes part in
    resting: int = 0  # during all others
    passes: dict[str, dict[str, PassCost]] = field(default_factory=dict)  # by role and kind; the slowest of each

    def add_pass(self, role: str, kind: str, cost: PassCost) -> None:
        own = self.passes.setdefault(role, {})
        own[kind] = max(cost, own.get(kind, cost), key=lambda each: each.roofline_seconds)


@dataclass(frozen=True, kw_only=True)
class RoleResult:
    """Memory is of the role's fullest device, with the roles that share it."""

    peak_bytes: int
    estimate_bytes: int
    capacity_bytes: int | None
    device: str  # such as "main[8]"
    call: str  # in which the peak comes
    fits: bool
    simulated: bool  # vLLM and transformers are not, and count at their estimates
    passes: dict[str, PassCost]
