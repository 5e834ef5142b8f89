"""Sampling for RL: the native engine beside transformers and llama.cpp, on SmolLM2-135M in fp32 on the CPU.

    python -m benchmarks.generation.compare [--llama PREFIX] [--alone]

16 prompts get 8 samples each. A sample ends with its first line, or after 256 tokens, and every peer then samples
rows of exactly those lengths. PREFIX is a conda environment with llama.cpp, whose file the `peers` extra can write.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.engines import MODEL, start_engine
from benchmarks.floors import matmul_peak
from benchmarks.generation import peers
from benchmarks.processes import apart
from distrl.compiler.plan.paging import PAGE_TOKENS
from distrl.compiler.plan.roles import Generation
from distrl.runtime.generation.native.generator import NativeGenerator
from distrl.runtime.generation.protocol import Request, Sampling, generate

SUMS = Path(__file__).parents[2] / "specs/data/sums.jsonl"
PROMPTS, SAMPLES, MOST_NEW = 16, 8, 256
# What a cache takes that reserves each row's full length, and half of it, which is all that ours is given.
RESERVED = PROMPTS * (256 + SAMPLES * MOST_NEW)
CACHE_TOKENS = RESERVED // 2


def make_prompts(tokenizer: Any) -> list[list[int]]:
    rows = [json.loads(line) for line in SUMS.read_text().splitlines()]
    prompts = []
    for number in range(PROMPTS):
        worked = "".join(f"{row['prompt']} {row['answer']}\n" for row in rows[number::5][: 13 + number % 2])
        chat = [{"role": "user", "content": f"{worked}Tell a story about the child who did these sums."}]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    return prompts


def start_native(tokenizer: Any) -> NativeGenerator:
    engine = start_engine(MODEL, "generator", generation=Generation(max_new_tokens=MOST_NEW, cache_tokens=CACHE_TOKENS))
    ends = {token for token in range(len(tokenizer)) if "\n" in tokenizer.decode([token])} | {tokenizer.eos_token_id}
    return NativeGenerator(engine, Sampling(end_tokens=frozenset(ends)), tokenizer.decode, CACHE_TOKENS)


def sample(generator: NativeGenerator, prompts: list[list[int]]) -> tuple[float, list[int]]:
    generator.weights_changed(0)  # no prefix is left from an earlier call
    requests = [
        Request(id=n, prompt=prompt, seeds=range(n * SAMPLES, (n + 1) * SAMPLES), max_new_tokens=MOST_NEW)
        for n, prompt in enumerate(prompts)
    ]
    start = time.perf_counter()
    completions = generate(generator, requests)
    return time.perf_counter() - start, [len(completion.tokens) for completion in completions]


def native(prompts: list[list[int]]) -> tuple[float, list[int]]:
    generator = start_native(AutoTokenizer.from_pretrained(MODEL))
    runs, peaks = zip(*((sample(generator, prompts), matmul_peak()) for _ in range(3)), strict=True)
    ours, lengths, peak = statistics.median(seconds for seconds, _ in runs), runs[0][1], statistics.median(peaks)
    parameters = sum(each.numel() for each in generator.model.parameters())
    flops = 2 * parameters * (sum(map(len, prompts)) + sum(lengths))  # a group's prompt counts once
    used = generator.scheduler.pages.peak * PAGE_TOKENS
    print(f"prompts of {statistics.fmean(map(len, prompts)):.0f} tokens; new ones:", end=" ")
    print(f"mean {statistics.fmean(lengths):.0f}, median {statistics.median(lengths):.0f}, most {max(lengths)}")
    print(f"native: {ours:.1f} s, {flops / ours / peak:.0%} of the matmul peak of {peak / 1e9:.0f} GFLOP/s")
    print(f"cache: at most {used:,} tokens in use, {used / RESERVED:.0%} of full-length rows", flush=True)
    return ours, lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, metavar="PREFIX")
    parser.add_argument("--alone", action="store_true", help="leave out transformers")
    options = parser.parse_args()
    prompts = make_prompts(AutoTokenizer.from_pretrained(MODEL))
    ours, lengths = apart(native, prompts, as_worker=True)
    work = peers.Work(MODEL, prompts, lengths)
    chosen: dict[str, tuple[Any, ...]] = {}
    if options.llama:
        chosen["llama.cpp, one cache"] = (peers.llama_cpp, work, options.llama, True)
        chosen["llama.cpp, a cache for each row"] = (peers.llama_cpp, work, options.llama, False)
    if not options.alone:
        chosen |= {"continuous batching": (peers.continuous_batching, work), "generate": (peers.generate, work)}
    for name, call in chosen.items():
        theirs = apart(*call)
        print(f"{name}: {theirs:.1f} s, {theirs / ours:.1f} times ours", flush=True)


if __name__ == "__main__":
    main()
