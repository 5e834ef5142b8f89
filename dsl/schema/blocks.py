"""Every declaration but the roles. A class's docstring and its keys' descriptions are the language reference."""

from typing import Annotated, Any, Literal

from distrl.dsl import limits
from distrl.dsl.schema.base import Auto, Count, CountFromZero, MaybeCount, Positive, Schema, Switch, key, nested
from distrl.dsl.schema.forms import (
    Choice,
    Constant,
    FilePath,
    Flag,
    Line,
    Location,
    Many,
    Measure,
    Origin,
    OrWord,
    Real,
    Reference,
    Template,
    Variable,
    WandbProject,
    Whole,
)
from distrl.dsl.values import Quantity, Quoted, Value

DEVICES = (
    *("cpu", "v100", "v100_16g", "t4", "a10", "a100_40g", "a100_80g", "a6000", "l4", "l40s"),
    *("h100", "h100_pcie", "h200", "h20", "b200", "rtx3090", "rtx4090", "rtx5090"),
)

FAMILIES = (
    "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "glm4_moe",
    "glm4_moe_lite", "deepseek_v3", "gpt2",
)  # fmt: skip
Size = Annotated[int | None, Measure("size", "80GiB")]
Bandwidth = Annotated[float | None, Measure("bandwidth", "400Gbps")]
ChatTemplate = Annotated[Quoted | None, Template()]
TemplateArguments = dict[str, Annotated[Any, Constant(words_as_text=True)]]
Latency = Annotated[float | None, Measure("duration", "20ms", zero=True)]
Nodes = Annotated[int | None, Whole(1, limits.DEVICES)]
PerNode = Annotated[int | tuple[int, ...], Many(Whole(1, limits.DEVICES), single=True, wrapped=False)]


class _StepsOrDuration(Whole):
    def __init__(self) -> None:
        super().__init__()
        self.description = "a whole number of steps, or a duration such as `30min`"

    def read(self, value: Value) -> Any:
        """Steps are an int, and seconds a float."""
        return Measure("duration", "30min").read(value) if isinstance(value, Quantity) else super().read(value)


class Checkpoint(Schema):
    every: Annotated[int | float | None, _StepsOrDuration()] = key(
        "Steps or time between checkpoints. Between steps that are far apart, the run is also saved by time.",
        None,
        shown="`10min`, or more if saving is slow",
    )
    keep: Annotated[int | Literal["all"], OrWord(Whole(), "all")] = key(
        "How many of the newest checkpoints stay on disk.", 2
    )
    keep_best: Annotated[str | None, Line()] = key(
        "A metric of an `evaluate` block. The step with its best value is saved too, and stays: the lowest of a "
        "`loss`, and otherwise the highest.",
        None,
    )
    final: Switch = key("Whether the last step is saved. Without `every`, `false` saves only a stopped run.", True)
    allow_changed_data: Switch = key("Whether a run resumes although its rows or their order have changed.", False)


class Log(Schema):
    samples: Annotated[int | Literal["all"], OrWord(Whole(0), "all")] = key(
        "Completions of each scoring call that are written to samples.jsonl.", 4
    )
    tensorboard: Switch = key("Whether metrics are also written for TensorBoard.", False)
    wandb: Annotated[str | None, WandbProject()] = key("The Weights & Biases project that also gets the metrics.", None)
    wandb_name: Annotated[str | None, Line()] = key("The run's name there.", None, shown="the experiment's")


class Experiment(Schema):
    """How long the run lasts and what it records. It takes `steps` or `passes`."""

    steps: MaybeCount = key("How many times the pipeline runs.", None)
    passes: Annotated[float | None, Real(above=0, most=10**6)] = key("Passes over the training data.", None)
    seed: Annotated[int, Whole(0, limits.NUMBER)] = key("Decides random weights, data order and sampling.", 0)
    restarts: CountFromZero = key("How many times the run resumes by itself after a fault.", 0)
    timeout: Annotated[float, Measure("duration", "30min")] = key(
        "How long a call may go without progress, such as a micro-batch, a token or a scored row.",
        1800.0,
        shown="`30min`",
    )
    checkpoint: Checkpoint = nested("When the run is saved.", Checkpoint)
    log: Log = nested("What is recorded beside metrics.jsonl.", Log)


class Model(Schema):
    """A model's weights and shape. What the spec leaves out of the shape comes from the source's config.json."""

    source: Annotated[Quoted | None, Origin()] = key(
        "Where the weights are. An earlier run's folder will do.", None, shown="seeded random weights"
    )
    tokenizer: Annotated[Quoted | None, Origin()] = key("Where the tokenizer is.", None, shown="`source`")
    chat_template: ChatTemplate = key("The Jinja template for its chats and its export.", None, shown="the tokenizer's")
    chat_template_kwargs: TemplateArguments = nested("Variables for it: `enable_thinking = false`.", dict)
    dtype: Annotated[Literal["fp32", "bf16", "fp16"] | None, Choice("fp32", "bf16", "fp16")] = key(
        "The precision of weights and activations.", None, shown="`bf16` on a GPU, else `fp32`"
    )
    family: Annotated[str | None, Choice(*FAMILIES, "transformers")] = key(
        "The architecture. `transformers` runs the source on that library's code, as for any other `model_type`.",
        None,
    )
    layers: Annotated[int | None, Whole(1, 10_000)] = key("Transformer layers.", None)
    hidden: MaybeCount = key("The width of the residual stream.", None)
    heads: MaybeCount = key("Attention heads.", None)
    kv_heads: MaybeCount = key("Key and value heads.", None, shown="`heads`")
    head_size: MaybeCount = key("The width of one head.", None, shown="`hidden / heads`")
    ffn: MaybeCount = key("The feed-forward width; in a mixture, that of one expert.", None, shown="`4 * hidden`")
    vocab: MaybeCount = key("Tokens in the vocabulary.", None)
    context: MaybeCount = key("The most tokens in a row. It may differ from the source's.", None)
    tied: Annotated[bool | None, Flag()] = key(
        "Whether the head shares the embedding's weights.", None, shown="`true` for `gpt2`, else `false`"
    )
    experts: MaybeCount = key("Experts in each layer of a mixture.", None)
    top_k: MaybeCount = key("Experts that each token is routed to.", None)


