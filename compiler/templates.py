"""Chat templates and rubrics. A plan holds their text, so that it needs none of their files."""

from pathlib import Path

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.dsl.diagnostic import Check
from distrl.dsl.values import Quoted

UNREADABLE_TEMPLATE = Check(
    "unreadable-template",
    "error",
    "A `chat_template` or a `rubric` has no braces, so it names a file, and that file cannot be read.",
    example="""
    - data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64, chat_template = "chatml" }
    + data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64, chat_template = "chatml.jinja" }""",
    context=SUPERVISED,
    files={"chatml.jinja": "{% for message in messages %}{{ message.content }}{% endfor %}"},
)


def template_text(context: Context, key: str, given: Quoted | None) -> str | None:
    if given is None or "{" in given:
        return given and str(given)
    try:
        text = context.spec.read(Path(given.path)).removeprefix("\ufeff").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "is not UTF-8 text"
    else:
        if "{" in text:
            return text
        cause = "has no braces, so it is no template"
    help = "give the path of a template's file, or its text"
    context.report(UNREADABLE_TEMPLATE(f"{given.path} {cause}", context.spec.mark(key), help=help))
    return None
