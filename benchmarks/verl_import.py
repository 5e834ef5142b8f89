"""Imports every RL script of a verl checkout, and holds the results to real bash and real Hydra.

    python -m benchmarks.verl_import CHECKOUT --hydra PYTHON

PYTHON has hydra-core. For the reference, the checkout's scripts are RUN, in a scratch folder and with stubs for the
programs that they start. That is no sandbox, so give it a checkout that you have read.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distrl.cli.compiling import fetch_configs
from distrl.cli.import_verl import FUNCTIONS
from distrl.compiler.driver import compile_loaded
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.importer import import_script
from distrl.compiler.importers.verl.marks import UNKNOWN, UNSET
from distrl.compiler.importers.verl.shell.commands import find_launch
from distrl.dsl.load import load_text

TABLE = {
    "GRPO": "examples/grpo_trainer/run_qwen3_8b_fsdp.sh",
    "PPO": "examples/ppo_trainer/run_qwen3_8b_megatron.sh",
    "GSPO": "examples/gspo_trainer/run_qwen3_8b_fsdp.sh",
    "SAPO": "examples/sapo_trainer/run_qwen3_8b_fsdp.sh",
    "CISPO": "examples/cispo_trainer/run_qwen3_8b_fsdp.sh",
    "RLOO": "examples/rloo_trainer/run_qwen3_8b_fsdp.sh",
    "LoRA": "examples/tuning/lora/run_qwen3_8b_fsdp.sh",
    "distillation": "examples/on_policy_distillation_trainer/run_qwen3_8b_fsdp.sh",
    "one step off": "verl/experimental/one_step_off_policy/shell/dapo_7b_math_fsdp2_4_12.sh",
    "fully async": "verl/experimental/fully_async_policy/shell/dapo_7b_math_fsdp2_4_4.sh",
}
NOT_TEXT = re.compile(r"^\S*(_vl_|minicpm)|model\.path=\S*-VL-|train_files=\S*geo3k|data\.(image|video)_key")
QWEN = re.compile(r"qwen-?(2[._]5|3)(?![._]?5[_-])(?!.next)", re.IGNORECASE)
RECORDER = """#!/bin/bash
[ "$1" = -c ] && exit 1
case " $* " in *" -m verl."*) printf '%s\\0' "$@" > "$RECORD" ;; esac
"""
RESOLVER = """
import json, os, sys
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

def resolved(program, *arguments):
    kind = next((it for it in ("fully_async", "one_step_off") if it in program), None)
    folder = f"verl/experimental/{kind}_policy/config" if kind else "verl/trainer/config"
    names = [it.partition("=")[2] for it in arguments if it.startswith("--config-name")]
    overrides = [it for it in arguments if not it.startswith("--")]
    overrides += [f"hydra.searchpath=[file://{os.getcwd()}/verl/trainer/config]"] * bool(kind)
    with initialize_config_dir(os.path.abspath(folder), version_base=None):
        config = compose(names[-1] if names else f"{kind}_ppo_trainer" if kind else "ppo_trainer", overrides)
    return OmegaConf.to_container(config, resolve=True)

results = {}
for name, command in json.load(sys.stdin).items():
    try:
        results[name] = resolved(*command)
    except Exception as error:
        results[name] = str(error).splitlines()[0]
