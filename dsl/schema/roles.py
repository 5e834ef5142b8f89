"""Roles. A class's docstring and its keys' descriptions are the language reference."""

from typing import Annotated, Any, Literal

from distrl.dsl import limits
from distrl.dsl.schema.base import Auto, Count, CountFromZero, MaybeCount, NotNegative, Schema, Switch, key, nested
from distrl.dsl.schema.blocks import Bandwidth, Latency
from distrl.dsl.schema.forms import (
    Choice,
    Constant,
    Flag,
    Line,
    Many,
    Measure,
    OrWord,
    Placement,
    PythonName,
    Real,
    Reference,
    RoleOrUrl,
    Several,
    StepsOrShare,
    Template,
    Variable,
    Whole,
)
from distrl.dsl.values import PoolSlice, Quoted, Symbol

Dispatch = Literal["broadcast", "scatter", "split", "split_reduce", "rank_zero"]
VERL_DISPATCH = {
    "one_to_all": "broadcast",
    "all_to_all": "scatter",
    "dp_compute": "scatter",
    "dp_compute_proto": "split",
    "megatron_compute_proto": "split",
    "dp_compute_metric": "split_reduce",
}

_RANKS = Whole(1, limits.DEVICES)
Ranks = Annotated[int | Auto, OrWord(_RANKS)]
Slices = Annotated[tuple[PoolSlice, ...], Placement()]
Arguments = dict[str, Annotated[Any, Constant()]]
Parked = tuple[Literal["weights", "optimizer"], ...]


class Parallel(Schema):
    dp: Annotated[int | Auto | None, OrWord(_RANKS)] = key(
        "Data-parallel replicas.", None, shown="what the other sizes leave"
    )
    tp: Ranks = key("Tensor-parallel ranks. Sequence parallelism follows from it.", 1)
    pp: Ranks = key("Pipeline stages.", 1)
    vpp: Ranks = key("Interleaved chunks of layers on each pipeline stage.", 1)
    cp: Ranks = key("Context-parallel ranks, which split each row's tokens.", 1)
    ep: Ranks = key("Expert-parallel ranks. It divides `dp * tp * cp`.", 1)
    expert_tp: Ranks = key("Tensor-parallel ranks inside each expert.", 1)
    layers: Annotated[tuple[int, ...] | None, Many(Whole(0))] = key(
        "The layers of each stage, in the model's order.", None, shown="an even split"
    )


class Optimizer(Schema):
    kind: Annotated[Literal["adamw", "muon"], Choice("adamw", "muon")] = key(
        "`muon` updates the layers' matrices with Muon, and all else with AdamW.", "adamw"
    )
    lr: NotNegative = key("The learning rate.")
    betas: Annotated[tuple[float, float], Many(Real(least=0, below=1), length=2)] = key(
        "The decay of Adam's two moments.", (0.9, 0.999)
    )
    eps: Annotated[float, Real(above=0)] = key("Added to Adam's denominator.", 1e-8)
    weight_decay: NotNegative = key("Decoupled weight decay, never applied to norms or biases.", 0.0)
    clip: NotNegative = key("The largest gradient norm; 0 turns clipping off.", 1.0)
    warmup: Annotated[float, StepsOrShare()] = key("How long the learning rate rises from zero.", 0)
    schedule: Annotated[Literal["constant", "linear", "cosine"], Choice("constant", "linear", "cosine")] = key(
        "How the learning rate falls after the warm-up.", "constant"
    )
    min_lr: NotNegative = key("The rate that `linear` and `cosine` fall towards.", 0.0)


class Lora(Schema):
    rank: Count = key("The rank of each adapter.")
    alpha: Annotated[float | None, Real(above=0)] = key(
        "Adapters are scaled by `alpha / rank`.", None, shown="`2 * rank`"
    )
    targets: Annotated[tuple[str, ...], Many(Line(), single=True)] = key(
        "The projections that are adapted, by their names on the Hub.", (), shown="all in attention and dense layers"
    )


