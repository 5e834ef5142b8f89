"""The typed dataflow graph of one step. A call names its inputs by the ids of earlier calls."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distrl.compiler.plan.formulas import COMPARISONS, Formula, Schedule
from distrl.compiler.plan.roles import Symbol

ValueType = Literal[
    "prompts", "examples", "pairs", "samples",
    "rewards", "log_probs", "values", "advantages", "row_values", "token_values",
    "batch", "metrics",
]  # fmt: skip
# Whether there is a number for each row, or for each trained token. Rewards can have both.
Grain = Literal["row", "token", "both"]
NEVER = 10**12  # the period of an evaluation that has none
WEIGHT = "*weight"  # the key of a loss term's own schedule, which no argument can have


@dataclass(frozen=True)
class Guard:
    """`every N`, `when step > N` with any comparison, or `any` of the `options`, each of which is all of its guards."""

    test: Literal["every", "<", "<=", ">", ">=", "==", "!=", "any"]
    value: float
    options: tuple[tuple["Guard", ...], ...] = ()
    # Of an `evaluate` block, whose calls also run before the first step and after the last.
    evaluation: bool = False

    def holds(self, step: int) -> bool:
        if self.test == "any":
            return any(all(guard.holds(step) for guard in option) for option in self.options)
        if self.test == "every":
            return step % self.value == 0
        return bool(COMPARISONS[self.test](step, self.value))


@dataclass(frozen=True, kw_only=True)
class Value:
    type: ValueType
    names: tuple[str, ...] = ()  # what the pipeline calls it
    lineage: str | None = None  # the id of the call that made the rows which it describes
    rows: int | None = None  # None for `batch = all` and workers' batches; the most after a filter; a pair is one row
    group: int = 1  # consecutive rows that share a prompt
    prompt_tokens: int = 0  # the most in a row, before the sampled ones; all of an example's or of a pair's side
    new_tokens: int = 0  # the most sampled tokens in a row
    grain: Grain = "row"  # of rewards
    episodes: bool = False  # the two counts of tokens are then those of one segment, which may be sampled throughout

    @property
    def token_limit(self) -> int:
        """The `max_new_tokens` of its rows, or their environment's `max_tokens`."""
        return self.new_tokens + self.prompt_tokens * self.episodes


@dataclass(frozen=True, kw_only=True)
class _Call:
    id: str  # such as "rollout.generate" or "rollout.generate#2"; it also keys sampling and names timings
    guards: tuple[Guard, ...] = ()
    result: Value | None = None
    # By the name of a field or setting, whose own number is then only that of the first step.
    schedules: dict[str, Schedule] = field(default_factory=dict)

    def runs_at(self, step: int) -> bool:
        return all(guard.holds(step) for guard in self.guards)

    @property
    def evaluates(self) -> bool:
        """Such calls follow all others, and share no value with them."""
        return any(guard.evaluation for guard in self.guards)


@dataclass(frozen=True, kw_only=True)
class Draw(_Call):
    """This step's batch. A data name is drawn at most once a step, and only in steps that use it.

    An evaluation draws every row, in the files' order, and moves no position.
    """

    op: Literal["draw"] = "draw"
    data: str
    uses: tuple[tuple[Guard, ...], ...] = ()  # the guards of each reader, where its own cannot say when one runs

    def runs_at(self, step: int) -> bool:
        used = not self.uses or any(all(guard.holds(step) for guard in guards) for guards in self.uses)
        return used and super().runs_at(step)


@dataclass(frozen=True, kw_only=True)
class Generate(_Call):
    op: Literal["generate"] = "generate"
    role: str
    prompts: str
    n: int = 1
    temperature: float = 1.0
    top_p: float | None = None  # None is the role's
    top_k: int | None = None
    environment: str | None = None
    turn_tokens: int | None = None  # with an environment, the most that are sampled in one turn
    ahead: int = 0  # streamed: the batches of this many later steps are under way too


