"""Roles, with every setting resolved."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distrl.compiler.plan.edge_schedule import Lags
from distrl.compiler.plan.estimates import Memory
from distrl.compiler.plan.model import Dtype
from distrl.compiler.plan.placement import Groups, Parallel, Part

Dispatch = Literal["broadcast", "scatter", "split", "split_reduce", "rank_zero"]


@dataclass(frozen=True)
class Symbol:
    """A function or class in one of the user's Python files."""

    file: str  # absolute
    name: str


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    kind: Literal["adamw", "muon"] = "adamw"
    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip: float = 1.0  # 0 turns clipping off
    warmup: float = 0  # steps, or below 1 a share of all steps
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Adapters on attention's and dense feed-forward projections; all other weights are frozen."""

    rank: int
    alpha: float
    targets: tuple[str, ...] = ()  # none is all

    def adapts(self, module: str) -> bool:
        """By the end of its name, as peft does."""
        return not self.targets or any(f".{module}".endswith(f".{target}") for target in self.targets)


@dataclass(frozen=True, kw_only=True)
class Training:
    optimizer: Optimizer
    recompute: Literal["none", "selective", "full"] = "none"
    offload: tuple[Literal["activations", "optimizer"], ...] = ()
    overlap_grad_reduce: bool = True
    distributed_optimizer: bool = False
    lora: Lora | None = None
    replay_routing: bool = False  # on its own samples, each token goes to the experts that the sampler chose

    @property
    def uses_muon(self) -> bool:
        return self.optimizer.kind == "muon"

    @property
    def offloadable(self) -> tuple[str, ...]:
        return ("activations",) if self.uses_muon else ("activations", "optimizer")