class Edge(Schema):
    pool: Slices = key("The devices that hold the embedding, the first and last layers, the head and the loss.")
    first_layers: CountFromZero = key("Layers after the embedding that stay on the edge.", 1)
    last_layers: CountFromZero = key("Layers before the head that stay on the edge.", 1)
    tp: Annotated[int, _RANKS] = key("The edge's own tensor-parallel ranks.", 1)
    dp: Annotated[int | None, _RANKS] = key("Edge replicas.", None, shown="what `tp` leaves")
    latency: Latency = key("The link's delay one way, for estimates.", None)
    bandwidth: Bandwidth = key("The link's bandwidth, for estimates.", None)


class PlacedRole(Schema):
    pool: Slices = key("The role's devices. Roles on the same devices are colocated.")
    parallel: Parallel = nested("How the role is laid out over its devices.", Parallel)
    env: dict[str, Annotated[str, Variable()]] = nested(
        'Environment variables of the role\'s processes. `"${env:NAME}"` takes a value from your own environment.', dict
    )


class ModelRole(PlacedRole):
    model: Annotated[str, Reference("model")] = key("The model that the role holds.")
    park: Annotated[Parked | Auto, OrWord(Several("weights"))] = key(
        "What moves to the host while other roles work.", ()
    )
    megatron: dict[str, Annotated[Any, Constant(words_as_text=True)]] = nested(
        "Further Megatron-Core settings, checked by name.", dict
    )


class BatchedRole(ModelRole):
    micro_batch: Annotated[int | Auto | None, OrWord(Whole())] = key("The most rows in one pass on a dp rank.", None)
    micro_tokens: MaybeCount = key(
        "The most tokens in one pass on a dp rank, in place of `micro_batch`.", None, shown="the compiler picks"
    )


class ReferenceRole(BatchedRole):
    """A frozen model that gives log-probs."""

    edge: Edge | None = key("Keeps both ends of the model on other devices.", None)


class TrainedRole(BatchedRole):
    park: Annotated[Parked | Auto, OrWord(Several("weights", "optimizer"))] = key(
        "What moves to the host while other roles work.", ()
    )
    optimizer: Optimizer = key("The optimizer's settings.")
    recompute: Annotated[Literal["none", "selective", "full"] | Auto, Choice("none", "selective", "full", "auto")] = (
        key(
            "What the backward pass computes again: all (`full`), or on a CPU attention (`selective`).",
            "none",
        )
    )
    offload: Annotated[
        tuple[Literal["activations", "optimizer"], ...] | Auto,
        OrWord(Several("activations", "optimizer")),
    ] = key("What is kept on the host during the role's own work.", ())
    overlap_grad_reduce: Switch = key("Whether gradients are reduced during the backward pass.", True)
    distributed_optimizer: Annotated[bool | Auto, OrWord(Flag())] = key(
        "Whether the optimizer's state is sharded over the dp ranks.", False
    )
    edge: Edge | None = key("Keeps both ends of the model on other devices.", None)


class Policy(TrainedRole):
    """The language model that is trained."""

    lora: Lora | None = key("Trains low-rank adapters, and freezes all other weights.", None)
    replay_routing: Switch = key("Whether its own samples go to the experts that the generator chose for them.", False)


class Critic(TrainedRole):
    """A trained model that gives a value for each token."""


class Generator(ModelRole):
    """Samples completions, with the weights of the policy that it syncs from."""

    max_new_tokens: Count = key("The most tokens sampled for a row, or for one turn of an episode.")
    min_new_tokens: CountFromZero = key("Tokens sampled before a row may end.", 0)
    temperature: NotNegative = key("The sampling temperature; 0 is greedy.", 1.0)
    top_p: Annotated[float, Real(above=0, most=1)] = key("Samples from the likeliest tokens of this total mass.", 1.0)
    top_k: CountFromZero = key("Samples from this many of the likeliest tokens; 0 keeps all.", 0)
    stop: Annotated[tuple[str, ...], Many(Line(), single=True, empty=True)] = key("Texts that end a row.", ())
    cache_tokens: MaybeCount = key(
        "The most tokens in one replica's KV cache.", None, shown="from the rows and the free memory"
    )
    engine: Annotated[Literal["native", "vllm"], Choice("native", "vllm")] = key(
        "What samples: distrl's own engine, or vLLM, whose tokens depend on the layout.", "native"
    )
    vllm: dict[str, Annotated[Any, Constant(words_as_text=True)]] = nested(
        "Further vLLM settings, checked by name.", dict
    )


