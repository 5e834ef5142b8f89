"""Turns the estimate of each device's memory into diagnostics."""

from collections.abc import Iterable

from distrl.compiler.context import Context
from distrl.compiler.estimate.describe import breakdown_notes, gib
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.plan.estimates import COMFORTABLE, DeviceMemory
from distrl.compiler.plan.plan import Plan
from distrl.compiler.search.options import Legal
from distrl.dsl.diagnostic import Check
from distrl.dsl.edit import set_keys


def _example(memory: str) -> str:
    return f"""
      model tiny {{ source = "HuggingFaceTB/SmolLM2-1.7B" }}
      pool main {{ devices_per_node = 8, device = h100, memory = {memory} }}
      role actor: policy {{
        model = tiny, pool = main, micro_batch = 1, optimizer {{ lr = 1e-5 }}
    +   distributed_optimizer = true
      }}"""


OUT_OF_MEMORY = Check(
    "out-of-memory",
    "error",
    """A device would need more memory than it has.

    The estimate sums the weights, gradients, optimizer state, activations, logits and KV cache of all roles on the
    device, during each call, for the longest rows. With `device = auto` and no `memory`, it is checked at launch.""",
    example=_example("24GiB"),
    context=SUPERVISED,
)
TIGHT_MEMORY = Check(
    "tight-memory",
    "warning",
    """A device would be more than 80% full.

    The estimate leaves out CUDA's context, NCCL's buffers and fragmentation, which need the rest.""",
    example=_example("32GiB"),
    context=SUPERVISED,
)
GUESSED_MEMORY = Check(
    "guessed-memory",
    "warning",
    """A device with a role on the transformers engine may be more than 80% full.

    The compiler does not know that model's layers. It guesses them from config.json's usual keys, and counts the
    activations that the Megatron engine would hold. A model's own code holds more of them.""",
    example=_example("24GiB").replace('1.7B"', '1.7B", family = transformers'),
    context=SUPERVISED,
)
_GUESS = "this is a guess: the layers come from config.json's usual keys, and activations are counted as in Megatron"
_KEYS = ("parallel", "micro_batch", "micro_tokens", "cache_tokens", "vllm.max_num_seqs", "vllm.max_num_batched_tokens")


def check_memory(context: Context, draft: Plan, devices: Iterable[DeviceMemory], legal: Legal, advise: bool) -> None:
    """One diagnostic for each role that is the largest on a full device. Looking for remedies takes time."""
    fullest: dict[str, DeviceMemory] = {}
    for usage in sorted(devices, key=lambda usage: -usage.fraction):
        if usage.fraction > COMFORTABLE:
            fullest.setdefault(usage.largest_role, usage)
    spec = context.spec
    for role, usage in fullest.items():
        found = []
        if advise:
            from distrl.compiler.search.remedies import remedies  # a spec that fits never needs it

            found = remedies(draft, usage, legal)
        help = "no setting of these roles makes room: use more or larger devices, or shorter rows" if advise else None
        need, limit = gib(usage.peak.total), gib(usage.limit_bytes or 0)
        company = " and the roles beside it need" if len(usage.roles) > 1 else " needs"
        verdict = f"which has {limit}" if usage.fraction > 1 else f"{usage.fraction:.0%} of its {limit}"
        pool_key = f"{usage.pool}.{'memory' if spec.written(f'{usage.pool}.memory') else 'device'}"
        guessed = any(draft.model_of(name).architecture.on_transformers for name in usage.roles)
        context.report(
            (GUESSED_MEMORY if guessed else OUT_OF_MEMORY if usage.fraction > 1 else TIGHT_MEMORY)(
                f"`{role}`{company} {need} on device {usage.device:,} of `{usage.pool}`, {verdict}",
                *(spec.mark(name, gib(usage.peak.held[name].total)) for name in (role, *usage.roles)),
                *(spec.mark(f"{role}.{key}") for key in _KEYS if spec.written(f"{role}.{key}")),
                spec.mark(pool_key, f"{limit} each"),
                notes=[*breakdown_notes(usage), *[_GUESS] * guessed],
                help=f"it fits with {'; or with '.join(remedy.text for remedy in found)}" if found else help,
                fix=set_keys(spec, found[0].settings) if found else None,
            )
        )
