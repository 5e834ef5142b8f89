"""A byte-level tokenizer, with merges that can straddle the end of a prompt."""

from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from distrl.compiler.families.registry import architecture_for
from distrl.compiler.plan.architecture import Shape
from distrl.compiler.plan.model import Model

ARCHITECTURE = architecture_for(
    Shape(
        family="llama", layers=1, hidden=8, heads=1, kv_heads=1, head_size=8, ffn=8, vocab=300, context=512, tied=True
    )
)
CHATML = (
    "<s>{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls[0].name }}(){% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def model_with_tokenizer(folder, template, around="<s> $A", normalizer=None):
    pieces = ["<s>", "</s>", "<start>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ġ", "y")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(pieces[:4])
    inner.post_processor = processors.TemplateProcessing(single=around, special_tokens=[("<s>", 0), ("</s>", 1)])
    if normalizer:
        inner.normalizer = normalizer
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return Model(architecture=ARCHITECTURE, source=str(folder))


def all_rows(dataset):
    return dataset.batch(range(len(dataset)))


def marked(batch, model):
    """Each row's text, with its trained tokens in square brackets."""
    inner = Tokenizer.from_file(f"{model.source}/tokenizer.json")
    rows = []
    for row, tokens in enumerate(batch["tokens"]):
        targets = batch["targets"][row].tolist() if "targets" in batch else [False] * len(tokens)
        runs = groupby(zip(tokens.tolist(), targets, strict=True), lambda pair: pair[1])
        texts = [(trained, inner.decode([token for token, _ in run], False)) for trained, run in runs]
        rows.append("".join(f"[{text}]" if trained else text for trained, text in texts))
    return rows


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(arguments):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(content):
    return {"role": "tool", "content": content}
