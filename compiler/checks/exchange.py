"""Roles that exchange weights must hold one model, and those that exchange token ids one vocabulary."""

from dataclasses import asdict

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.graph.values import Graph
from distrl.compiler.models.vocabulary import compare_vocabularies, needed_vocabulary
from distrl.compiler.plan.calls import Generate, Infer, Score, Sync, Train
from distrl.compiler.plan.graph import data_of, judges, sampling_of
from distrl.dsl.diagnostic import Check, Label
from distrl.dsl.edit import set_keys
from distrl.dsl.values import written

_ANCHOR = """
      role anchor: reference { model = other, pool = main }
      pipeline { actor.train(chats, loss = kl(anchor.log_probs(chats))) }"""
_SHAPE = "family = llama, layers = 4, hidden = 64, heads = 4, context = 128"

SYNC_BETWEEN_MODELS = Check(
    "sync-between-models",
    "error",
    "A generator syncs from a policy of another shape, so the weights do not fit. Only dtype and context may differ.",
    example="""
      model other { family = llama, layers = 8, hidden = 64, heads = 4, vocab = 49_152, context = 128 }
    - role rollout: generator { model = other, pool = main, max_new_tokens = 32 }
    + role rollout: generator { model = tiny, pool = main, max_new_tokens = 32 }""",
    context=REINFORCED,
)
REPLACED_WEIGHTS = Check(
    "replaced-weights",
    "warning",
    "A generator names other weights than its policy does. It starts with the policy's, so its own are never read.",
    example="""
      model tiny { source = "HuggingFaceTB/SmolLM2-1.7B" }
      model tuned { source = "HuggingFaceTB/SmolLM2-1.7B-Instruct" }
    - role rollout: generator { model = tuned, pool = main, max_new_tokens = 32 }
    + role rollout: generator { model = tiny, pool = main, max_new_tokens = 32 }""",
    context=REINFORCED,
)
OTHER_VOCABULARY = Check(
    "other-vocabulary",
    "error",
    """A role reads token ids that were written with another vocabulary.

    Samples are ids of their generator's tokenizer, and data is encoded once, for its first reader. Tokenizers are
    compared where both are at hand, since embeddings are often padded. A reward model reads text, so it is free.""",
    example=f"""
    - model other {{ source = "Qwen/Qwen2.5-0.5B" }}
    + model other {{ source = "HuggingFaceTB/SmolLM2-135M" }}{_ANCHOR}""",
    context=SUPERVISED,
)
UNSURE_VOCABULARY = Check(
    "unsure-vocabulary",
    "warning",
    """Two models exchange token ids, and it cannot be told whether they mean the same tokens.

    Their tokenizers are not both at hand, and their sizes or families differ. Give both the same `tokenizer` if so.""",
    example=f"""
      model other {{
        {_SHAPE}, vocab = 49_280
    +   tokenizer = "HuggingFaceTB/SmolLM2-135M"
      }}{_ANCHOR}""",
    context=SUPERVISED,
)
SMALL_VOCABULARY = Check(
    "small-vocabulary",
    "error",
    "A model's `tokenizer` gives ids past the end of its embedding.",
    example=f"""
      model tiny {{
        {_SHAPE}, tokenizer = "./words"
    -   vocab = 256
    +   vocab = 512
      }}""",
    context=SUPERVISED,
    files={"words/tokenizer.json": '{"model": {"vocab": {"a": 0, "z": 511}}}'},
)
NO_TOKENIZER = Check(
    "no-tokenizer",
    "warning",
    """A model reads or writes text, and has neither a `source` nor a `tokenizer`.

    The spec can be compiled for its layouts and estimates, but `run` refuses it. `random` data needs no tokenizer.""",
    example=f"""
      model tiny {{
        {_SHAPE}, vocab = 49_152
    +   tokenizer = "HuggingFaceTB/SmolLM2-135M"
      }}""",
    context=SUPERVISED,
)


def check_exchanges(context: Context, graph: Graph) -> None:
    settled: set[frozenset[str]] = set()  # pairs of models that need no further look
    syncs = (call for call in graph.calls.values() if isinstance(call, Sync))
    policies = {call.role: call.source for call in syncs if context.kind(call.role) == "generator"}
    for call in graph.calls.values():
        if isinstance(call, Sync):
            models = _new_pair(context, set(), call.source, call.role)
            if models and _check_sync(context, graph, call, *models):
                _check_vocabulary(context, graph, call, call.source, *models)
    encoders: dict[str, str] = {}  # the first role to read each data
    readers: dict[str | None, Label] = {}  # for each model, the first role in which it reads text
    for call in graph.calls.values():
        if isinstance(call, Score) or (isinstance(call, Generate) and judges(graph.calls, call)):
            readers.setdefault(context.model_name(call.role), Label(context.spec.span(call.role), "scores text"))
            continue
        if not isinstance(call, Generate | Infer | Train):
            continue
        rows = call.prompts if isinstance(call, Generate) else call.rows
        sampling, data = sampling_of(graph.calls, rows), data_of(graph.calls, rows)
        writer = sampling.role if sampling else encoders.setdefault(data, call.role)
        if writer == call.role and context.kind(data) != "random":
            owner = policies.get(writer, writer)
            readers.setdefault(context.model_name(owner), Label(context.spec.span(owner), f"reads `{data}`"))
        # A synced generator writes its policy's ids.
        if models := _new_pair(context, settled, policies.get(writer, writer), policies.get(call.role, call.role)):
            _check_vocabulary(context, graph, call, writer, *models)
    for model, reader in readers.items():
        if model and model in context.models:
            _check_tokenizer(context, model, reader)


