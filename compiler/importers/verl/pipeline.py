"""verl's training step, as a pipeline."""

import re
from dataclasses import dataclass
from math import ceil

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.settings import ACTOR, ROLLOUT, Settings
from distrl.compiler.importers.verl.writing import braces, call, unless
from distrl.dsl.values import Quoted, written

_ESTIMATORS = ("gae", "grpo", "grpo_vectorized", "rloo", "rloo_vectorized", "reinforce_plus_plus", "remax")
_OWN_ESTIMATORS = ("reinforce_plus_plus_baseline", "gpg")
_LOSSES = ("vanilla", "gspo", "geo_mean", "sapo", "cispo", "gpg")
_KL = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
# With a `+`, verl gives an estimator the gradient of k2, which our k1 has too.
_KL |= {f"{name}+": "k2" if ours == "k3" else ours for name, ours in _KL.items()}
_SUM, _SCALED_SUM = "seq-mean-token-sum", "seq-mean-token-sum-norm"
_AVERAGES = {"token-mean": "tokens", "seq-mean-token-mean": "rows", _SUM: "limit", _SCALED_SUM: "limit"}
_DEFAULT_CAP = 2  # verl's and ours
_TAUS = {"tau_pos": 1.0, "tau_neg": 1.05}
_FILTER_METRICS = ("acc", "score", "seq_reward", "seq_final_reward")
_MOST_REFILLS = 1000
_OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg"
_CORRECTION = "algorithm.rollout_correction"


