"""A reward whose judge is a generator: its `score` asks, samples, and reads the verdicts."""

from dataclasses import replace

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED
from distrl.compiler.graph.arguments import Arguments
from distrl.compiler.graph.values import Result
from distrl.compiler.plan.calls import Ask, Generate, Value
from distrl.compiler.plan.conventions import rubric_fields
from distrl.compiler.plan.roles import is_url
from distrl.compiler.templates import template_text
from distrl.dsl.diagnostic import Check, Refusal
from distrl.dsl.schema.roles import Generator, Reward
from distrl.dsl.wording import listing

BAD_JUDGE = Check(
    "bad-judge",
    "error",
    "A reward's `judge` is no generator, has no room for the question, or has a `rubric` that never shows it a sample.",
    example="""
    - role judge: reward { judge = rollout, rubric = "Is the reply to {prompt} kind?" }
    + role judge: reward { judge = rollout, rubric = "Is this kind? {completion}" }""",
    context=REINFORCED,
)
_FRAMING_TOKENS, _COLUMN_TOKENS = 128, 1024


def rubric_of(context: Context, name: str, block: Reward) -> str:
    spec = context.spec
    if not is_url(str(block.judge)) and not isinstance(spec.roles.get(str(block.judge)), Generator):
        if not spec.names_known or (block.judge in spec.declared and context.kind(str(block.judge)) == "generator"):
            raise Refusal
        others = [role for role in spec.roles if context.kind(role) == "generator"]
        help = f"the generators are {listing(others)}" if others else "declare one, or give a URL in quotes"
        raise Refusal(BAD_JUDGE(f"`{block.judge}` is no generator", spec.mark(f"{name}.judge"), help=help))
    if (rubric := template_text(context, f"{name}.rubric", block.rubric)) is None:
        raise Refusal
    if rubric_fields(rubric).keys().isdisjoint(("completion", "messages")):
        help = "put `{completion}` into it, or `{messages}` for a whole conversation"
        raise Refusal(BAD_JUDGE("this rubric never shows the sample", spec.mark(f"{name}.rubric"), help=help))
    return rubric


def verdicts_on(arguments: Arguments, samples: Result) -> str | None:
    """The id of the judge's sampling, if the role has a generator for one."""
    context, graph, name, place = arguments.context, arguments.graph, arguments.role, arguments.place
    block = context.spec.roles[name]
    if not isinstance(block, Reward) or not block.judge or is_url(block.judge):
        return None
    rubric, generator = rubric_of(context, name, block), context.spec.roles[block.judge]
    assert isinstance(generator, Generator)
    limit = block.args.get("max_prompt_tokens") or _longest_question(rubric, samples.value)
    model = context.models.get(generator.model)
    room = min(model.shape.context if model else limit * 2**20, generator.cache_tokens or limit * 2**20)
    room -= generator.max_new_tokens
    if room < block.args.get("max_prompt_tokens", 1):
        message = f"beside its `max_new_tokens`, `{block.judge}` has room for a prompt of {max(room, 0):,} tokens"
        marks = (context.spec.mark(key) for key in (f"{block.judge}.max_new_tokens", f"{name}.args.max_prompt_tokens"))
        raise Refusal(BAD_JUDGE(message, *marks, help="lower one of them"))
    questions = Value(type="prompts", rows=samples.value.rows, prompt_tokens=min(limit, room))
    asked = graph.add(Ask, f"{name}.ask", place, questions, role=name, samples=samples.id)
    verdicts = replace(questions, type="samples", new_tokens=generator.max_new_tokens)
    fields = {"role": block.judge, "prompts": asked, "temperature": generator.temperature}
    return graph.add(Generate, f"{name}.judge", place, verdicts, **fields)


def _longest_question(rubric: str, samples: Value) -> int:
    """The judge may have another tokenizer, so each text gets twice its tokens."""
    whole = samples.prompt_tokens + samples.new_tokens
    sizes = {"prompt": samples.prompt_tokens, "completion": samples.token_limit, "messages": whole}
    filled = sum(2 * sizes[name] if name in sizes else _COLUMN_TOKENS for name in rubric_fields(rubric))
    return filled + len(rubric.encode()) + _FRAMING_TOKENS
