"""Tokenizing against `datasets.map`, and a run's memory and start on large data: python benchmarks/large_data.py

The peer only renders and tokenizes rows that it has already loaded. distrl also reads and checks them, and marks the
trained tokens.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC = f"""
experiment large {{ steps = 2 }}
model tiny {{
  tokenizer = "{TOKENIZER}"
  family = llama, layers = 1, hidden = 16, heads = 1, vocab = 49_152, context = 8192
}}
pool local {{ device = cpu }}
data chats: examples {{ path = "tiny", batch = 2, max_tokens = 256, overlong = truncate_left }}
role actor: policy {{ model = tiny, pool = local, optimizer {{ lr = 1e-3 }} }}
pipeline {{ actor.train(chats, loss = cross_entropy()) }}
"""
OURS = """
import sys, time
from pathlib import Path
from distrl.compiler.driver import compile_spec
from distrl.runtime.data.dataset import Dataset
plan = compile_spec(Path("spec.dsl"), [f"chats.path={sys.argv[1]}"]).plan
from transformers import AutoTokenizer
began = time.monotonic()
rows = len(Dataset("chats", plan.data["chats"], plan.models["tiny"], 0))
print(time.monotonic() - began, rows)
"""
PEER = f"""
import os, sys, time
from datasets import disable_progress_bars, load_dataset
from transformers import AutoTokenizer
disable_progress_bars()
tokenizer = AutoTokenizer.from_pretrained("{TOKENIZER}")
rows = load_dataset("json", data_files=f"{{sys.argv[1]}}/*", split="train", cache_dir="peer-cache")
def encode(batch):
    return {{"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}}
began = time.monotonic()
rows = rows.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=["messages"])
print(time.monotonic() - began, len(rows))
"""


def write_conversations(folder: Path, megabytes: float, files: int) -> None:
    """Of 2 to 8 messages, each a passage of Python's manual. One in 50 ends in a line break, as real ones do."""
    words, draw = " ".join(topics.values()).split(), random.Random(0)
    passages = [
        " ".join(words[(at := draw.randrange(len(words) - 300)) : at + draw.randint(10, 300)]) for _ in range(20_000)
    ]
    folder.mkdir()
    for number in range(files):
        with (folder / f"part-{number:03}.jsonl").open("w") as file:
            while file.tell() < megabytes * 10**6 / files:
                contents = [
                    it + "\n" * (draw.random() < 0.02) for it in draw.choices(passages, k=2 * draw.randint(1, 4))
                ]
                messages = [{"role": ("user", "assistant")[at % 2], "content": it} for at, it in enumerate(contents)]
                file.write(json.dumps({"messages": messages}) + "\n")


def write_code(folder: Path, megabytes: float) -> None:
    """From the installed packages, no passage twice: far fewer words repeat than in the conversations."""
    folder.mkdir()
    with (folder / "code.jsonl").open("w") as file:
        for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            text = path.read_text(errors="replace")
            for at in range(0, len(text) - 4000, 4000):
                if "<|" not in (passage := text[at : at + 4000]) and passage.isascii():
                    turns = {"user": passage[:1000].strip(), "assistant": passage[1000:].strip()}
                    file.write(json.dumps({"messages": [{"role": k, "content": v} for k, v in turns.items()]}) + "\n")
            if file.tell() > megabytes * 10**6:
                return


def tokenize(folder: Path, data: str) -> None:
    seconds = {}
    for name, program in (("datasets.map", PEER), ("distrl", OURS)):
        env = os.environ | {"DISTRL_CACHE": str(folder / "timed-cache")}
        done = subprocess.run(
            [sys.executable, "-c", program, data], cwd=folder, env=env, check=True, stdout=subprocess.PIPE
        )
        seconds[name], rows = map(float, done.stdout.split()[-2:])
        print(f"{name}: {rows:,.0f} rows of {data} in {seconds[name]:.1f} s", flush=True)
    print(f"distrl is {seconds['datasets.map'] / seconds['distrl']:.2f}x as fast", flush=True)


def run(folder: Path, data: str, out: str, steps: int = 2) -> tuple[float, dict[str, float]]:
    """The seconds until its first step is done, and the peak MB of its largest process and of those that read."""
    command = [Path(sys.executable).with_name("distrl"), "run", "--out", out, "--set", f"chats.path={data}"]
    metrics = folder / out / "metrics.jsonl"
    before, began, first = metrics.stat().st_size if metrics.exists() else 0, time.monotonic(), None
    env = os.environ | {"DISTRL_CACHE": str(folder / "cache")}
    process = psutil.Popen([*command, "--set", f"large.steps={steps}"], cwd=folder, env=env, stdout=subprocess.DEVNULL)
    peaks, readers = {}, set()
    while process.poll() is None:
        if first is None and metrics.exists() and metrics.stat().st_size > before:
            first = time.monotonic() - began
        with suppress(psutil.Error):
            for each in (process, *process.children(recursive=True)):
                with suppress(psutil.Error, OSError, IndexError):
                    peaks[each.pid] = int(Path(f"/proc/{each.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                    if "spawn_main" in " ".join(each.cmdline()):
                        readers |= {each.pid, each.ppid()}
        time.sleep(0.25)
    assert process.returncode == 0
    reading = max((peaks.get(pid, 0) for pid in readers), default=0)
    return first or time.monotonic() - began, {"largest": max(peaks.values()) / 1024, "reading": reading / 1024}


def scale(folder: Path) -> None:
    peaks = {}
    for data in ("small", "large"):
        seconds, peaks[data] = run(folder, data, f"first-{data}")
        print(f"first start on {data}: {seconds:.0f} s; peak MB {peaks[data]}", flush=True)
    print({name: round(peaks["large"][name] / peaks["small"][name], 3) for name in peaks["large"]}, flush=True)


def starts(folder: Path) -> None:
    for data in ("tiny", "large"):
        out = tempfile.mkdtemp(dir=folder)
        again, resumed = run(folder, data, out)[0], run(folder, data, out, steps=4)[0]
        print(
            f"{data}: a second start reaches its first step in {again:.1f} s, a resume in {resumed:.1f} s", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=3000, help="of the large data; the small has a tenth")
    parser.add_argument("--folder", type=Path, help="keeps the data and the cache, for a further call")
    parser.add_argument("--only", choices=("tokenize", "scale", "starts"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        (folder / "spec.dsl").write_text(SPEC)
        for name, share, files in (("tiny", 0.05 / arguments.megabytes, 1), ("small", 0.1, 100), ("large", 1, 100)):
            if not (folder / name).exists():
                write_conversations(folder / name, share * arguments.megabytes, files)
        if not (folder / "code").exists():
            write_code(folder / "code", arguments.megabytes / 20)
        parts = {
            "tokenize": lambda it: [tokenize(it, data) for data in ("small", "code")],
            "scale": scale,
            "starts": starts,
        }
        for name in [arguments.only] if arguments.only else parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
