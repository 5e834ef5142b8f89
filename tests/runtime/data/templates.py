"""Chat templates that behave as those of the families they are named for."""

_OPEN = "{% if add_generation_prompt %}<start>assistant:{% endif %}"

# SmolLM2: any role, and nothing but content.
BARE = "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>{% endfor %}" + _OPEN

# Qwen2.5: it skips roles that it does not know, and writes arguments with `tojson`.
TOOLS = (
    "{% if tools %}<start>tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}<start>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}" + _OPEN
)

# Qwen3: reasoning is kept in the last turn alone.
THINKING = (
    "{% for m in messages %}<start>{{ m.role }}:{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1] | trim if parts[1:] else '') }}</think>{% endif %}"
    "{{ parts[-1].lstrip() if m.role == 'assistant' else m.content }}<end>{% endfor %}"
    + _OPEN
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)

# DeepSeek-R1: no reasoning in any turn, the last system prompt alone, and arguments as text.
FORGETFUL = (
    "<s>{{ (messages | selectattr('role', '==', 'system') | map(attribute='content') | list or [''])[-1] }}"
    "{% for m in messages if m.role != 'system' %}<start>{{ m.role }}:{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:<think>{% endif %}"
)

# Llama 3.1: it trims, escapes results, and writes the first call in place of any text, with an end of its own.
TRIMMING = (
    "<s>{% for m in messages %}<start>{{ m.role }}:{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}</s>"
    "{% elif m.role == 'tool' %}{{ m.content | tojson(ensure_ascii=True) }}<end>"
    "{% else %}{{ m.content | trim }}<end>{% endif %}{% endfor %}" + _OPEN
)

# A transcript, with no token to end a turn.
TRANSCRIPT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content | replace('\n\n', '\n') | e }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