json.dump(results, sys.stdout)
"""
AVERAGES = {"tokens": "token-mean", "rows": "seq-mean-token-mean", "limit": "seq-mean-token-sum-norm"}


@dataclass
class Script:
    name: str
    command: list[str] | None  # as bash starts it
    cause: str = ""
    starts: bool = False  # in verl as it stands: bash reaches the launch, and Hydra takes its arguments
    ours: dict[str, Any] = field(default_factory=dict)
    theirs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_text(self) -> bool:
        return not NOT_TEXT.search(" ".join([self.name, *(self.command or [])]))

    @property
    def is_qwen(self) -> bool:
        paths = [it for it in self.command or [] if it.startswith("actor_rollout_ref.model.path=")]
        return bool(QWEN.search(paths[-1] if paths else self.name))


def recorded(script: Path, scratch: Path) -> list[str] | None:
    stubs, record = scratch / "bin", scratch / "record"
    if not stubs.exists():
        stubs.mkdir()
        for name in ("python", "python3", "uv", "ray", "hf", "mkdir", "tee"):
            (stubs / name).write_text(RECORDER)
            (stubs / name).chmod(0o755)
        for name in ("date", "dirname", "cat", "env"):
            (stubs / name).symlink_to(shutil.which(name))
        (scratch / "startup").write_text("ulimit() { :; }\n")
    record.unlink(missing_ok=True)
    environment = {"PATH": stubs, "HOME": scratch / "home", "RECORD": record, "BASH_ENV": scratch / "startup"}
    subprocess.run([shutil.which("bash"), script], cwd=scratch, env=environment, capture_output=True, timeout=60)
    words = record.read_text().split("\0")[:-1] if record.exists() else None
    return words and words[words.index("-m") + 1 :]


def reads_as_bash(script: Path, command: list[str], scratch: Path) -> bool:
    """A part that the importer cannot know, such as the date, matches anything."""
    launch = find_launch(script.read_text(), script, [], {})
    words = [UNSET.sub("", it) for it in (launch.program, *launch.arguments) if not UNSET.fullmatch(it)]
    patterns = [".*".join(map(re.escape, UNKNOWN.split(word)[::2])) for word in words]
    theirs = [word.replace(str(scratch / "home"), "~") for word in command]
    return len(patterns) == len(theirs) and all(map(re.fullmatch, patterns, theirs))


def imported(path: Path, script: Script, download: bool) -> None:
    try:
        result = import_script(path, [], {}, None, str(FUNCTIONS), fetch_configs if download else None)
    except RecipeError as error:
        script.cause = str(error)
        return
    refused = [f"{it.key}: {it.reason}" for it in result.findings if it.changes_maths]
    if refused or result.errors:
        script.cause = "; ".join(refused or result.errors[:1])
        return
    compiled = compile_loaded(load_text(result.text), advise=False)
    if compiled.plan:
        lag = re.search(r"\blag = (\d+)", result.text)
        script.ours = of_plan(compiled.plan) | {"lag": int(lag[1]) if lag else 0}
    else:
        script.cause = "imports, but " + next(it.message for it in compiled.diagnostics if it.severity == "error")


def of_plan(plan: Any) -> dict[str, Any]:
    """The plan's values, in verl's words and units."""
    calls = [call for call in plan.calls if not call.evaluates]
    train = next(call for call in calls if call.op == "train" and call.role == "actor")
    generate = next(call for call in calls if call.op == "generate" and call.temperature)
    policy, *terms = train.loss
    name = policy.function.name.removesuffix("_loss") if policy.function else policy.kind
    kl = [(term.weight, term.settings["estimator"]) for term in terms if term.kind == "kl"]
    in_reward = [call.formula for call in calls if call.op == "combine" and call.formula[-3:] == ("-", "*", "-")]
    training, batch = plan.roles["actor"].training, plan.data["train"].batch
    optimizer = training.optimizer
    is_mean_of_rows = name in ("sapo", "geo_mean")
    return {
        "batch": batch,
        "mini-batch": batch // train.updates,
        "epochs": train.epochs,
        "n": generate.n,
        "prompt": plan.data["train"].max_tokens,
        "response": plan.roles["rollout"].generation.max_new_tokens,
        "temperature": generate.temperature,
        "top_p": plan.roles["rollout"].generation.top_p,
        "top_k": plan.roles["rollout"].generation.top_k or -1,
        "loss": {"ppo_clip": "vanilla", "corrected_ppo": "vanilla", "bypass_ppo": "bypass"}.get(name, name),
        "average": AVERAGES["rows" if is_mean_of_rows else train.average],
        "clip": [
            policy.settings[key] for key in ("low", "high", "dual", "tau_pos", "tau_neg") if key in policy.settings
        ],
        "IS cap": policy.settings.get("bounds") if name in ("bypass_ppo", "corrected_ppo") else train.cap,
        "KL loss": kl[0] if kl else None,
        "KL reward": in_reward[0][1] if in_reward else None,
        "entropy": -sum(term.weight for term in terms if term.kind == "entropy"),
        "lr": optimizer.lr,
        "schedule": optimizer.schedule,
        "warm-up": optimizer.warmup,
        "decay": optimizer.weight_decay,
        "grad clip": optimizer.clip,
        "length": f"{plan.experiment.steps} steps" if plan.experiment.steps else f"{plan.experiment.passes:g} passes",
        "LoRA": training.lora and [training.lora.rank, training.lora.alpha],
    }


def of_config(config: dict[str, Any]) -> dict[str, Any]:
    """The same, from the config that Hydra resolves. A step is all that is trained between two syncs."""
    data, algorithm, trainer = config["data"], config["algorithm"], config["trainer"]
    actor, rollout, model = (config["actor_rollout_ref"][part] for part in ("actor", "rollout", "model"))
    optim, correction, asynchronous = actor["optim"], algorithm["rollout_correction"], config.get("async_training")
    batch, steps, rounds, lag = data["train_batch_size"], trainer["total_training_steps"], 1, int("rollout" in config)
    if asynchronous:
        rounds, lag = asynchronous["trigger_parameter_sync_step"], asynchronous["staleness_threshold"]
        batch = rounds * asynchronous["require_batches"] * actor["ppo_mini_batch_size"]
        steps = config["rollout"]["total_rollout_steps"] // batch
    loss = "bypass" if correction["bypass_mode"] else actor["policy_loss"]["loss_mode"]
    clip = [actor["clip_ratio_low"], actor["clip_ratio_high"]] + [actor["clip_ratio_c"]] * (
        loss in ("vanilla", "bypass")
    )
    clip = {"sapo": [actor["tau_pos"], actor["tau_neg"]], "gpg": []}.get(loss, clip)
    has_kl = actor["use_kl_loss"]
    if (
        config["distillation"]["enabled"]
        and not (own := config["distillation"]["distillation_loss"])["use_task_rewards"]
    ):
        loss = "distillation_ppo" if own["use_policy_gradient"] else "distillation"
        clip, has_kl = [own["clip_ratio_low"], own["clip_ratio_high"]], False
    warmup = optim["lr_warmup_steps"] / rounds if optim["lr_warmup_steps"] > 0 else optim["lr_warmup_steps_ratio"]
    return {
        "batch": batch,
        "mini-batch": actor["ppo_mini_batch_size"],
        "epochs": actor["ppo_epochs"],
        "n": rollout["n"],
        "prompt": data["max_prompt_length"],
        "response": rollout["response_length"],
        "temperature": rollout["temperature"],
        "top_p": rollout["top_p"],
        "top_k": rollout["top_k"],
        "loss": loss,
        "average": AVERAGES["rows"] if loss in ("sapo", "geo_mean") else actor["loss_agg_mode"],
        "clip": clip,
        "IS cap": correction["rollout_is_threshold"] if correction["rollout_is"] and loss != "bypass" else None,
        "KL loss": (actor["kl_loss_coef"], actor["kl_loss_type"].replace("low_var_kl", "k3")) if has_kl else None,
        "KL reward": algorithm["kl_ctrl"]["kl_coef"] if algorithm["use_kl_in_reward"] else None,
        "entropy": actor["entropy_coeff"],
        "lr": optim["lr"],
        "schedule": optim.get("lr_decay_style") or optim.get("warmup_style") or optim["lr_scheduler_type"],
        "warm-up": int(warmup * steps) if steps and 0 < warmup < 1 else warmup,
        "decay": optim["weight_decay"],
        "grad clip": optim["clip_grad"],
        "length": f"{steps} steps" if steps else f"{trainer['total_epochs']} passes",
        "LoRA": [model["lora_rank"], model["lora_alpha"]] if model["lora_rank"] else None,
        "lag": lag,
    }


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(shown, value)) or "-"
    if isinstance(value, str) and re.fullmatch(r"[\d.]+", value):
        value = float(value)
    return "-" if value is None else f"{value + 0:g}".replace("e-0", "e-") if isinstance(value, float) else str(value)


def differences(script: Script) -> dict[str, str]:
    pairs = {key: (shown(value), shown(script.ours[key])) for key, value in script.theirs.items()}
    return {key: f"{theirs} / {ours}" for key, (theirs, ours) in pairs.items() if theirs != ours}


def print_rates(scripts: list[Script]) -> None:
    print("| Scripts | Import and compile |\n|---|---|")
    for folder in ("examples", "verl/experimental", ""):
        inside = [it for it in scripts if it.name.startswith(folder)]
        text = [it for it in inside if it.is_text]
        qwen = [it for it in text if it.is_qwen]
        groups = {"all": inside, "text-only": text, "text-only Qwen2.5 and Qwen3": qwen}
        groups["of those, the ones that verl itself starts"] = [it for it in qwen if it.starts]
        for title, group in groups.items():
            count = sum(not it.cause for it in group)
            share = math.floor(100 * count / max(len(group), 1))
            print(f"| {folder or 'both'}: {title} | {count} of {len(group)}, {share}% |")
    print()
    for script in (it for it in scripts if it.cause):
        kind = "not text" if not script.is_text else "Qwen" if script.is_qwen else "other model"
        print(f"{script.name} ({kind}): {script.cause}")


def print_table(scripts: dict[str, Script]) -> None:
    chosen = {title: scripts[name] for title, name in TABLE.items() if name in scripts and scripts[name].theirs}
    print(f"\n| verl / distrl | {' | '.join(chosen)} |\n{'|---' * (len(chosen) + 1)}|")
    for key in next(iter(chosen.values())).theirs if chosen else ():
        cells = [f"{shown(it.theirs[key])} / {shown(it.ours[key])}" for it in chosen.values()]
        print(f"| {key} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("--hydra", metavar="PYTHON", type=os.path.abspath, required=True)
    parser.add_argument("--download", action="store_true", help="fetch the config.json of models outside the catalogue")
    options = parser.parse_args()
    paths = sorted(
        it for folder in ("examples", "verl/experimental") for it in options.checkout.glob(f"{folder}/**/*.sh")
    )
    scripts, misread = {}, []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(scratch := Path(folder).resolve())
        for path in paths:
            name = path.relative_to(options.checkout).as_posix()
            if not re.search("/(sft|generation)/", name):
                script = scripts[name] = Script(name, recorded(path, scratch))
                misread += [name] if script.command and not reads_as_bash(path, script.command, scratch) else []
                imported(path, script, options.download)
        os.chdir(options.checkout)
    launched = sum(bool(it.command) for it in scripts.values())
    print(f"\nbash starts verl in {launched} scripts. The importer reads other arguments in {len(misread)}: {misread}")

    commands = {name: it.command for name, it in scripts.items() if it.command}
    answer = subprocess.run(
        [options.hydra, "-c", RESOLVER], input=json.dumps(commands), stdout=subprocess.PIPE, text=True, check=True
    )
    for name, config in json.loads(answer.stdout).items():
        if isinstance(config, str):
            print(f"Hydra refuses {name}: {config}")
            continue
        scripts[name].starts = True
        if not scripts[name].cause:
            scripts[name].theirs = of_config(config)
    print_rates(list(scripts.values()))
    compared = [it for it in scripts.values() if it.theirs]
    print(
        f"\nOf {len(compared)} compared with Hydra, {sum(not differences(it) for it in compared)} agree in every value."
    )
    for script in filter(differences, compared):
        print(f"{script.name}: {differences(script)}")
    print_table(scripts)


if __name__ == "__main__":
    main()
