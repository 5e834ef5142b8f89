"""Writes the spec of a recipe's settings."""

import re

from distrl.compiler.importers.verl.layouts import Choice, Layouts
from distrl.compiler.importers.verl.models import DEFAULT_MODEL, Model, read_model
from distrl.compiler.importers.verl.pipeline import Pipeline
from distrl.compiler.importers.verl.settings import ACTOR, MODEL, REF, ROLLOUT, Settings
from distrl.compiler.importers.verl.shell_words import known_part
from distrl.compiler.importers.verl.writing import Entries, block, unless
from distrl.dsl.values import Quoted

_TRUNCATIONS = {"error": "error", "left": "truncate_left", "right": "truncate_right"}
_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}
_TAKEN = {"policy", "value_model", "reward_model", "main", "train", "holdout", "actor", "critic", "anchor", "rollout"}
_TAKEN |= {"judge", "drawn", "samples", "score", "reward", "base", "advantages", "step", "greedy", "baseline"}
_SCHEDULE_KEYS = ("lr_scheduler_type", "warmup_style", "lr_decay_style")
_DATA = "~/data/rlhf/gsm8k/"
_REWARD_ARGS = "custom_reward_function.reward_kwargs."


class Translation:
    def __init__(self, settings: Settings, device: str, functions: str, left_open: tuple[Choice, ...]) -> None:
        self._settings, self._functions = settings, functions
        self._pool: Entries = {
            "nodes": (nodes := settings.count("trainer.nnodes", 1, "main.nodes")),
            "devices_per_node": (each := settings.count("trainer.n_gpus_per_node", 8, "main.devices_per_node")),
            "device": device,
        }
        megatron = "megatron" in f"{settings.value('--config-name')} {settings.value(f'{ACTOR}.strategy')}"
        self._layouts = Layouts(settings, megatron, nodes * each, left_open)
        self._prompt_tokens = settings.count("data.max_prompt_length", 512, "train.max_tokens")
        self._new_tokens = settings.count("data.max_response_length", 512, "rollout.max_new_tokens")
        self._batch = settings.count("data.train_batch_size", 1024, "train.batch")
        self._pipeline = Pipeline(settings, functions, self._batch)
        self._models: list[Model] = []

    def text(self) -> str:
        roles = self._roles()
        models = [block(f"model {model.name}", model.entries) for model in self._models]
        blocks = [self._experiment(), *models, block("pool main", self._pool), *self._data(), *roles]
        return "\n\n".join([*blocks, self._pipeline.text()]) + "\n"

    def _experiment(self) -> str:
        settings = self._settings
        # A name often holds the date, which does no harm when it is left out.
        for key in {"trainer.experiment_name", "trainer.project_name"} & settings.given.keys():
            settings.given[key] = known_part(settings.given[key])
        name = re.sub(
            r"\W+", "_", settings.text("trainer.experiment_name", "gsm8k", "the experiment's name"), flags=re.A
        )
        name = name.strip("_") if name[:1].isalpha() and name.strip("_") not in _TAKEN else f"verl_{name}".strip("_")
        steps = settings.count("trainer.total_training_steps", 0, "experiment.steps")
        every = settings.count("trainer.save_freq", -1, "experiment.checkpoint", least=-1)
        checkpoint: Entries = {"final": False}
        if every > 0:
            into = "experiment.checkpoint.keep"
            only_last = settings.flag("trainer.remove_previous_ckpt_in_save", False, into)
            keep = 1 if only_last else settings.count("trainer.max_actor_ckpt_to_keep", 0, into)
            checkpoint = {"every": every, "keep": keep or "all"}
        else:
            settings.note("Like the script, the spec keeps no checkpoints. Remove `final = false` to have them.")
        entries: Entries = {
            "steps": steps or None,
            "passes": None if steps else settings.count("trainer.total_epochs", 30, "experiment.passes"),
            "seed": unless(settings.count("data.seed", 0, "experiment.seed", least=0), 0),
            "checkpoint": checkpoint,
            "log": self._log(),
        }
        if steps:
            settings.without_effect("trainer.total_epochs", "trainer.total_training_steps ends the run")
        return block(f"experiment {name}", entries)

    def _log(self) -> Entries:
        settings = self._settings
        loggers = set(map(str, settings.items("trainer.logger", ["console", "wandb"], "experiment.log")))
        if others := sorted(loggers - {"console", "wandb", "tensorboard"}):
            settings.unsupported("trainer.logger", f"distrl does not log to {', '.join(others)}", changes_maths=False)
        entries: Entries = {"tensorboard": "tensorboard" in loggers or None}
        if "wandb" in loggers:
            entries["wandb"] = Quoted(settings.text("trainer.project_name", "verl_examples", "experiment.log.wandb"))
        return entries

    def _data(self) -> list[str]:
        settings = self._settings
        overlong = "drop"
        if not settings.flag("data.filter_overlong_prompts", False, "train.overlong"):
            overlong = settings.choice("data.truncation", "error", "train.overlong", _TRUNCATIONS)
        settings.without_effect("data.truncation", "overlong prompts are dropped first")
        columns = {
            ours: unless(Quoted(settings.text(key, ours, "train.columns")), ours)
            for ours, key in (("prompt", "data.prompt_key"), ("data_source", "data.reward_fn_key"))
        }

        def data(name: str, key: str, file: str, batch: object, shuffle: bool) -> str:
            default = settings.default_path(key, _DATA + file, f"/path/to/{file}")
            paths = [Quoted(settings.path(path)) for path in settings.items(key, default, f"{name}.path")]
            entries = {
                "path": paths[0] if len(paths) == 1 else paths,
                "batch": batch,
                "max_tokens": self._prompt_tokens,
            }
            more = {"overlong": unless(overlong, "error"), "shuffle": unless(shuffle, True), "columns": columns}
            return block(f"data {name}: prompts", entries | more)

        shuffle = settings.flag("data.shuffle", True, "train.shuffle")
        blocks = [data("train", "data.train_files", "train.parquet", self._batch, shuffle)]
        if self._pipeline.validates:
            blocks.append(data("holdout", "data.val_files", "test.parquet", "all", shuffle=True))
        return blocks

    def _roles(self) -> list[str]:
        settings, layouts = self._settings, self._layouts
        policy = self._model("policy", MODEL, DEFAULT_MODEL)
        if settings.value(f"{ROLLOUT}.dtype") == "float16":
            policy.entries["dtype"] = "fp16"
            settings.without_effect("*.dtype", "the whole model is in fp16")
        actor = layouts.trained("actor", ACTOR, policy) | {"optimizer": self._optimizer("actor", ACTOR, 1e-6)}
        roles = [_role("actor: policy", policy, actor | {"lora": self._lora(policy)})]
        if self._pipeline.has_critic:
            model = self._model("value_model", "critic.model", DEFAULT_MODEL)
            critic = layouts.trained("critic", "critic", model) | {
                "optimizer": self._optimizer("critic", "critic", 1e-5)
            }
            roles.append(_role("critic: critic", model, critic))
        else:
            settings.without_effect("critic.*", "this algorithm has no critic")
        if self._pipeline.has_reference:
            roles.append(_role("anchor: reference", policy, layouts.reference(policy)))
        else:
            settings.without_effect(f"{REF}.*", "no KL term needs a reference")
        sampling = {
            "max_new_tokens": self._new_tokens,
            "temperature": unless(settings.number(f"{ROLLOUT}.temperature", 1, "rollout.temperature"), 1),
            "top_p": unless(settings.number(f"{ROLLOUT}.top_p", 1, "rollout.top_p"), 1),
            "top_k": unless(max(settings.count(f"{ROLLOUT}.top_k", -1, "rollout.top_k", least=-1), 0), 0),
        }
        return [*roles, _role("rollout: generator", policy, layouts.generator(policy) | sampling), self._judge()]

    def _model(self, name: str, key: str, default: str) -> Model:
        model = read_model(self._settings, name, key, default, self._prompt_tokens + self._new_tokens)
        for other in self._models:
            if other.entries == model.entries:
                return other
        self._models.append(model)
        return model

    def _optimizer(self, role: str, key: str, lr: float) -> Entries:
        settings, optim, into = self._settings, f"{key}.optim", f"{role}.optimizer"
        warmup: float = settings.count(f"{optim}.lr_warmup_steps", -1, f"{into}.warmup", least=-1)
        if warmup <= 0:
            warmup = settings.number(f"{optim}.lr_warmup_steps_ratio", 0, f"{into}.warmup")
            if steps := settings.count("trainer.total_training_steps", 0, "experiment.steps"):
                warmup = int(warmup * steps)
        lr = settings.number(f"{optim}.lr", lr, f"{into}.lr")
        steps = settings.count("trainer.total_training_steps", 0, "experiment.steps")
        if 0 < (updates := steps + 1 - self._pipeline.first_step(role)) < warmup:
            settings.note(
                f"The run ends within the {warmup:g} steps of the {role}'s warm-up, so the spec warms up for {updates} "
                f"steps, to the rate that those reach. For a longer run, write lr = {lr:g}, warmup = {warmup:g}."
            )
            lr, warmup = float(f"{lr * updates / warmup:.12g}"), updates
        schedules = [f"{optim}.{name}" for name in _SCHEDULE_KEYS if f"{optim}.{name}" in settings.given] or [""]
        # FSDP and Megatron each have a key of their own for the clip.
        clip = settings.number(f"{optim}.clip_grad", 1, f"{into}.clip")
        betas = settings.items(f"{optim}.betas", [0.9, 0.999], f"{into}.betas")
        return {
            "lr": lr,
            "betas": unless([Quoted(beta) if isinstance(beta, str) else beta for beta in betas], [0.9, 0.999]),
            "weight_decay": unless(settings.number(f"{optim}.weight_decay", 0.01, f"{into}.weight_decay"), 0),
            "clip": unless(settings.number(f"{key}.grad_clip", clip, f"{into}.clip"), 1),
            "warmup": unless(warmup, 0),
            "schedule": unless(settings.choice(schedules[0], "constant", f"{into}.schedule", _SCHEDULES), "constant"),
        }

    def _lora(self, policy: Model) -> Entries:
        settings = self._settings
        prefix, alpha = (f"{MODEL}.lora.", 32) if self._layouts.megatron else (f"{MODEL}.lora_", 16)
        rank = settings.count(f"{prefix}rank", 0, "actor.lora", least=0)
        if not rank:
            settings.without_effect(f"{prefix}alpha", "there are no adapters")
            return {}
        if policy.shape and policy.shape.experts:
            settings.unsupported(f"{prefix}rank", "distrl adapts a mixture's attention, and verl its experts too")
        return {"rank": rank, "alpha": settings.number(f"{prefix}alpha", alpha, "actor.lora.alpha")}

    def _judge(self) -> str:
        settings = self._settings
        file = settings.text("custom_reward_function.path", "", "judge.function")
        if settings.flag("reward_model.enable", False, "judge.model"):
            if file:
                settings.unsupported(
                    "custom_reward_function.path", "it asks for a function that calls the reward model"
                )
            model = self._model("reward_model", "reward_model.model", "~/models/FsfairX-LLaMA3-RM-v0.1")
            return _role("judge: reward", model, {"parallel": {"tp": "auto"}, "park": "auto"})
        settings.without_effect("reward_model.model.*", "there is no reward model")
        if not file:
            settings.note(
                "`default_score` stands in for verl's graders of GSM8K, MATH and DAPO's data. "
                "A row of any other `data_source` stops the run before its first step."
            )
            return block("role judge: reward", {"function": Quoted(f"{self._functions}:default_score")})
        name = settings.text("custom_reward_function.name", "compute_score", "judge.function")
        args = {
            key.removeprefix(_REWARD_ARGS): self._argument(key.removeprefix(_REWARD_ARGS), settings.value(key))
            for key in settings.left()
            if re.fullmatch(re.escape(_REWARD_ARGS) + r"[A-Za-z_]\w*", key) and settings.text(key, "", "judge.args")
        }
        return block("role judge: reward", {"function": Quoted(f"{settings.path(file)}:{name}"), "args": args})

    def _argument(self, name: str, value: object) -> object:
        if isinstance(value, list):
            return [self._argument(name, item) for item in value]
        text, variables = self._settings.secrets.replaced(name, str(value))
        for variable in variables:
            self._settings.note(f"`{name}` holds a secret, so the spec names ${variable} for it. Set that to run it.")
        return Quoted(text) if variables or isinstance(value, str) else value


def _role(head: str, model: Model, entries: Entries) -> str:
    return block(f"role {head}", {"model": model.name, "pool": "main"} | entries)
