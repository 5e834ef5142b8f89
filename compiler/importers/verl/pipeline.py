"""verl's training step, as a pipeline."""

from dataclasses import dataclass
from math import ceil

from distrl.compiler.importers.verl.advantages import advantages, read_estimator
from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.losses import ActorLoss, read_average
from distrl.compiler.importers.verl.settings import ACTOR, OVERLONG, ROLLOUT, Settings
from distrl.compiler.importers.verl.trainers import Trainer
from distrl.compiler.importers.verl.writing import braces, call, scaled, unless
from distrl.dsl.values import written

_FILTER_METRICS = ("acc", "score", "seq_reward", "seq_final_reward", "reward")
_MANAGERS = ("naive", "dapo", "prime", "batch", "gdpo")
_MOST_REFILLS = 1000


@dataclass
class Pipeline:
    settings: Settings
    trainer: Trainer
    new_tokens: int
    environment: str | None

    def __post_init__(self) -> None:
        settings = self.settings
        self._loss = ActorLoss(settings, *read_average(settings, ACTOR, self.new_tokens))
        rewarded = self._loss.uses_rewards
        self._estimator = read_estimator(settings) if rewarded else ""
        self._kl_in_reward = rewarded and settings.flag("algorithm.use_kl_in_reward", False, "a KL term in the reward")
        self._n = settings.count(f"{ROLLOUT}.n", 1, "generate(n)")
        self._validates_first = settings.flag("trainer.val_before_train", True, "evaluate")
        self._validates_every = settings.count("trainer.test_freq", -1, "evaluate every N", least=-1)
        self.has_critic = self._estimator == "gae"
        self.has_reference = self._kl_in_reward or self._loss.has_kl
        self.has_teacher = self._loss.distils
        self.validates = self._validates_first or self._validates_every > 0

    def text(self) -> str:
        lines = self._sampling()
        lines += ["base = anchor.log_probs(samples)"] * self.has_reference
        if self._estimator:
            lines.append(f"advantages = {advantages(self.settings, self._estimator, self._rewards(), self._n)}")
        else:
            lines.append("report(reward = reward)")
        update = self._train("actor", ACTOR, self._loss.text(), self._loss.average, self._loss.cap)
        if self.has_critic:
            clip = self.settings.number("critic.cliprange_value", 0.5, "value_loss(clip)")
            loss = call("value_loss", "advantages", clip=unless(clip, 0.5))
            average, scale = read_average(self.settings, "critic", self.new_tokens)
            lines.append(self._train("critic", "critic", scaled(scale, loss), average))
        first = self.first_step("actor")
        lines.append(braces(f"when step >= {first}", [update]) if first > 1 else update)
        lines.append(call("rollout.sync", "actor", lag=self.trainer.lag or None, stream=self.trainer.stream or None))
        return braces("pipeline", lines + ([self._evaluation()] if self.validates else []))

    def first_step(self, role: str) -> int:
        if role != "actor":
            return 1
        return max(self.settings.count("trainer.critic_warmup", 0, "the actor's first step", least=0), 1)

    def _generate(self, data: str, **arguments: object) -> str:
        return call("rollout.generate", data, **arguments, environment=self.environment)

    def _sampling(self) -> list[str]:
        settings, batch = self.settings, self.trainer.batch
        filters = settings.flag("algorithm.filter_groups.enable", False, "informative(..)")
        rows = "drawn" if filters else "samples"
        lines = [f"{rows} = {self._generate('train', n=unless(self._n, 1))}"]
        if self._estimator == "remax":
            if filters:
                raise RecipeError("remax needs the samples of every prompt: set algorithm.filter_groups.enable=False")
            lines.append(f"greedy = {self._generate('train', temperature=0)}")
            lines.append(f"baseline = judge.score(greedy){self._shaping('greedy')}")
        if not filters:
            return [*lines, f"reward = judge.score(samples){self._shaping('samples')}"]
        metric = settings.one_of("algorithm.filter_groups.metric", "informative(..)", _FILTER_METRICS)
        if settings.value("algorithm.filter_groups.metric") == "acc" and settings.value("custom_reward_function.path"):
            settings.unsupported(
                "algorithm.filter_groups.metric",
                "distrl filters on the score, and your function's `acc` may differ. If they agree, set it to score",
            )
        final = metric not in ("acc", "score")
        draws = settings.count("algorithm.filter_groups.max_num_gen_batches", 0, "informative(refill)", least=0)
        drawn = draws * settings.count("data.gen_batch_size", batch, "informative(refill)")
        refill = min(ceil(drawn / batch) - 1, _MOST_REFILLS) if draws else _MOST_REFILLS
        return [
            *lines,
            f"score = judge.score(drawn){self._shaping('drawn') if final else ''}",
            f"samples = {call('informative', 'drawn', 'score', refill=refill)}",
            f"reward = rewards_of(samples){'' if final else self._shaping('samples')}",
        ]

    def _shaping(self, rows: str) -> str:
        settings = self.settings
        manager = settings.one_of("reward_model.reward_manager", "judge", _MANAGERS)
        if manager != "dapo" or not settings.flag(f"{OVERLONG}.enable", False, "overlong(..)"):
            return ""
        buffer = settings.count(f"{OVERLONG}.len", 0, "overlong(buffer)")
        end = settings.count("reward_model.reward_kwargs.max_resp_len", self.new_tokens, "overlong(..)")
        penalty = call("overlong", rows, buffer=buffer)
        if end != self.new_tokens and buffer:
            penalty = call("min", f"({end - buffer} - {rows}.length) / {buffer}", 0)
        return f" + {scaled(settings.number(f'{OVERLONG}.penalty_factor', 1, 'the weight of overlong'), penalty)}"

    def _rewards(self) -> str:
        if not self._kl_in_reward:
            return "reward"
        self.settings.one_of("algorithm.kl_penalty", "the KL term in the reward", ("kl", "k1"))
        weight = self.settings.number("algorithm.kl_ctrl.kl_coef", 0.001, "the weight of the reward's KL term")
        return f"reward - {written(weight)} * (actor.log_probs(samples) - base)"

    def _train(self, role: str, key: str, loss: str, average: str, cap: object = None) -> str:
        settings, batch = self.settings, self.trainer.batch
        inherited = settings.value(f"{ACTOR}.ppo_mini_batch_size", 256)
        prompts = settings.count(f"{key}.ppo_mini_batch_size", inherited, f"{role}.train(updates)")
        if prompts > batch:
            raise RecipeError(f"{key}.ppo_mini_batch_size, {prompts}, is above data.train_batch_size, {batch}")
        if batch % prompts:
            settings.note(f"{prompts} prompts do not divide the batch, so the {role}'s mini-batches are smaller.")
        epochs = settings.count(f"{key}.ppo_epochs", settings.value(f"{ACTOR}.ppo_epochs", 1), f"{role}.train(epochs)")
        if role == "actor" and prompts == batch and epochs == 1:
            for replay in ("*.router_replay.*", "*.enable_rollout_routing_replay"):
                settings.without_effect(replay, "a step's only update meets the weights that sampled")
        return call(
            f"{role}.train",
            "samples",
            loss=loss,
            updates=unless(ceil(batch / prompts), 1),
            epochs=unless(epochs, 1),
            average=unless(average, "tokens"),
            cap=cap,
        )

    def _evaluation(self) -> str:
        settings, key, every = self.settings, f"{ROLLOUT}.val_kwargs", self._validates_every
        temperature = settings.number(f"{key}.temperature", 0, "the evaluation's temperature")
        sampling: dict[str, object] = {"temperature": temperature}
        if temperature:  # greedy samples of one prompt are all the same
            top_k = max(settings.count(f"{key}.top_k", -1, "the evaluation's top_k", least=-1), 0)
            top_p = settings.number(f"{key}.top_p", 1, "the evaluation's top_p")
            sampling = {"n": unless(settings.count(f"{key}.n", 1, "the evaluation's n"), 1)} | sampling
            sampling["top_p"] = unless(top_p, settings.value(f"{ROLLOUT}.top_p", 1))
            sampling["top_k"] = unless(top_k, max(settings.count(f"{ROLLOUT}.top_k", -1, "rollout.top_k", least=-1), 0))
        if not self._validates_first:
            settings.note("`evaluate` also runs before the first step, which changes nothing in training.")
        report = f"report(validation = judge.score({self._generate('holdout', **sampling)}))"
        return braces(f"evaluate every {every}" if every > 0 else "evaluate", [report])
