"""Writes the spec of a recipe's settings."""

import os
import re

from distrl.compiler.importers.verl.data import RowCounter, data_blocks
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.layouts import Choice, Layouts
from distrl.compiler.importers.verl.marks import known_part
from distrl.compiler.importers.verl.models import DEFAULT_MODEL, Model, check_initial_weights, read_model
from distrl.compiler.importers.verl.optimizer import read_lora, read_optimizer
from distrl.compiler.importers.verl.pipeline import Pipeline
from distrl.compiler.importers.verl.settings import ACTOR, MODEL, REF, ROLLOUT, Settings
from distrl.compiler.importers.verl.tools import read_environment
from distrl.compiler.importers.verl.trainers import read_trainer
from distrl.compiler.importers.verl.writing import Entries, block, unless
from distrl.dsl.values import Quoted

_TAKEN = {"policy", "value_model", "reward_model", "main", "train", "holdout", "actor", "critic", "anchor", "rollout"}
_TAKEN |= {"judge", "drawn", "samples", "score", "reward", "base", "advantages", "step", "greedy", "baseline"}
_TAKEN |= {"teacher", "teacher_model", "tools", "sampling", "teaching", "scoring"}
_TEACHERS = "distillation.teacher_models."


class Translation:
    def __init__(
        self, settings: Settings, program: str, device: str, left_open: tuple[Choice, ...], rows_of: RowCounter
    ) -> None:
        self._settings, self._device, self._left_open = settings, device, left_open
        self._trainer = read_trainer(settings, program, rows_of)
        self._pools: dict[str, Entries] = {}
        self._models: list[Model] = []
        devices = self._pool("main", "trainer", nodes=1)
        self._layouts = Layouts(settings, self._trainer.engine == "megatron", devices, left_open)
        self._prompt_tokens = settings.count("data.max_prompt_length", 512, "train.max_tokens")
        new_tokens = settings.count("data.max_response_length", 512, "rollout.max_new_tokens")
        self._new_tokens = settings.count(f"{ROLLOUT}.response_length", new_tokens, "rollout.max_new_tokens")
        self._environment = read_environment(settings, self._prompt_tokens, self._new_tokens)
        self._pipeline = Pipeline(settings, self._trainer, self._new_tokens, "tools" if self._environment else None)

    def text(self) -> str:
        experiment, roles = self._experiment(), self._roles()
        models = [block(f"model {model.name}", model.entries) for model in self._models]
        pools = [block(f"pool {name}", entries) for name, entries in self._pools.items()]
        data = data_blocks(self._settings, self._trainer.batch, self._prompt_tokens, self._pipeline.validates)
        return "\n\n".join([experiment, *models, *pools, *data, *roles, self._pipeline.text()]) + "\n"

    def _pool(self, name: str, key: str, nodes: int, each: int = 8) -> int:
        """Gives its devices. A pool without nodes is not written."""
        nodes = self._settings.count(f"{key}.nnodes", nodes, f"{name}.nodes")
        each = self._settings.count(f"{key}.n_gpus_per_node", each, f"{name}.devices_per_node")
        if nodes:
            self._pools[name] = {"nodes": nodes, "devices_per_node": each, "device": self._device}
        return nodes * each

    def _experiment(self) -> str:
        settings, steps = self._settings, self._trainer.steps
        # A name often holds the date, which does no harm when it is left out.
        for key in {"trainer.experiment_name", "trainer.project_name"} & settings.given.keys():
            settings.given[key] = settings.secrets.masked(known_part(settings.given[key]))
        title = settings.text("trainer.experiment_name", "gsm8k", "the experiment's name")
        name = re.sub(r"\W+", "_", title, flags=re.A)
        name = name.strip("_") if name[:1].isalpha() and name.strip("_") not in _TAKEN else f"verl_{name}".strip("_")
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
            "log": self._log(title if title.strip("_") != name else None),
        }
        return block(f"experiment {name}", entries)

    def _log(self, title: str | None) -> Entries:
        settings = self._settings
        loggers = set(map(str, settings.items("trainer.logger", ["console", "wandb"], "experiment.log")))
        if others := sorted(loggers - {"console", "wandb", "tensorboard"}):
            settings.unsupported("trainer.logger", f"distrl does not log to {', '.join(others)}", changes_maths=False)
        entries: Entries = {"tensorboard": "tensorboard" in loggers or None}
        if "wandb" in loggers:
            project = settings.text("trainer.project_name", "verl_examples", "experiment.log.wandb")
            team = settings.variable("WANDB_ENTITY")
            entries["wandb"] = Quoted(f"{team}/{project}" if team and "/" not in project else project)
            entries["wandb_name"] = Quoted(title) if title and title.isprintable() else None
        return entries

    def _roles(self) -> list[str]:
        settings, layouts, pipeline = self._settings, self._layouts, self._pipeline
        policy = self._model("policy", f"{MODEL}.path", DEFAULT_MODEL, self._policy_entries())
        check_initial_weights(settings, ACTOR, policy)
        replays = self._replays_routing(policy)
        actor = layouts.trained("actor", ACTOR, policy) | self._optimizer("actor", ACTOR)
        actor |= {"lora": read_lora(settings, policy, layouts.megatron), "replay_routing": replays or None}
        roles = [_role("actor: policy", policy, actor)]
        if pipeline.has_critic:
            model = self._model("value_model", "critic.model.path", DEFAULT_MODEL)
            check_initial_weights(settings, "critic", model)
            critic = layouts.trained("critic", "critic", model) | self._optimizer("critic", "critic")
            roles.append(_role("critic: critic", model, critic))
        else:
            settings.without_effect("critic.*", "this algorithm has no critic")
        if pipeline.has_reference:
            check_initial_weights(settings, REF, policy)
            roles.append(_role("anchor: reference", policy, layouts.reference(policy)))
        else:
            settings.without_effect(f"{REF}.*", "no KL term needs a reference")
        if pipeline.has_teacher:
            roles.append(self._teacher())
        else:
            settings.without_effect("distillation.*", "there is no distillation")
        roles += [self._generator(policy, replays), self._judge()]
        return roles + [block("role tools: environment", self._environment)] * bool(self._environment)

    def _optimizer(self, role: str, key: str) -> Entries:
        return {"optimizer": read_optimizer(self._settings, self._trainer, role, key, self._pipeline.first_step(role))}

    def _policy_entries(self) -> Entries:
        settings, entries = self._settings, {}
        if settings.value(f"{ROLLOUT}.dtype") == "float16":
            entries["dtype"] = "fp16"
            for key in settings.left():
                if key.endswith((".dtype", ".param_dtype")) and settings.value(key) in ("float16", "fp16"):
                    settings.without_effect(key, "the whole model is in fp16")
        if template := settings.text(f"{MODEL}.custom_chat_template", "", "policy.chat_template"):
            entries["chat_template"] = Quoted(settings.secrets.masked(template))
        variables = settings.arguments("data.apply_chat_template_kwargs", "policy.chat_template_kwargs")
        return entries | {"chat_template_kwargs": variables}

    def _model(self, name: str, key: str, default: str, entries: Entries | None = None) -> Model:
        model = read_model(self._settings, name, key, default, self._prompt_tokens + self._new_tokens)
        model.entries.update({key: value for key, value in (entries or {}).items() if value})
        for other in self._models:
            if other.entries == model.entries:
                return other
        self._models.append(model)
        return model

    def _replays_routing(self, policy: Model) -> bool:
        """verl's R3 replays the sampler's routing, as distrl does. Its R2 replays the trainer's own."""
        settings = self._settings
        keys = [key for key in settings.given if key.endswith(".router_replay.mode") and settings.value(key) == "R3"]
        if not keys or (policy.shape and not policy.shape.experts):
            return False
        for key in (*keys, f"{ROLLOUT}.enable_rollout_routing_replay"):
            settings.text(key, "", "actor.replay_routing")
        return True

    def _generator(self, policy: Model, replays: bool) -> str:
        settings, entries = self._settings, self._layouts.generator(policy)
        if key := self._trainer.sampling_pool:
            each = settings.value("trainer.n_gpus_per_node", 8) if key == ROLLOUT else 8
            if not self._pool("sampling", key, nodes=0, each=each):
                raise RecipeError(f"this trainer samples on nodes of its own, so it needs {key}.nnodes")
            entries |= {"pool": "sampling", "park": None}
        entries |= {
            "max_new_tokens": self._new_tokens,
            "temperature": unless(settings.number(f"{ROLLOUT}.temperature", 1, "rollout.temperature"), 1),
            "top_p": unless(settings.number(f"{ROLLOUT}.top_p", 1, "rollout.top_p"), 1),
            "top_k": unless(max(settings.count(f"{ROLLOUT}.top_k", -1, "rollout.top_k", least=-1), 0), 0),
        }
        return _role("rollout: generator", policy, entries | self._engine(replays))

    def _engine(self, replays: bool) -> Entries:
        settings, key = self._settings, f"{ROLLOUT}.name"
        if replays or self._device == "cpu":
            why = "replaying the routing needs it" if replays else "vLLM's wheel is for GPUs"
            settings.without_effect(key, f"the native engine samples, since {why}")
        if settings.value(key) != "vllm" or key in settings.findings or "sampling engine" in self._left_open:
            settings.without_effect(key, "the native engine samples")
            return {}
        settings.text(key, "", "rollout.engine")
        flags = {"enforce_eager": False, "enable_prefix_caching": True}
        tuning = {
            name: unless(settings.flag(f"{ROLLOUT}.{name}", it, "rollout.vllm"), it) for name, it in flags.items()
        }
        if "generator sizes" not in self._left_open:
            for name in ("max_num_seqs", "max_num_batched_tokens"):
                tuning[name] = settings.count(f"{ROLLOUT}.{name}", 0, "rollout.vllm") or None
        return {"engine": "vllm", "vllm": tuning}

    def _teacher(self) -> str:
        settings = self._settings
        keys = [
            key for key in settings.given if re.fullmatch(rf"{_TEACHERS}\w+\.model_path", key) and settings.value(key)
        ]
        if not keys:
            raise RecipeError(f"distillation needs {_TEACHERS}teacher_model.model_path")
        for key in keys[1:]:
            settings.unsupported(key, "it asks for a teacher for each part of the data, and the import has one")
        model = self._model("teacher_model", keys[0], "")
        if self._pool("teaching", "distillation", nodes=0):
            return _role("teacher: reference", model, {"pool": "teaching", "parallel": self._layouts.open_sizes(model)})
        return _role("teacher: reference", model, {"parallel": self._layouts.open_sizes(model), "park": "auto"})

    def _judge(self) -> str:
        settings = self._settings
        file = settings.text("custom_reward_function.path", "", "judge.function")
        if settings.flag("reward_model.enable", False, "judge.model"):
            if file:
                settings.unsupported(
                    "custom_reward_function.path", "it asks for a function that calls the reward model"
                )
            model = self._model("reward_model", "reward_model.model.path", "~/models/FsfairX-LLaMA3-RM-v0.1")
            apart = settings.flag("reward_model.enable_resource_pool", False, "judge.pool")
            place = {"pool": "scoring"} if apart and self._pool("scoring", "reward_model", 0) else {"park": "auto"}
            return _role("judge: reward", model, {"parallel": {"tp": "auto"}, **place})
        for unused in ("model.*", "enable_resource_pool", "nnodes", "n_gpus_per_node"):
            settings.without_effect(f"reward_model.{unused}", "there is no reward model")
        if not file:
            settings.note(
                "`default_score` stands in for verl's graders of GSM8K, MATH and DAPO's data. "
                "A row of any other `data_source` stops the run before its first step."
            )
            return block("role judge: reward", {"function": settings.function("default_score")})
        name = settings.text("custom_reward_function.name", "compute_score", "judge.function")
        function = Quoted(f"{settings.path(file)}:{name}")
        args = settings.arguments("custom_reward_function.reward_kwargs", "judge.args")
        if settings.value("reward_model.reward_manager") == "gdpo":
            if not os.path.isfile(os.path.expanduser(settings.path(file))):
                settings.unsupported("custom_reward_function.path", "there is no such file")
            title = Quoted(settings.text("trainer.experiment_name", "gsm8k", "the experiment's name"))
            function, args = settings.function("named_score"), args | {"function": function, "experiment_name": title}
        return block("role judge: reward", {"function": function, "args": args})


def _role(head: str, model: Model, entries: Entries) -> str:
    return block(f"role {head}", {"model": model.name, "pool": "main"} | entries)