@dataclass(frozen=True, kw_only=True)
class Score(_Call):
    op: Literal["score"] = "score"
    role: str
    samples: str
    verdicts: str | None = None  # where a generator judges, its samples


@dataclass(frozen=True, kw_only=True)
class Ask(_Call):
    """The prompts of a reward's judge: its rubric, filled in for each sample."""

    op: Literal["ask"] = "ask"
    role: str
    samples: str


@dataclass(frozen=True, kw_only=True)
class GroupScore(_Call):
    """For each row, the reward that `k` samples of its prompt give: the best of them, or the answer of most."""

    op: Literal["group_score"] = "group_score"
    kind: Literal["pass_at", "majority"]
    samples: str
    rewards: str
    k: int
    by: str = "answer"  # which of the reward's results is voted on


@dataclass(frozen=True, kw_only=True)
class Infer(_Call):
    """A pass without gradients: its result's type says whether it gives values, log-probs or entropies."""

    op: Literal["infer"] = "infer"
    role: str
    rows: str
    temperature: float = 1.0
    adapters: bool = True  # without them, a LoRA policy stands in for its reference

    @property
    def entropy(self) -> bool:
        return self.result is not None and self.result.type == "token_values"


@dataclass(frozen=True, kw_only=True)
class Combine(_Call):
    """Arithmetic on values of the same rows."""

    op: Literal["combine"] = "combine"
    rows: str
    formula: Formula
    text: str = field(default="", compare=False)  # as the spec writes it


@dataclass(frozen=True, kw_only=True)
class Field(_Call):
    """A number for each row: one that all such rows have, a column of their data, or a part of their rewards."""

    op: Literal["field"] = "field"
    rows: str  # for a part, the rewards
    kind: Literal["length", "truncated", "chosen", "column", "part"]
    name: str


@dataclass(frozen=True, kw_only=True)
class Overlong(_Call):
    """Rewards that fall from 0 to -1 over the last `buffer` tokens before the generator's limit."""

    op: Literal["overlong"] = "overlong"
    samples: str
    limit: int
    buffer: int


@dataclass(frozen=True, kw_only=True)
class Filter(_Call):
    """Chooses samples by their rewards. While there are too few, `redo` runs up to `refill` times."""

    op: Literal["filter"] = "filter"
    samples: str
    rewards: str
    # The groups whose rewards differ, each group's `k` best, or its best and its worst as a pair.
    keep: Literal["informative", "best", "pairs"] = "informative"
    k: int = 1
    refill: int = 0
    redo: tuple[str, ...] = ()  # every call that `samples` and `rewards` come from, in order, the draw included
    keeps_all: bool = False  # in a rehearsal


@dataclass(frozen=True, kw_only=True)
class KeptRewards(_Call):
    """The rewards by which a filter kept its samples, or else their part of `rewards`, which are of `rows`."""

    op: Literal["kept_rewards"] = "kept_rewards"
    samples: str
    rewards: str | None = None
    rows: str | None = None


@dataclass(frozen=True, kw_only=True)
class Advantage(_Call):
    op: Literal["advantage"] = "advantage"
    kind: Literal["grpo", "rloo", "reinforce", "remax", "gae", "custom"]
    samples: str
    rewards: str
    values: str | None = None  # a critic's, or the rewards that are `remax`'s baseline
    settings: dict[str, Any] = field(default_factory=dict)  # by the language's names, defaults filled in
    function: Symbol | None = None


@dataclass(frozen=True, kw_only=True)
class LossTerm:
    kind: Literal["ppo_clip", "gspo", "cispo", "kl", "entropy", "cross_entropy", "value_loss", "dpo", "custom"]
    weight: float = 1.0
    inputs: dict[str, str] = field(default_factory=dict)  # "advantages" or "log_probs"; any names when custom
    settings: dict[str, Any] = field(default_factory=dict)  # by the language's names, defaults filled in
    schedules: dict[str, Schedule] = field(default_factory=dict)  # of settings, and a further factor under `WEIGHT`
    where: str | None = None  # token values: only those that are not 0 count
    function: Symbol | None = None
    per: Literal["row", "pair", "group"] = "row"  # what the function sees at a time
    reads_old: bool = False  # it may name `old_log_probs`


