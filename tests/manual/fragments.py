"""Makes a whole spec of a part that a page shows, by adding the declarations and values that it takes for granted."""

import re

from distrl.dsl.syntax import KEYWORDS

# MODEL and POOL become those that the fragment's own roles use.
_DECLARATIONS = """
experiment example { steps = 200 }
model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }
model qwen { source = "Qwen/Qwen2.5-7B-Instruct" }
model qwen7b { source = "Qwen/Qwen2.5-7B-Instruct" }
model moe { source = "Qwen/Qwen3-30B-A3B" }
pool local { devices_per_node = 1 }
pool main { nodes = 2, devices_per_node = 8, device = h200 }
data questions: prompts { path = "questions.jsonl", batch = 16, max_tokens = 64 }
data train: prompts { path = "train.jsonl", batch = 16, max_tokens = 64 }
data holdout: prompts { path = "holdout.jsonl", batch = all, max_tokens = 64 }
data chats: examples { path = "chats.jsonl", batch = 16, max_tokens = 64 }
data choices: pairs { path = "choices.jsonl", batch = 16, max_tokens = 64 }
role actor: policy { model = MODEL, pool = POOL, optimizer { lr = 1e-6 } }
role anchor: reference { model = MODEL, pool = POOL }
role rollout: generator { model = MODEL, pool = POOL, max_new_tokens = 32 }
role judge: reward { rule = exact_match }
role editor: reward { rule = exact_match }
"""
_VALUES = [
    "samples = rollout.generate(questions, n = 8)",
    "reward = judge.score(samples)",
    "advantages = grpo(reward)",
    "base = anchor.log_probs(samples)",
]
_TRAIN = "actor.train(samples, loss = ppo_clip(advantages))"
_SYNC = "rollout.sync(actor)"
_EVALUATE = "evaluate { report(accuracy = judge.score(rollout.generate(holdout))) }\n"


def whole_spec(fragment):
    declares = re.search(rf"^(?!every|when)({'|'.join(KEYWORDS)}|cluster|health)\b[^=(\n]*[{{\"=]", fragment, re.M)
    text = fragment if declares else _pipeline(fragment)
    if not re.search(r"^pipeline \{", text, re.M):
        text += _pipeline(_EVALUATE if "keep_best" in text else "")
    model = re.search(r"\bmodel = (\w+)|^model (\w+)", text, re.M)
    pool = re.search(r"\bpool = (\w+)|^pool (\w+)", text, re.M)
    known = _DECLARATIONS.replace("MODEL", model[1] or model[2] if model else "smol")
    known = known.replace("POOL", pool[1] or pool[2] if pool else "local")
    for line in reversed(known.strip().splitlines()):
        keyword, name = re.findall(r"\w+", line)[:2]
        is_own = re.search(r"^experiment " if keyword == "experiment" else rf"^\w+ {name}\b", text, re.M)
        if not is_own and (keyword == "experiment" or _mentions(text, name)):
            text += f"{line}\n"
    return text


def _mentions(text, name):
    return re.search(rf'(?<![\w."/]){name}\b(?! =)', text)


def _pipeline(statements):
    """They become part of a GRPO step."""
    if statements.startswith("evaluate"):  # its names are its own
        return _pipeline("").removesuffix("}\n").replace("reward", "scores") + f"{statements}}}\n"
    if ".train(" not in statements:
        statements = f"{_TRAIN}\n{statements}" if "samples =" not in statements else f"{statements}{_TRAIN}\n"
    for line in reversed(_VALUES):
        name = line.split()[0]
        if _mentions(statements, name) and not re.search(rf"^\s*{name} =", statements, re.M):
            assigned = re.search(r"^samples = .*\n", statements, re.M)
            place = assigned.end() if assigned else 0
            statements = f"{statements[:place]}{line}\n{statements[place:]}"
    if "rollout." in statements and "rollout.sync" not in statements:
        statements += f"{_SYNC}\n"
    return f"pipeline {{\n{statements}}}\n"