def _new_pair(context: Context, settled: set[frozenset[str]], *roles: str) -> tuple[str, str] | None:
    first, second = (context.model_name(role) or "" for role in roles)
    pair = frozenset((first, second))
    if first == second or pair in settled or not pair <= context.models.keys():
        return None
    settled.add(pair)
    return first, second


def _check_sync(context: Context, graph: Graph, sync: Sync, theirs: str, own: str) -> bool:
    """Whether the weights fit."""
    spec, source, target = context.spec, context.models[theirs], context.models[own]
    sent, held = asdict(source.shape), asdict(target.shape)
    if source.architecture.on_transformers and target.architecture.on_transformers:
        sent["model_type"], held["model_type"] = source.architecture.model_type, target.architecture.model_type
    differing = [key for key in sent if sent[key] != held[key] and (key != "context" or not source.architecture.rope)]
    places = graph.places[sync.id].span, spec.mark(f"{sync.role}.model"), spec.mark(f"{sync.source}.model")
    advice = {"help": f"give `{sync.role}` the model `{theirs}`", "fix": set_keys(spec, {f"{sync.role}.model": theirs})}
    if differing:
        context.unsized.add(sync.role)
        message = f"`{sync.role}` holds `{own}`, and cannot take the weights of `{sync.source}`, which holds `{theirs}`"
        notes = [", ".join(f"{key} {written(held[key])} against {written(sent[key])}" for key in differing)]
        context.report(SYNC_BETWEEN_MODELS(message, *places, notes=notes, **advice))  # type: ignore[arg-type]
    elif context.kind(sync.role) == "reference":  # it starts from its own source
        if target.source != source.source and getattr(spec.roles[sync.source], "lora", None):
            message = f"`{sync.source}` trains LoRA, whose adapters fit no other weights than those of `{theirs}`"
            context.report(SYNC_BETWEEN_MODELS(message, *places, **advice))  # type: ignore[arg-type]
    elif target.source and target.source != source.source:
        message = f"`{sync.role}` starts with the weights of `{sync.source}`, and never reads {target.source}"
        context.report(REPLACED_WEIGHTS(message, *places, **advice))  # type: ignore[arg-type]
    return not differing


def _check_vocabulary(
    context: Context, graph: Graph, call: Generate | Infer | Train | Sync, writer: str, theirs: str, own: str
) -> None:
    spec = context.spec
    verdict, evidence = compare_vocabularies(context.models[theirs], context.models[own], spec.read)
    if verdict == "same":
        return
    check, verb = (OTHER_VOCABULARY, "has") if verdict == "different" else (UNSURE_VOCABULARY, "may have")
    context.report(
        check(
            f"`{call.role}` reads the token ids of `{writer}`, and `{own}` {verb} another vocabulary than `{theirs}`",
            graph.places[call.id].span,
            spec.mark(f"{call.role}.model"),
            spec.mark(f"{writer}.model"),
            *(spec.mark(f"{model}.vocab") for model in (theirs, own) if spec.written(f"{model}.vocab")),
            notes=[f"`{theirs}` and `{own}`: {evidence}"],
            help="use models with one tokenizer"
            if verdict == "different"
            else "if they share one, set `tokenizer` in both",
        )
    )


def _check_tokenizer(context: Context, name: str, reader: Label) -> None:
    spec, model = context.spec, context.models[name]
    if not model.tokenizer:
        message = f"`{name}` has no tokenizer, so this spec compiles but cannot run"
        help = 'give it a `source` or a `tokenizer = "hub id or folder"`'
        context.report(NO_TOKENIZER(message, spec.span(name), reader, help=help))
    elif needed := needed_vocabulary(model, spec.read):
        context.report(
            SMALL_VOCABULARY(
                f"the tokenizer of `{name}` has {needed:,} ids, and its embedding only {model.shape.vocab:,}",
                spec.mark(f"{name}.vocab"),
                spec.mark(f"{name}.tokenizer"),
                reader,
                help="use the source's own tokenizer" if model.source else f"set `vocab` to at least {needed:,}",
                fix=None if model.source else set_keys(spec, {f"{name}.vocab": needed}),
            )
        )