class _Machines(Schema):
    nodes: Nodes = key("Machines.", None, shown="1, or the length of `devices_per_node`")
    devices_per_node: PerNode = key("Devices on each node; a list gives uneven nodes.", 1)

    @property
    def node_sizes(self) -> tuple[int, ...]:
        """The devices on each node."""
        if isinstance(self.devices_per_node, tuple):
            return self.devices_per_node
        return (self.devices_per_node,) * (self.nodes or 1)


class Cluster(_Machines):
    """The machines that exist. Pools must pack onto them, node by node."""

    nodes: Nodes = key("Machines.", None, shown="1, or the length of `devices_per_node`; without either, not checked")
    devices_per_node: PerNode = key("Devices on each node; a list gives uneven nodes.", 1, shown="not checked")
    cpus_per_node: MaybeCount = key("CPU cores on each node.", None, shown="not checked")
    memory_per_node: Size = key("Host memory on each node.", None, shown="not checked")


class Speeds(Schema):
    flops: Annotated[float | None, Measure("speed", "312TFLOPS")] = key("One device's peak compute.", None)
    memory_bandwidth: Bandwidth = key("Between a device and its memory.", None)
    node_bandwidth: Bandwidth = key("For one device, to others on its node.", None)
    network_bandwidth: Bandwidth = key("For one device, to other nodes.", None)
    network_latency: Latency = key("Between nodes.", None)


class Pool(_Machines):
    """Devices that roles run on, numbered node by node."""

    device: Annotated[str, Choice(*DEVICES, "auto")] = key(
        "The kind of device. `run` binds `auto` to what it finds; `lint` and `compile` take it as a CPU.", "auto"
    )
    memory: Size = key("Memory on each device.", None, shown="the device's")
    cpus_per_device: Positive = key("CPU cores reserved with each device.", 1)
    labels: dict[str, Annotated[str, Variable()]] = nested("Ray node labels that the pool's nodes must have.", dict)
    share: Annotated[Literal["process", "device"] | Auto, Choice("process", "device", "auto")] = key(
        "With `process`, roles on exactly the same devices share one process on each; with `device`, each has its own.",
        "auto",
    )
    speeds: Speeds = nested("Figures that replace the device's own in estimates.", Speeds)


class _Files(Schema):
    path: Annotated[tuple[str, ...], Many(Location(), single=True)] = key(
        "Where the rows are: `hf://datasets/..` and `s3://..` are URLs too.", (), shown=""
    )
    split: Annotated[str | None, Line()] = key("The split of a folder or a Hub data set, such as `train`.", None)
    subset: Annotated[str | None, Line()] = key("The subset that its README.md names.", None, shown="its default")
    columns: dict[str, Annotated[str, Line()]] = nested('The files\' names for columns: `prompt = "question"`.', dict)
    chat_template_kwargs: TemplateArguments = nested("Variables for the chat template, where a row has none.", dict)


class Source(_Files):
    weight: Annotated[float | None, Real(above=0, most=10**12)] = key(
        "Its share of each batch is this over the sum of all weights.", None, shown="its number of rows"
    )
    rewards: Annotated[tuple[str, ...] | None, Many(Reference("role"), single=True)] = key(
        "The reward roles that score its rows.", None, shown="all"
    )


class Data(_Files):
    """Rows that the pipeline draws a batch of in each step. All but `random` have a `path`, or `source` blocks."""

    batch: Annotated[int | Literal["all"], OrWord(Whole(), "all")] = key("Rows in each step.")
    max_tokens: Count = key("The most tokens in a row; `random` rows have exactly this many.")
    overlong: Annotated[
        Literal["error", "drop", "truncate_left", "truncate_right"],
        Choice("error", "drop", "truncate_left", "truncate_right"),
    ] = key("What happens to a row with more than `max_tokens`.", "error")
    shuffle: Switch = key("Whether each pass takes the rows in a new seeded order.", True)
    stays_on: Annotated[str | None, Reference("pool")] = key("The pool whose nodes the rows may never leave.", None)
    checkpoint_folder: Annotated[str | None, FilePath()] = key(
        "With `stays_on`: where that pool's nodes keep the parts of checkpoints that could reveal the rows.",
        None,
        shown="`distrl-site` beside the first file",
    )
    chat_template: ChatTemplate = key("The Jinja template for these rows.", None, shown="the model's")
    source: dict[str, Source] = nested("One block for each part of a mixture.", dict)


class Health(Schema):
    """Looks for slow devices before and during the run."""

    tolerance: Annotated[float, Real(above=0, most=1)] = key(
        "How much slower than its peers a rank may be, beyond the noise.", 0.05, shown="`5%`"
    )
    every: Count = key("Steps between verdicts.", 10)
    on_slow: Annotated[Literal["warn", "stop"], Choice("warn", "stop")] = key(
        "Whether a slow rank is only reported, or stops the run after a checkpoint.", "warn"
    )
