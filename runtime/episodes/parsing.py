"""The ways in which models write reasoning and tool calls, as templates for transformers' response parser."""

from dataclasses import dataclass
from typing import Any

from distrl.runtime.data.files import Record

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_LISTED = {"transform": _NAMED | {"function": {"name": "{name}", "arguments": "{arguments}"}}, "transform_each": True}
_JSON = {"content": "json", "transform": _NAMED}
_VERBATIM = {"name": "text", "args": {"strip": False}}


@dataclass(frozen=True)
class CallSyntax:
    field: Record
    opening: str  # where it is left over in a turn's text, a call was begun and is malformed
    wrappers: tuple[str, ...] = ()  # around all of a turn's calls


def _tagged(pattern: str, **parsers: Any) -> Record:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern, **parsers}, "transform": _NAMED}


_DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")  # noqa: RUF001
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001
_DSML = "｜DSML｜"  # noqa: RUF001
_HARMONY_CALL = r"(?:<\|channel\|>commentary)?\s*to=functions\.(?P<name>[\w.-]+).*?<\|message\|>"

CALL_SYNTAXES = (
    # Hermes, Qwen2.5 and Qwen3, and ours for a template without tools
    CallSyntax({"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": _WHOLE}, "<tool_call>"),
    # Qwen3.5, Qwen3-Coder and Nemotron
    CallSyntax(
        {"open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>", "close": "</tool_call>"}
        | _tagged(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>", value_parser=_VERBATIM),
        "<tool_call>",
    ),
    # GLM
    CallSyntax(
        {"open_pattern": r"<tool_call>(?P<name>[^<\s]+)\s*(?=<)", "close": "</tool_call>"}
        | _tagged(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>", value_parser=_VERBATIM),
        "<tool_call>",
    ),
    # DeepSeek-V3, V3.1 and V4
    CallSyntax(
        {"open_pattern": rf"{_BEGIN}function{_SEPARATOR}(?P<name>\S+)\s*```json", "close_pattern": rf"```\s*{_END}"}
        | _JSON,
        _BEGIN,
        _DEEPSEEK,
    ),
    CallSyntax({"open_pattern": rf"{_BEGIN}(?P<name>[^<]+){_SEPARATOR}", "close": _END} | _JSON, _BEGIN, _DEEPSEEK),
    CallSyntax(
        {"open_pattern": rf'<{_DSML} ?invoke name="(?P<name>[^"]+)">', "close_pattern": rf"</{_DSML} ?invoke>"}
        | _tagged(
            rf'<{_DSML} ?parameter name="(?P<key>[^"]+)" string="(?P<text>\w+)">(?P<value>.*?)</{_DSML} ?parameter>',
            value_parser_by={"group": "text", "parsers": {"true": _VERBATIM, "false": {"name": "json"}}},
        ),
        _DSML,
        (f"<{_DSML} calls>", f"</{_DSML} calls>"),
    ),
    # Mistral
    CallSyntax(
        {"open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\]", "close_pattern": r"(?=\[TOOL_CALLS\])"} | _JSON,
        "[TOOL_CALLS]",
    ),
    CallSyntax(
        {"open": "[TOOL_CALLS]", "content": "json", **_LISTED},
        "[TOOL_CALLS]",
    ),
    # Llama 3
    CallSyntax(
        {
            "open_pattern": r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
            "close_pattern": r"\}\s*\Z",
        }
        | _JSON,
        "<|python_tag|>",
        ("<|python_tag|>",),
    ),
    # Gemma 4
    CallSyntax(
        {"open_pattern": r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)", "close": "<tool_call|>"}
        | _JSON
        | {"content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
        "<|tool_call>",
    ),
    # gpt-oss
    CallSyntax({"open_pattern": _HARMONY_CALL} | _JSON, "to=functions.", ("<|start|>assistant",)),
    # LFM2
    CallSyntax(
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list", **_LISTED},
        "<|tool_call_start|>",
    ),
)
_HARMONY_REASONING = ("<|channel|>analysis<|message|>", "<|end|>")
_HARMONY_HEADERS = ("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>")


def reasoning_tags(source: str) -> tuple[str, str] | None:
    """Those that a chat template knows."""
    source = source.replace("</think>", "<think>")  # some only take it out
    return next((tags for tags in (*_REASONING_TAGS, _HARMONY_REASONING) if tags[0] in source), None)


def response_template(tags: tuple[str, str] | None, calls: CallSyntax | None) -> Record:
    """It reads a turn without its end token, after a prefix that is empty or opens the reasoning."""
    fields: Record = {"content": {"repeats": True, "join": "", "content_args": {"strip": False}}}
    if tags:
        fields["reasoning_content"] = {"open": tags[0], "close": tags[1], "repeats": True, "join": "\n"}
    if calls:
        fields["tool_calls"] = calls.field | {"repeats": True}
    if skipped := [*(calls.wrappers if calls else ()), *(_HARMONY_HEADERS if tags == _HARMONY_REASONING else ())]:
        fields["skipped"] = {"open": skipped, "close_pattern": ""}
    return {"start_anchor_pattern": r"\A", "fields": fields}
