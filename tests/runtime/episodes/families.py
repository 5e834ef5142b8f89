"""Real chat templates, as TRL ships them, on a byte-level tokenizer, and turns as each family's models write them."""

# ruff: noqa: RUF001

import json
import re
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from distrl.compiler.plan.model import Model
from tests.runtime.data.models import ARCHITECTURE
from tests.support.runs import ROOT

TEMPLATES = ROOT / ".venv/trl/trl/chat_templates"
_CONTROL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z][A-Z_]{3,}\]"
    r"|</?(?:s|think|tool_call|tool_response|arg_key|arg_value|assistant)>"
)
# As their generation_config.json has them. The first is the tokenizer's own.
ENDS = {
    "qwen|nemotron|smollm|lfm": ["<|im_end|>"],
    "glm": ["<|endoftext|>", "<|observation|>", "<|user|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "mistral": ["</s>"],
    "laguna": ["</assistant>"],
}


class Family(NamedTuple):
    call: str  # with {} where its calls go
    one_call: str  # with WHO for the person
    answer: str
    between: str = ""
    thinks: bool = True
    segments: int = 2  # of a call, an answer, the user's reply and another answer

    def calling(self, *people):
        return self.call.replace("{}", self.between.join(self.one_call.replace("WHO", it) for it in people))


_JSON = '<tool_call>\n{"name": "room_of", "arguments": {"person": "WHO"}}\n</tool_call>'
_XML = "<tool_call>\n<function=room_of>\n<parameter=person>\nWHO\n</parameter>\n</function>\n</tool_call>"
FAMILIES = {
    "qwen2_5": Family("{}<|im_end|>", _JSON, "In yours.<|im_end|>", "\n", thinks=False, segments=1),
    "qwen3": Family(
        "<think>\nhm\n</think>\n\n{}<|im_end|>", _JSON, "<think>\nso\n</think>\n\nIn yours.<|im_end|>", "\n"
    ),
    "qwen3_5_think": Family("hm\n</think>\n\n{}<|im_end|>", _XML, "so\n</think>\n\nIn yours.<|im_end|>", "\n"),
    "glm4moe": Family(
        "\n<think>hm</think>\n{}<|observation|>",
        "<tool_call>room_of\n<arg_key>person</arg_key>\n<arg_value>WHO</arg_value>\n</tool_call>",
        "\n<think>so</think>\nIn yours.<|user|>",
        "\n",
    ),
    "deepseekv3_v2": Family(
        "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>room_of\n```json\n{"person": "WHO"}\n```<｜tool▁call▁end｜>',
        "In yours.<｜end▁of▁sentence｜>",
        "\n",
        thinks=False,
        segments=1,
    ),
    "llama3_1": Family(
        "{}<|eot_id|>", '{"name": "room_of", "parameters": {"person": "WHO"}}', "In yours.<|eot_id|>", None, False, 1
    ),
    "mistral_medium_3_5": Family(
        "[THINK]hm[/THINK]{}</s>",
        '[TOOL_CALLS]room_of[ARGS]{"person": "WHO"}',
        "[THINK]so[/THINK]In yours.</s>",
        segments=1,
    ),
    "gemma4": Family(
        "<|channel>thought\nhm\n<channel|>{}<|tool_response>",
        '<|tool_call>call:room_of{person:<|"|>WHO<|"|>}<tool_call|>',
        "In yours.<turn|>",
    ),
    "gptoss": Family(
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant{}<|call|>",
        ' to=functions.room_of<|channel|>commentary json<|message|>{"person": "WHO"}',
        "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>In yours.<|return|>",
        None,
    ),
    "lfm2_2_5": Family(
        "<think>hm</think><|tool_call_start|>[{}]<|tool_call_end|><|im_end|>",
        "room_of(person='WHO')",
        "<think>so</think>In yours.<|im_end|>",
        ", ",
    ),
    "smollm2": Family(
        "{}<|im_end|>",
        '<tool_call>{"name": "room_of", "arguments": {"person": "WHO"}}</tool_call>',
        "In yours.<|im_end|>",
        "\n",
        False,
        1,
    ),
}


def ends_of(name):
    return next((ends for pattern, ends in ENDS.items() if re.match(pattern, name)), None)


def save_tokenizer(folder, name):
    """Tags for thinking and tools are added tokens that are not special, as Qwen's are. It has one merge, of " y"."""
    template, ends = (TEMPLATES / f"{name}.jinja").read_text(), ends_of(name)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ġ", "y")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    for text in dict.fromkeys(["<s>", *ends, *_CONTROL.findall(template)]):
        is_special = text in ("<s>", *ends) or text.startswith(("<|", "["))
        inner.add_tokens([AddedToken(text, special=is_special, normalized=False)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=ends[0])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": list(map(inner.token_to_id, ends))}))
    return Model(architecture=ARCHITECTURE, source=str(folder), clock="2026-01-01T00:00:00"), tokenizer
