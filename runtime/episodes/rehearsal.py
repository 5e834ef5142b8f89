"""The tool calls of a rehearsal, whose random model would never make one."""

from typing import Any

from distrl.runtime.data.files import Record

_EXAMPLES = {"string": "a", "integer": 1, "number": 1.0, "boolean": True, "array": [], "object": {}}


def scripted(tool: Record) -> Record:
    function = tool.get("function", tool)
    schema = function.get("parameters") or {}
    arguments = {name: _example(schema.get("properties", {}).get(name, {})) for name in schema.get("required", ())}
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _example(schema: Record) -> Any:
    kind = schema.get("type") or "string"
    return (schema.get("enum") or [_EXAMPLES.get(kind if isinstance(kind, str) else kind[0])])[0]