@dataclass(frozen=True, kw_only=True)
class Train(_Call):
    op: Literal["train"] = "train"
    role: str
    rows: str
    loss: tuple[LossTerm, ...]
    updates: int = 1
    epochs: int = 1
    # A sum over tokens is divided by the mini-batch's trained tokens, by each row's own and then by the rows,
    # or by the rows times the generator's token limit.
    average: Literal["tokens", "rows", "limit"] = "tokens"
    cap: float | None = 2.0  # the largest importance weight; None leaves the loss unweighted
    temperature: float = 1.0  # of the pass: the samples', unless every term reads log-probs at 1
    sampling_temperature: float | None = None  # where a schedule sets it
    old_log_probs: str | None = None  # None where this call's only update gives them, or no term needs them
    stale_samples: bool = False  # the sampler's weights can be older, so sampling can overlap training


@dataclass(frozen=True, kw_only=True)
class MeasureLoss(_Call):
    """A loss over all its rows, from log-probs that were taken without gradients."""

    op: Literal["measure_loss"] = "measure_loss"
    rows: str
    scores: str
    loss: tuple[LossTerm, ...]
    average: Literal["tokens", "rows"] = "tokens"


@dataclass(frozen=True, kw_only=True)
class Sync(_Call):
    """Sends the policy's weights as they are now. A lagged sync stands before the step's first update."""

    op: Literal["sync"] = "sync"
    role: str
    source: str
    hold: bool = False  # set them aside for an `Adopt`; such a call has no guards, and sends the last step's weights
    mix: float = 1.0  # the policy's share in a reference's new weights
    stream: bool = False  # the generator takes them between two tokens; such a call stands after the last update
    temporary: bool = False  # for an evaluation, after which the generator goes back to its older weights


@dataclass(frozen=True, kw_only=True)
class Adopt(_Call):
    """The generator takes up the held weights from after step `max(0, step - behind)`."""

    op: Literal["adopt"] = "adopt"
    role: str
    behind: int


@dataclass(frozen=True, kw_only=True)
class Argument:
    """An earlier call's result, a schedule, or else a constant."""

    call: str | None = None
    schedule: Schedule | None = None
    constant: Any = None


@dataclass(frozen=True, kw_only=True)
class Invoke(_Call):
    """A method of a `worker` role."""

    op: Literal["invoke"] = "invoke"
    role: str
    method: str
    args: tuple[Argument, ...] = ()
    kwargs: dict[str, Argument] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Function(_Call):
    """A function of the user's, which sees the whole batch."""

    op: Literal["function"] = "function"
    function: Symbol
    kwargs: dict[str, Argument] = field(default_factory=dict)
    rows: str | None = None  # that its first value describes
    has_state: bool = False  # it may name `state`


@dataclass(frozen=True, kw_only=True)
class Conform(_Call):
    """Checks what a function or a worker's method returned, and makes of it a value of the declared type."""

    op: Literal["conform"] = "conform"
    returned: str
    rows: str  # that it describes, or that its own rows take the place of
    rewards: str | None = None  # of those rows, for `rewards_of`
    maker: str  # the function or method


@dataclass(frozen=True, kw_only=True)
class Report(_Call):
    op: Literal["report"] = "report"
    name: str
    value: Argument


Call = (
    Draw
    | Generate
    | Score
    | Ask
    | GroupScore
    | MeasureLoss
    | Infer
    | Combine
    | Field
    | Overlong
    | Filter
    | KeptRewards
    | Advantage
    | Train
    | Sync
    | Adopt
    | Invoke
    | Function
    | Conform
    | Report
)