class RewardModel(BatchedRole):
    """Scores samples with a sequence classifier, which reads their text with its own tokenizer."""


class Reward(Schema):
    """Scores samples with a Python `function`, a built-in `rule`, or a language model as `judge`."""

    function: Annotated[Symbol | None, PythonName()] = key(
        "Called with the arguments that it names: `prompt`, `completion` and any data column.", None
    )
    rule: Annotated[
        Literal["exact_match", "regex", "math_verify"] | None, Choice("exact_match", "regex", "math_verify")
    ] = key("Compares each completion with its row's answer.", None)
    judge: Annotated[str | None, RoleOrUrl()] = key("A generator, or an OpenAI-compatible endpoint.", None)
    rubric: Annotated[Quoted | None, Template()] = key(
        "What the judge is asked. `{completion}`, `{prompt}` and any `{column}` are filled in.", None
    )
    args: Arguments = nested(
        "Keyword arguments of the function. A rule takes `column`, the answer's column, and `regex` needs `pattern`: "
        "a match scores 1, and its capture group, if it has one, must equal the answer. A "
        "[judge](rewards.md#a-model-as-judge) has its own.",
        dict,
    )
    workers: Annotated[int, Whole(1, 4096)] = key("Processes that score.", 1)
    timeout: Annotated[float, Measure("duration", "30s")] = key("The limit for one call.", 60.0, shown="`60s`")
    retries: CountFromZero = key("Further tries of a call that fails or times out.", 0)
    fallback: Annotated[float | None, Real()] = key(
        "The reward of a row whose tries all fail.", None, shown="the run stops"
    )


class Environment(Schema):
    """What a generator [plays episodes with](agents.md): tools, a `class`, or an `agent` that does all of it itself."""

    tools: Annotated[tuple[Symbol, ...], Many(PythonName(), single=True, empty=True)] = key(
        "Functions with type hints and a docstring, or verl's tool classes.", ()
    )
    mcp: Annotated[tuple[str, ...], Many(Line(), single=True, empty=True)] = key(
        "URLs or commands of MCP servers, whose tools join those.", ()
    )
    environment_class: Annotated[Symbol | None, PythonName()] = key(
        "Made for each episode. Its `step` answers the model; without one, its methods are tools.", None, name="class"
    )
    agent: Annotated[Symbol | None, PythonName()] = key(
        "A function that talks to the model at `base_url` with `api_key`, and may return a reward.", None
    )
    max_turns: Count = key("The most sampled turns in an episode.")
    max_tokens: Count = key("The most tokens in one context: the prompt, the tools, the turns and the results.")
    concurrency: MaybeCount = key("The most episodes that a generator has open.", None, shown="all")
    args: Arguments = nested("Keyword arguments, for the constructor, the agent and the tools that name them.", dict)
    workers: Annotated[int, Whole(1, 256)] = key("Processes that play, beside each replica of the generator.", 1)
    timeout: Annotated[float, Measure("duration", "30s")] = key(
        "The limit for one call of a tool or a method, or for an agent between two requests.", 60.0, shown="`60s`"
    )
    retries: CountFromZero = key("Further tries of an episode that fails.", 0)
    fallback: Annotated[float | None, Real()] = key(
        "The reward of an episode whose tries all fail. None of it is trained.", None, shown="the run stops"
    )


# What a step of the user's can give.
RETURNED = ("prompts", "samples", "rewards", "advantages", "row_values", "token_values", "metrics")


class Method(Schema):
    dispatch: Annotated[
        Dispatch, Choice("broadcast", "scatter", "split", "split_reduce", "rank_zero", aliases=VERL_DISPATCH)
    ] = key("How arguments reach the ranks, and results the caller.")
    returns: Annotated[str, Choice(*RETURNED, "batch")] = key("The type of the result.", "batch")


class Worker(PlacedRole):
    """A Python class of your own, with one instance on each device."""

    worker_class: Annotated[Symbol, PythonName()] = key("The class.", name="class")
    args: Arguments = nested("Keyword arguments of its constructor. Text may hold `${env:NAME}`.", dict)
    method: dict[str, Method] = nested("One block for each method that the pipeline calls.", dict)


Role = Policy | Critic | ReferenceRole | Generator | RewardModel | Reward | Environment | Worker
