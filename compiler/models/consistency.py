"""Fills in a shape's defaults, and checks that its sizes agree with one another."""

from collections.abc import Iterator
from typing import Any

from distrl.compiler.context import Context
from distrl.compiler.examples import SUPERVISED
from distrl.compiler.families.registry import all_families
from distrl.compiler.layout.legality import divisors
from distrl.compiler.plan.architecture import Shape
from distrl.compiler.words import listed, nearest
from distrl.dsl.diagnostic import Check, Refusal

IMPOSSIBLE_SHAPE = Check(
    "impossible-shape",
    "error",
    """A model's sizes contradict one another, or its family.

    Heads divide by `kv_heads`, and `hidden` by the heads unless `head_size` is given. Rotary positions need an even
    head size. Only mixtures have `experts`, and at least `top_k` of them. gpt2 has no grouped or resized heads.""",
    example="""
    - model tiny { family = llama, layers = 4, hidden = 96, heads = 12, kv_heads = 8, vocab = 256, context = 128 }
    + model tiny { family = llama, layers = 4, hidden = 96, heads = 12, kv_heads = 4, vocab = 256, context = 128 }""",
    context=SUPERVISED,
)


def mixtures() -> list[str]:
    return [name for name, family in all_families().items() if family.is_mixture]


def check_shape(context: Context, name: str, given: dict[str, Any]) -> Shape:
    hidden, heads = given["hidden"], given["heads"]
    defaults = {"kv_heads": heads, "head_size": hidden // heads, "ffn": 4 * hidden, "tied": given["family"] == "gpt2"}
    shape = Shape(**defaults | given)
    faults = list(_faults(shape, "head_size" in given))
    for message, keys, help in faults:
        marks = [mark for key in keys for mark in context.spec.mark(f"{name}.{key}")]
        context.report(IMPOSSIBLE_SHAPE(f"in `{name}`, {message}", marks, help=help))
    if faults:
        raise Refusal
    return shape


def _faults(shape: Shape, has_head_size: bool) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Each fault's message, the keys that contribute and the remedy."""
    hidden, heads, kv_heads, size = shape.hidden, shape.heads, shape.kv_heads, shape.head_size
    if not has_head_size and hidden % heads:
        legal = listed(nearest(heads, divisors(hidden)), "or")
        yield (
            f"hidden = {hidden:,} does not divide by {heads:,} heads",
            ("heads", "hidden"),
            (f"use {legal} heads, or give `head_size`"),
        )
    elif shape.family == "gpt2" and heads * size != hidden:
        message = f"{heads:,} heads x head_size {size:,} = {heads * size:,}, and gpt2 needs hidden = {hidden:,}"
        yield message, ("head_size", "heads", "hidden"), "remove `head_size`"
    elif shape.family != "gpt2" and size % 2:
        keys = ("head_size",) if has_head_size else ("heads", "hidden")
        yield f"a head has {size:,} channels, and rotary positions turn them in pairs", keys, "give an even `head_size`"
    if shape.family == "gpt2" and kv_heads != heads:
        yield f"gpt2 cannot have {kv_heads:,} KV heads for {heads:,} heads", ("kv_heads", "family"), "remove `kv_heads`"
    elif heads % kv_heads:
        legal = listed(nearest(kv_heads, divisors(heads)), "or")
        yield (
            f"{heads:,} heads do not divide by {kv_heads:,} KV heads",
            ("kv_heads", "heads"),
            f"use kv_heads = {legal}",
        )
    if shape.family not in mixtures() and (shape.experts or shape.top_k):
        key = "experts" if shape.experts else "top_k"
        message = f"`{key}` belongs to a mixture of experts, and {shape.family} is dense"
        yield message, (key, "family"), f"remove `experts` and `top_k`, or use {listed(mixtures(), 'or')}"
    elif shape.family in mixtures() and not 0 < shape.top_k <= shape.experts:
        message = f"a token cannot go to top_k = {shape.top_k:,} of {shape.experts:,} experts"
        yield message, ("top_k", "experts"), "give `experts`, and a `top_k` of at most that"
