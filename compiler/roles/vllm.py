"""Checks a generator with `engine = vllm`: its `vllm { }` block, its layout, and what it is asked to do."""

from collections.abc import Iterator
from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.estimate.workload import ASSUMED_STEPS
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.schedules import known_steps
from distrl.compiler.graph.values import Graph
from distrl.compiler.layout.legality import legal_layouts
from distrl.compiler.layout.resolve import Request
from distrl.compiler.plan.architecture import Architecture, Attention, DeltaNet, LatentAttention, Shape
from distrl.compiler.plan.calls import Generate, Sync
from distrl.compiler.plan.model import Dtype
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import ModelRole, Role
from distrl.compiler.plan.schedules import steps_to_check
from distrl.compiler.plan.vllm_config import LORA_RANKS, RESERVED, SETTABLE, TEMPERATURES, VOCAB_PADDING
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema import roles
from distrl.dsl.wording import closest, listing


def _example(wrong: str, right: str) -> str:
    return f"""
      role rollout: generator {{
        model = tiny, pool = main, max_new_tokens = 32
    -   {wrong}
    +   {right}
      }}"""


VLLM_SETTING = Check(
    "vllm-setting",
    "error",
    f"""A `vllm` block has a setting that cannot be passed through, or has the wrong value.

    It takes {listing(SETTABLE, most=100)}.""",
    example=_example("engine = vllm, vllm { enforce_eagr = true }", "engine = vllm, vllm { enforce_eager = true }"),
    context=REINFORCED,
)
UNUSED_ENGINE_SETTING = Check(
    "unused-engine-setting",
    "warning",
    "A generator has a block that its engine does not read: `vllm` with the native one, or `megatron` with vLLM.",
    example=_example("vllm { enforce_eager = true }", "engine = vllm, vllm { enforce_eager = true }"),
    context=REINFORCED,
)
UNSUPPORTED_BY_VLLM = Check(
    "unsupported-by-vllm",
    "error",
    f"""A generator with `engine = vllm` is asked for something that only the native engine does.

    vLLM spreads a mixture's experts over the tp ranks, either whole (`ep = tp`) or each cut (`expert_tp = tp`). Its tp
    must divide the vocabulary, rounded up to a multiple of {VOCAB_PADDING}. A temperature is 0, or from
    {TEMPERATURES[0]:g} to {TEMPERATURES[1]:g}. LoRA has a rank of at most {LORA_RANKS[-1]}, needs a 16-bit dtype on a
    GPU, and needs plain attention and layers that are all dense or all plain experts, though not GPT-2's. Delta
    nets need 16 bits, and `replay_routing` is missing, as is LoRA on the transformers engine. Its processes hold
    no other role.""",
    example=_example("engine = vllm, temperature = 3", "engine = vllm, temperature = 2"),
    context=REINFORCED,
)
_FORMS: dict[type, str] = {bool: "`true` or `false`", int: "a whole number of at least 1"}
_NATIVE = "or use `engine = native`"


def uses_vllm(block: object) -> bool:
    return isinstance(block, roles.Generator) and block.engine == "vllm"


def vllm_settings(context: Context, role: str, block: roles.Generator) -> dict[str, Any]:
    spec, sound = context.spec, {}
    for name, value in block.vllm.items():
        marks = spec.mark(f"{role}.vllm.{name}")
        if name in RESERVED:
            context.report(VLLM_SETTING(f"`{name}` cannot be set: {RESERVED[name]}", marks, help="remove it"))
        elif name not in SETTABLE:
            meant = closest(name, SETTABLE)
            help = f"did you mean `{meant}`?" if meant else f"the settings are {listing(SETTABLE, most=100)}"
            context.report(VLLM_SETTING(f"`{name}` is no vLLM setting that distrl passes on", marks, help=help))
        elif fault := _wrong_value(name, value):
            context.report(VLLM_SETTING(f"`{name}` {fault}", marks))
        else:
            sound[name] = value
    if sound.get("max_num_seqs", 0) > sound.get("max_num_batched_tokens", float("inf")):
        marks = spec.mark(f"{role}.vllm.max_num_batched_tokens") + spec.mark(f"{role}.vllm.max_num_seqs")
        context.report(VLLM_SETTING("`max_num_batched_tokens` must be at least `max_num_seqs`", marks))
    if getattr(block, unused := "megatron" if uses_vllm(block) else "vllm"):
        message = f"`{unused}` has no effect, since the engine of `{role}` is `{block.engine}`"
        context.report(UNUSED_ENGINE_SETTING(message, spec.mark(f"{role}.{unused}")))
    return sound if uses_vllm(block) else {}