@dataclass
class Pipeline:
    settings: Settings
    functions: str  # the file that has what the language lacks
    batch: int

    def __post_init__(self) -> None:
        settings = self.settings
        # No other estimator of verl's has a critic, so grpo is the nearest to one that we lack.
        key, known = "algorithm.adv_estimator", {name: name for name in _ESTIMATORS + _OWN_ESTIMATORS}
        self._estimator = settings.choice(key, "grpo" if settings.value(key) else "gae", "the advantages", known)
        self._kl_in_reward = settings.flag("algorithm.use_kl_in_reward", False, "a KL term in the reward")
        self._kl_in_loss = settings.flag(f"{ACTOR}.use_kl_loss", False, "a KL term in the loss")
        self._n = settings.count(f"{ROLLOUT}.n", 1, "generate(n)")
        self._validates_first = settings.flag("trainer.val_before_train", True, "validation before training")
        self._validates_every = settings.count("trainer.test_freq", -1, "validation every N steps", least=-1)
        self.has_critic = self._estimator == "gae"
        self.has_reference = self._kl_in_reward or self._kl_in_loss
        self.validates = self._validates_first or self._validates_every > 0

    def text(self) -> str:
        lines = [braces("when step == 1", [self._validation("initial_validation")])] if self._validates_first else []
        lines += self._sampling()
        lines += ["base = anchor.log_probs(samples)"] * self.has_reference
        lines.append(f"advantages = {self._advantages()}")
        update = self._actor_update()
        if self.has_critic:
            clip = self.settings.number("critic.cliprange_value", 0.5, "value_loss(clip)")
            loss = call("value_loss", "advantages", clip=unless(clip, 0.5))
            average, scale = self._average("critic")
            lines.append(self._train("critic", "critic", _scaled(scale, loss), average))
        first = self.first_step("actor")
        lines.append(braces(f"when step >= {first}", [update]) if first > 1 else update)
        lines.append("rollout.sync(actor)")
        if self._validates_every > 0:
            lines.append(braces(f"every {self._validates_every}", [self._validation("validation")]))
        return braces("pipeline", lines)

    def first_step(self, role: str) -> int:
        if role != "actor":
            return 1
        return max(self.settings.count("trainer.critic_warmup", 0, "the actor's first step", least=0), 1)

    def _sampling(self) -> list[str]:
        settings = self.settings
        filters = settings.flag("algorithm.filter_groups.enable", False, "informative(..)")
        rows = "drawn" if filters else "samples"
        lines = [f"{rows} = {call('rollout.generate', 'train', n=unless(self._n, 1))}"]
        shaping = ""
        manager = _one_of(settings, "reward_model.reward_manager", "judge", ("naive", "dapo", "prime", "batch"))
        if manager == "dapo" and settings.flag(f"{_OVERLONG}.enable", False, "overlong(..)"):
            penalty = call("overlong", rows, buffer=settings.count(f"{_OVERLONG}.len", 0, "overlong(buffer)"))
            shaping = (
                f" + {_scaled(settings.number(f'{_OVERLONG}.penalty_factor', 1, 'the weight of overlong'), penalty)}"
            )
            limit = "reward_model.reward_kwargs.max_resp_len"
            if settings.value(limit) not in (None, settings.value("data.max_response_length", 512)):
                settings.unsupported(limit, "the penalty always ends at data.max_response_length")
        if self._estimator == "remax":
            if filters:
                raise RecipeError("remax needs the samples of every prompt: set algorithm.filter_groups.enable=False")
            lines.append(f"greedy = {call('rollout.generate', 'train', temperature=0)}")
            lines.append(f"baseline = judge.score(greedy){shaping.replace('(samples', '(greedy')}")
        if not filters:
            return [*lines, f"reward = judge.score(samples){shaping}"]
        metric = _one_of(settings, "algorithm.filter_groups.metric", "informative(..)", _FILTER_METRICS)
        final = metric == "seq_final_reward"
        draws = settings.count("algorithm.filter_groups.max_num_gen_batches", 0, "informative(refill)", least=0)
        drawn = draws * settings.count("data.gen_batch_size", self.batch, "informative(refill)")
        refill = min(ceil(drawn / self.batch) - 1, _MOST_REFILLS) if draws else _MOST_REFILLS
        return [
            *lines,
            f"score = judge.score(drawn){shaping if final else ''}",
            f"samples = {call('informative', 'drawn', 'score', refill=refill)}",
            f"reward = rewards_of(samples){'' if final else shaping.replace('(drawn', '(samples')}",
        ]

    def _advantages(self) -> str:
        settings, rewards = self.settings, "reward"
        if self._kl_in_reward:
            _one_of(settings, "algorithm.kl_penalty", "the KL term in the reward", ("kl", "k1"))
            weight = settings.number("algorithm.kl_ctrl.kl_coef", 0.001, "the weight of the reward's KL term")
            rewards = f"reward - {written(weight)} * (actor.log_probs(samples) - base)"
        kind = self._estimator.removesuffix("_vectorized")
        if kind in ("gae", "reinforce_plus_plus"):
            gamma = unless(settings.number("algorithm.gamma", 1, "gamma"), 1)
            if kind == "reinforce_plus_plus":
                return call("reinforce", rewards, gamma=gamma)
            lam = unless(settings.number("algorithm.lam", 1, "gae(lam)"), 1)
            return call("gae", rewards, "critic.values(samples)", gamma=gamma, lam=lam)
        if kind == "remax":
            return call("remax", rewards, "baseline")
        if kind in _OWN_ESTIMATORS:
            return call("custom_advantages", self._function(f"{kind}_advantages"), rewards)
        if self._n == 1:
            settings.note(
                f"With one sample for each prompt, verl's {kind} has no baseline: the advantage is the reward."
            )
            return call("custom_advantages", self._function("unchanged_advantages"), rewards)
        if kind == "rloo":
            return call("rloo", rewards)
        std = settings.flag("algorithm.norm_adv_by_std_in_grpo", True, "grpo(std)")
        return call("grpo", rewards, std=unless(std, True))

    def _actor_update(self) -> str:
        settings = self.settings
        average, scale = self._average(ACTOR)
        loss = self._policy_loss(average)
        if settings.value(f"{ACTOR}.policy_loss.loss_mode") not in ("sapo", "geo_mean"):  # always means over rows
            loss = _scaled(scale, loss)
        if self._kl_in_loss:
            estimator = settings.choice(f"{ACTOR}.kl_loss_type", "low_var_kl", "kl(estimator)", _KL)
            if settings.value(f"{ACTOR}.kl_loss_type") in ("kl", "k1"):
                settings.note(
                    "In verl the gradient of a k1 loss ignores the reference. Here it is that of the KL, as with k1+."
                )
            weight = scale * settings.number(f"{ACTOR}.kl_loss_coef", 0.001, "the weight of kl(..)")
            loss += f" + {_scaled(weight, call('kl', 'base', estimator=unless(estimator, 'k3')))}"
        if bonus := settings.number(f"{ACTOR}.entropy_coeff", 0, "the weight of entropy()"):
            loss += f" - {_scaled(scale * bonus, 'entropy()')}"
        return self._train("actor", ACTOR, loss, average, self._cap())

    def _cap(self) -> object:
        """Truncated importance weights, for the gap between the sampler's log-probs and the trainer's."""
        settings, key = self.settings, f"{_CORRECTION}.rollout_is"
        if settings.value(f"{_CORRECTION}.bypass_mode"):
            return None
        if key not in settings.given:
            settings.note("Tokens are weighted as with rollout_is=token. `cap = off` in `actor.train` turns that off.")
            return None
        level = settings.items(key, False, "actor.train(cap)")[0]
        if not level:
            return "off"
        if level != "token":
            settings.unsupported(key, "distrl weights each token by its own ratio; when allowed, it takes token")
        limit = f"{key}_threshold"
        cap = settings.text(limit, str(_DEFAULT_CAP), "actor.train(cap)")
        # Python reads the two bounds `0.5_5` as one number.
        if "_" in settings.given.get(limit, "") or not re.fullmatch(r"[1-9]\d*(\.\d*)?(e\+?\d+)?", cap):
            settings.unsupported(limit, f"distrl has one upper bound, of at least 1; when allowed, {_DEFAULT_CAP}")
            return None
        return unless(float(cap), _DEFAULT_CAP)

    def _policy_loss(self, average: str) -> str:
        settings = self.settings
        mode = _one_of(settings, f"{ACTOR}.policy_loss.loss_mode", "the loss", _LOSSES)
        if mode == "gpg":
            return call("custom_loss", self._function("gpg_loss"), advantages="advantages")
        inputs = {"advantages": "advantages", "old": "actor.log_probs(samples)"}
        if mode == "sapo":
            taus = {name: settings.number(f"{ACTOR}.{name}", tau, "the loss") for name, tau in _TAUS.items()}
            return call("custom_loss", self._function("sapo_loss"), **inputs, **taus)
        # verl reads `clip_ratio` only where a side is null, which is not their default.
        both = settings.value(f"{ACTOR}.clip_ratio", 0.2)
        low, high = (
            settings.number(key, both if key in settings.given else 0.2, f"the loss's {side}")
            for side in ("low", "high")
            for key in [f"{ACTOR}.clip_ratio_{side}"]
        )
        if mode == "vanilla":
            dual = settings.number(f"{ACTOR}.clip_ratio_c", 3, "ppo_clip(dual)")
            if settings.flag(f"{_CORRECTION}.bypass_mode", False, "a ratio to the sampler's log-probs"):
                clips = {"low": low, "high": high, "dual": dual} | self._rejection()
                return call("custom_loss", self._function("bypass_ppo_loss"), advantages="advantages", **clips)
            return call("ppo_clip", "advantages", low=unless(low, 0.2), high=unless(high, 0.2), dual=dual)
        if mode == "gspo":
            if average == "rows":
                return call("gspo", "advantages", low=low, high=high)
            settings.note("As in verl 0.9, GSPO follows loss_agg_mode. The paper's is seq-mean-token-mean.")
        return call("custom_loss", self._function(f"{mode}_loss"), **inputs, low=low, high=high)

    def _rejection(self) -> dict[str, object]:
        """In its bypass mode, verl's PPO leaves out what has moved too far from the sampler."""
        settings = self.settings
        if settings.value(f"{_CORRECTION}.loss_type", "ppo_clip") != "ppo_clip":
            return {}
        settings.without_effect(f"{_CORRECTION}.loss_type", "it is verl's default")
        settings.without_effect(f"{_CORRECTION}.rollout_is*", "with this loss, verl only logs these weights")
        tests, limits = (
            settings.text(f"{_CORRECTION}.{key}", "", "the loss") for key in ("rollout_rs", "rollout_rs_threshold")
        )
        if not tests:
            return {}
        settings.note("Rejected tokens add no loss, and still count in the mean, where verl leaves them out.")
        return {"tests": Quoted(tests), "limits": Quoted(limits)}

    def _average(self, key: str) -> tuple[str, float]:
        """With the weight that makes up for a sum which verl does not divide by the token limit."""
        settings = self.settings
        inherited = settings.value(f"{ACTOR}.loss_agg_mode")
        default = inherited if inherited in _AVERAGES else "token-mean"
        average = settings.choice(f"{key}.loss_agg_mode", default, "train(average)", _AVERAGES)
        if average != "limit":
            return average, 1
        limit = settings.value("data.max_response_length", 512)
        if settings.value(f"{key}.loss_agg_mode", default) == _SUM:
            return average, limit
        inherited = settings.value(f"{ACTOR}.loss_scale_factor", limit)
        return average, limit / settings.count(f"{key}.loss_scale_factor", inherited, "the loss's weight")

    def _train(self, role: str, key: str, loss: str, average: str, cap: object = None) -> str:
        settings = self.settings
        inherited = settings.value(f"{ACTOR}.ppo_mini_batch_size", 256)
        prompts = settings.count(f"{key}.ppo_mini_batch_size", inherited, f"{role}.train(updates)")
        if prompts > self.batch:
            raise RecipeError(f"{key}.ppo_mini_batch_size, {prompts}, is above data.train_batch_size, {self.batch}")
        epochs = settings.count(f"{key}.ppo_epochs", settings.value(f"{ACTOR}.ppo_epochs", 1), f"{role}.train(epochs)")
        if role == "actor" and prompts == self.batch and epochs == 1:
            for replay in ("*.router_replay.*", "*.enable_rollout_routing_replay"):
                settings.without_effect(
                    replay,
                    "a step's only update meets the weights that sampled; see `replay_routing`",
                )
        return call(
            f"{role}.train",
            "samples",
            loss=loss,
            updates=unless(ceil(self.batch / prompts), 1),
            epochs=unless(epochs, 1),
            average=unless(average, "tokens"),
            cap=cap,
        )

    def _validation(self, name: str) -> str:
        settings, key = self.settings, f"{ROLLOUT}.val_kwargs"
        temperature = settings.number(f"{key}.temperature", 0, "the validation's temperature")
        n = settings.count(f"{key}.n", 1, "the validation's n")
        for limit, default in (("top_p", 1), ("top_k", -1)):
            if temperature and settings.value(f"{key}.{limit}", default) != settings.value(
                f"{ROLLOUT}.{limit}", default
            ):
                settings.unsupported(f"{key}.{limit}", f"validation uses the {limit} of training", changes_maths=False)
        # Greedy samples of one prompt are all the same.
        samples = call("rollout.generate", "holdout", n=unless(n, 1) if temperature else None, temperature=temperature)
        return f"report({name} = judge.score({samples}))"

    def _function(self, name: str) -> Quoted:
        return Quoted(f"{self.functions}:{name}")


def _one_of(settings: Settings, key: str, into: str, options: tuple[str, ...]) -> str:
    """The first option is verl's default."""
    return settings.choice(key, options[0], into, {option: option for option in options})


def _scaled(weight: float, term: str) -> str:
    return term if weight == 1 else f"{written(weight)} * {term}"