@dataclass(frozen=True, kw_only=True)
class VllmLimits:
    """The sizes of each vLLM engine, under vLLM's own names."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    kv_cache_memory_bytes: int
    gpu_memory_utilization: float | None  # None where the device's memory is not known


@dataclass(frozen=True, kw_only=True)
class Generation:
    max_new_tokens: int
    cache_tokens: int  # the most tokens in one replica's KV cache at a time
    min_new_tokens: int = 0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    stop: tuple[str, ...] = ()
    # The policy whose tensors it uses in place of its own, so that a sync copies nothing.
    shares_weights_with: str | None = None
    # Its weights can be older than its policy's when a step ends, so checkpoints hold them too.
    checkpointed: bool = False
    # Its policy's adapters. It applies them unmerged, since 16-bit weights would round most of their product away.
    lora: Lora | None = None
    # Its source is rounded to this as it loads, so that it starts from its policy's very values.
    policy_dtype: Dtype | None = None
    replay_routing: bool = False  # its policy does, so samples carry their experts
    engine: Literal["native", "vllm"] = "native"
    layout_independent: bool = True  # whether its tokens are the same under any layout and batching
    vllm: dict[str, Any] = field(default_factory=dict)  # the spec's further settings
    vllm_limits: VllmLimits | None = None  # filled in last

    def cuts_of(self, top_p: float | None, top_k: int | None) -> tuple[float, int]:
        """Of a call that may have its own."""
        return top_p or self.top_p, self.top_k if top_k is None else top_k


@dataclass(frozen=True, kw_only=True)
class Following:
    """Of a reference that syncs from a policy. Checkpoints hold its weights."""

    lora: Lora | None = None  # its policy's adapters, which are all that a sync then brings
    averages: bool = False  # it keeps a moving average on the host, in fp32, since 16 bits would round small steps away


@dataclass(frozen=True, kw_only=True)
class Edge:
    """The ends of a U-shaped split: the embedding, the first and last layers, the head and the loss."""

    processes: str
    parallel: Parallel
    first_layers: int
    last_layers: int
    latency: float | None = None  # seconds, one way
    bandwidth: float | None = None  # bytes/s
    lags: Lags | None = None  # filled in last, as the role's `parts` are


@dataclass(frozen=True, kw_only=True)
class ModelRole:
    kind: Literal["policy", "critic", "reference", "generator", "reward_model"]
    model: str
    dtype: Dtype
    parameters: int
    processes: str
    parallel: Parallel
    layers: tuple[int, ...]  # of each of the pp * vpp stages, in the model's order
    # A pass on one dp rank is limited by rows or by tokens: exactly one is set.
    micro_batch: int | None = None
    micro_tokens: int | None = None
    park: tuple[Literal["weights", "optimizer"], ...] = ()
    training: Training | None = None
    generation: Generation | None = None
    following: Following | None = None
    edge: Edge | None = None
    megatron: dict[str, Any] = field(default_factory=dict)
    # Filled in last: legality, memory and cost need the sizes alone.
    groups: Groups | None = None
    memory: Memory | None = None
    parts: tuple[Part, ...] = ()  # on its own pool, and then on its edge if it has one

    @property
    def on_vllm(self) -> bool:
        return self.generation is not None and self.generation.engine == "vllm"

    @property
    def shards_weights(self) -> bool:
        """On the transformers engine: whether FSDP2 cuts them over the dp ranks."""
        return self.training is not None and self.training.distributed_optimizer and self.parallel.dp > 1

    @property
    def replays_routing(self) -> bool:
        settings = self.training or self.generation
        return settings is not None and settings.replay_routing

    @property
    def lora(self) -> Lora | None:
        """The adapters that it trains or samples with."""
        settings = self.training or self.generation or self.following
        return settings.lora if settings else None


@dataclass(frozen=True, kw_only=True)
class RewardRole:
    """A reward that is the user's function, a built-in rule or a judge: exactly one of the three is set."""

    kind: Literal["reward"] = "reward"
    function: Symbol | None = None
    rule: Literal["exact_match", "regex", "math_verify"] | None = None
    judge: str | None = None  # a generator's name, or a URL
    rubric: str | None = None  # the judge's, as text
    args: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the function, rule or judge
    gives_answers: bool = False  # a rule also says what each completion answered, for a vote
    workers: int = 1
    timeout: float = 60.0  # seconds, for one call of the function
    retries: int = 0
    fallback: float | None = None
    stays_on: str | None = None  # the pool on whose nodes it must run, because the rows that it reads must
    reads_episodes: bool = False  # `messages` is then the conversation, and no column


@dataclass(frozen=True, kw_only=True)
class EnvironmentRole:
    """It has an `agent`, or any of `tools`, `mcp` and a class. Its processes are beside each replica of a generator."""

    kind: Literal["environment"] = "environment"
    tools: tuple[Symbol, ...] = ()
    mcp: tuple[str, ...] = ()
    environment_class: Symbol | None = None
    agent: Symbol | None = None
    max_turns: int
    max_tokens: int
    concurrency: int | None = None
    args: dict[str, Any] = field(default_factory=dict)
    workers: int = 1
    timeout: float = 60.0  # seconds
    retries: int = 0
    fallback: float | None = None
    folder: str | None = None  # the spec's, in which MCP commands start
    rehearsed: bool = False  # a random model never ends a turn or calls a tool, so that is done for it

    @property
    def symbols(self) -> list[Symbol]:
        return [it for it in (*self.tools, self.environment_class, self.agent) if it]


def is_url(server: str) -> bool:
    """Of a `judge`, or an item of `mcp`."""
    return server.lower().startswith(("http://", "https://"))


@dataclass(frozen=True, kw_only=True)
class Method:
    dispatch: Dispatch
    returns: Literal["batch", "metrics"] = "batch"  # a `Conform` makes any other type of a batch


@dataclass(frozen=True, kw_only=True)
class WorkerRole:
    kind: Literal["worker"] = "worker"
    worker_class: Symbol
    args: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Method]
    processes: str
    parallel: Parallel


Role = ModelRole | RewardRole | EnvironmentRole | WorkerRole
Deviceless = RewardRole | EnvironmentRole