def with_spread_experts(context: Context, request: Request) -> Request:
    """vLLM keeps no copy of an expert on a second tp rank, so a size that is not written follows from the others."""
    fixed = dict(request.fixed)
    if request.shape and request.shape.experts and not context.spec.written(f"{request.block}.expert_tp"):
        if not {"tp", "ep"} <= fixed.keys():
            del fixed["expert_tp"]
        elif fixed["ep"] == 1:
            fixed["expert_tp"] = fixed["tp"]
    return request._replace(fixed=fixed)


def vllm_layout(context: Context, request: Request) -> Parallel | None:
    """The first of the request's layouts that vLLM can have too."""
    if (shape := request.shape) is None:
        return None
    layouts = list(legal_layouts(request.architecture, request.devices, request.fixed))
    if found := next((each for each in layouts if not layout_fault(shape, each)), None):
        return found
    written = [key for size in ("tp", "ep", "expert_tp") if context.spec.written(key := f"{request.block}.{size}")]
    fault = layout_fault(shape, layouts[0])
    assert fault is not None
    marks = map(context.spec.mark, written or [request.owner])
    raise Refusal(UNSUPPORTED_BY_VLLM(f"`{request.owner}` has {fault[0]}", *marks, help=f"{fault[1]}, {_NATIVE}"))


def layout_fault(shape: Shape, parallel: Parallel) -> tuple[str, str] | None:
    """What is wrong, and the remedy."""
    tp, ep, expert_tp = parallel.tp, parallel.ep, parallel.expert_tp
    if (padded := shape.vocab + -shape.vocab % VOCAB_PADDING) % tp:
        return f"tp = {tp:,}, which does not divide vLLM's padded vocabulary of {padded:,}", "choose another `tp`"
    if shape.experts and sorted((ep, expert_tp)) != [1, tp]:
        sizes = f"tp = {tp:,}, ep = {ep:,} and expert_tp = {expert_tp:,}"
        return f"{sizes}, but vLLM spreads experts over the tp ranks", "make one of the two equal `tp` and the other 1"
    return None


def check_vllm(context: Context, graph: Graph, resolved: dict[str, Role]) -> None:
    spec, (least, most) = context.spec, TEMPERATURES
    for name, role in resolved.items():
        if isinstance(role, ModelRole) and role.on_vllm:
            on_cpu = any(context.pools[part.pool].device == "cpu" for part in context.devices[name])
            for fault in _layer_faults(context.models[role.model].architecture, role.dtype, on_cpu):
                marks = spec.mark(f"{name}.engine"), spec.mark(f"{name}.model")
                message = f"vLLM cannot run `{role.model}`: {fault}"
                context.report(UNSUPPORTED_BY_VLLM(message, *marks, help="use `engine = native`"))
    for call in graph.calls.values():
        if not isinstance(call, Generate | Sync) or not uses_vllm(spec.roles.get(call.role)):
            continue
        engine = spec.mark(f"{call.role}.engine")
        heats = _temperatures(context, call) if isinstance(call, Generate) else []
        if odd := next((heat for heat in heats if heat and not least <= heat <= most), None):
            message = f"`{call.id}` has a temperature of {odd:g}, and vLLM takes 0 or {least:g} to {most:g}"
            own = getattr(spec.roles[call.role], "temperature", None) == odd and not call.schedules
            place = (
                spec.mark(f"{call.role}.temperature")
                if own
                else spec.mark(graph.at(call.id, "temperature") or call.role)
            )
            context.report(UNSUPPORTED_BY_VLLM(message, place, engine, help=f"change it, {_NATIVE}"))
        if isinstance(call, Sync):
            policy, generator = resolved.get(call.source), resolved.get(call.role)
            if isinstance(policy, ModelRole) and isinstance(generator, ModelRole):
                if policy.replays_routing:
                    message = f"`{call.source}` replays routing, and distrl cannot get the experts that vLLM chose"
                    marks = spec.mark(f"{call.source}.replay_routing"), engine
                    context.report(UNSUPPORTED_BY_VLLM(message, *marks, help=f"remove it, {_NATIVE}"))
                for fault, help in _lora_faults(context, call.role, policy, generator):
                    message = f"`{call.source}` trains LoRA, and vLLM {fault}"
                    context.report(UNSUPPORTED_BY_VLLM(message, spec.mark(f"{call.source}.lora"), engine, help=help))


def _temperatures(context: Context, call: Generate) -> list[float]:
    if (schedule := call.schedules.get("temperature")) is None:
        return [call.temperature]
    steps = known_steps(context) or ASSUMED_STEPS
    return [schedule.at(step, steps) for step in (steps_to_check(call.guards, steps))]


def _layer_faults(architecture: Architecture, dtype: Dtype, on_cpu: bool) -> Iterator[str]:
    if len({each.window for each in architecture.mixers if isinstance(each, Attention)}) > 1:
        yield "it ignores a sliding window that only some layers have"
    for mixer in architecture.mixers:
        match mixer:
            case DeltaNet() if dtype == "fp32" or (on_cpu and dtype != "bf16"):
                yield f"it has no {dtype} kernels for delta nets here, and the `dtype` would have to be bf16"
            case DeltaNet() if on_cpu and (mixer.key_size, mixer.value_size) != (128, 128):
                yield "on a CPU, a delta net's heads must have 128 channels"
            case LatentAttention(interleaved=False):
                yield "it ignores `rope_interleave` = false"
            case LatentAttention() if on_cpu and (mixer.latent_size, mixer.rotary_size) != (512, 64):
                yield "on a CPU, latent attention must cache 512 + 64 channels"


def _lora_faults(context: Context, name: str, policy: ModelRole, generator: ModelRole) -> Iterator[tuple[str, str]]:
    if policy.lora is None:
        return
    architecture = context.models[generator.model].architecture
    is_plain = all(isinstance(each, Attention) and not each.gated for each in architecture.mixers)
    if architecture.family == "gpt2":
        yield "has no LoRA for GPT-2", "use `engine = native`"
    elif architecture.on_transformers:
        yield "may skip adapters of a model on the transformers engine without a word", "use `engine = native`"
    elif not is_plain or (architecture.experts and architecture.dense):
        yield f"is given no adapters for the layers of {architecture.family}", "use `engine = native`"
    if policy.lora.rank > LORA_RANKS[-1]:
        yield f"takes a rank of at most {LORA_RANKS[-1]}", f"lower the rank, {_NATIVE}"
    if generator.dtype == "fp32" and any(context.pools[part.pool].device != "cpu" for part in context.devices[name]):
        yield "has no fp32 kernels for it on a GPU", f"give the generator's model a 16-bit `dtype`, {_NATIVE}"


def _wrong_value(name: str, value: Any) -> str | None:
    form = SETTABLE[name]
    if isinstance(form, tuple):
        known = type(value) is type(form[0]) and value in form
        return None if known else f"must be {listing(map(str, form), 'or')}"
    too_small = form is int and isinstance(value, int) and value < 1
    return None if type(value) is form and not too_small else f"must be {_FORMS[form]}"
