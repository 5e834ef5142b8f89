"""The actor's loss: verl's policy losses, its correction for the sampler, KL, entropy and distillation."""

import re
from dataclasses import dataclass

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.settings import ACTOR, CORRECTION, ROLLOUT, Settings
from distrl.compiler.importers.verl.writing import Entries, call, scaled, unless
from distrl.dsl.values import Quoted

_LOSSES = ("vanilla", "gspo", "geo_mean", "sapo", "cispo", "gpg", "dppo_tv", "dppo_kl")
_KL = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
# With a `+`, verl gives an estimator the gradient of k2, which our k1 has too.
_KL_LOSSES = _KL | {f"{name}+": "k2" if ours == "k3" else ours for name, ours in _KL.items()}
_SUM, _SCALED_SUM = "seq-mean-token-sum", "seq-mean-token-sum-norm"
_AVERAGES = {"token-mean": "tokens", "seq-mean-token-mean": "rows", _SUM: "limit", _SCALED_SUM: "limit"}
_DEFAULT_CAP = 2  # verl's and ours
_TAUS = {"tau_pos": 1.0, "tau_neg": 1.05}
_NUMBER = r"\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_BOUNDS = rf"\s*(?:{_NUMBER}_)?{_NUMBER}\s*"
_TEST = r"\s*(?:(?:token|seq_sum|seq_mean)_k[123]|seq_max_k[23])\s*"
_DISTILLATION = "distillation.distillation_loss"


def read_average(settings: Settings, key: str, limit: int) -> tuple[str, float]:
    """With the weight that makes up for a sum which verl does not divide by the token limit."""
    inherited = settings.value(f"{ACTOR}.loss_agg_mode")
    default = inherited if isinstance(inherited, str) and inherited in _AVERAGES else "token-mean"
    average = settings.choice(f"{key}.loss_agg_mode", default, "train(average)", _AVERAGES)
    if average != "limit":
        return average, 1
    if settings.value(f"{key}.loss_agg_mode", default) == _SUM:
        return average, limit
    inherited = settings.value(f"{ACTOR}.loss_scale_factor", limit)
    return average, limit / settings.count(f"{key}.loss_scale_factor", inherited, "the loss's weight")


@dataclass
class ActorLoss:
    settings: Settings
    average: str
    scale: float

    def __post_init__(self) -> None:
        settings = self.settings
        self.distils = settings.flag("distillation.enabled", False, "the role `teacher`")
        # Without the task's rewards, verl drops the KL and the entropy too.
        self.uses_rewards = not self.distils or settings.flag(f"{_DISTILLATION}.use_task_rewards", True, "the loss")
        self.has_kl = self.uses_rewards and settings.flag(f"{ACTOR}.use_kl_loss", False, "a KL term in the loss")
        self._bypass = settings.flag(f"{CORRECTION}.bypass_mode", False, "a ratio to the sampler's log-probs")
        self.cap: object = None if self._bypass else "off"

    def text(self) -> str:
        if self.uses_rewards:
            return self._rewarded() + (f" + {self._distillation()}" if self.distils else "")
        for key in ("algorithm.[!r]*", f"{ACTOR}.use_kl_loss", f"{ACTOR}.entropy_coeff", f"{ACTOR}.policy_loss.*"):
            self.settings.without_effect(key, "only the teacher is learnt from")
        return self._distillation()

    def _rewarded(self) -> str:
        settings, scale = self.settings, self.scale
        mode = settings.one_of(f"{ACTOR}.policy_loss.loss_mode", "the loss", _LOSSES)
        loss = self._policy_loss(mode)
        if mode not in ("sapo", "geo_mean"):  # always means over rows
            loss = scaled(scale, loss)
        if self.has_kl:
            estimator = settings.choice(f"{ACTOR}.kl_loss_type", "low_var_kl", "kl(estimator)", _KL_LOSSES)
            if settings.value(f"{ACTOR}.kl_loss_type") in ("kl", "k1"):
                settings.note(
                    "In verl the gradient of a k1 loss ignores the reference. Here it is that of the KL, as with k1+."
                )
            weight = scale * settings.number(f"{ACTOR}.kl_loss_coef", 0.001, "the weight of kl(..)")
            loss += f" + {scaled(weight, call('kl', 'base', estimator=unless(estimator, 'k3')))}"
        if bonus := settings.number(f"{ACTOR}.entropy_coeff", 0, "the weight of entropy()"):
            loss += f" - {scaled(scale * bonus, 'entropy()')}"
        return loss

    def _policy_loss(self, mode: str) -> str:
        settings = self.settings
        if mode == "vanilla":
            return self._ppo()
        self._truncated_weights("this loss")
        if mode == "gpg":
            return self._custom("gpg_loss")
        if mode == "sapo":
            return self._custom("sapo_loss", old="actor.log_probs(samples)", **self._taus())
        clips = self._clips(ACTOR)
        if mode == "gspo":
            if self.average == "rows":
                return call("gspo", "advantages", **clips)
            settings.note("As in verl 0.9.1, GSPO follows loss_agg_mode. The paper's is seq-mean-token-mean.")
        if mode.startswith("dppo"):
            clips["most"] = settings.number(f"{ACTOR}.clip_ratio_c", 3, "the loss's largest ratio")
        return self._custom(f"{mode}_loss", old="actor.log_probs(samples)", **clips)

    def _ppo(self) -> str:
        settings = self.settings
        clips = self._clips(ACTOR) | {"dual": settings.number(f"{ACTOR}.clip_ratio_c", 3, "ppo_clip(dual)")}
        rejection = self._rejection()
        if self._bypass:
            if settings.one_of(f"{CORRECTION}.loss_type", "the loss", ("ppo_clip", "reinforce")) == "reinforce":
                return self._custom("bypass_reinforce_loss", **self._weights(), **rejection)
            settings.without_effect(f"{CORRECTION}.rollout_is*", "with this loss, verl only logs these weights")
            return self._custom("bypass_ppo_loss", **clips, **rejection)
        weights = self._weights()
        if rejection or weights.get("level") == "sequence" or "_" in str(weights.get("bounds")):
            self.cap = None
            return self._custom("corrected_ppo_loss", **clips, **weights, **rejection)
        self._truncated_weights("this loss")
        return call("ppo_clip", "advantages", **{side: unless(it, 0.2) for side, it in clips.items()})

    def _custom(self, function: str, **arguments: object) -> str:
        return call("custom_loss", self.settings.function(function), advantages="advantages", **arguments)

    def _clips(self, key: str) -> Entries:
        # verl reads `clip_ratio` only where a side is null, which is not their default.
        both = self.settings.value(f"{key}.clip_ratio", 0.2)
        return {
            side: self.settings.number(name, both if name in self.settings.given else 0.2, f"the loss's {side}")
            for side in ("low", "high")
            for name in [f"{key}.clip_ratio_{side}"]
        }

    def _taus(self) -> Entries:
        settings, taus = self.settings, {}
        for name, default in _TAUS.items():
            key, misplaced = f"{ACTOR}.{name}", f"{ACTOR}.policy_loss.{name}"
            if key not in settings.given and settings.number(misplaced, default, "the loss") != default:
                settings.note(f"verl reads {name} as {key} alone. The spec has the script's value all the same.")
            taus[name] = settings.number(key, settings.value(misplaced, default), "the loss")
        return dict(taus)

    def _weights(self) -> Entries:
        """Importance weights, for the gap between the sampler's log-probs and the trainer's."""
        settings, key, into = self.settings, f"{CORRECTION}.rollout_is", "the importance weights"
        if not settings.items(key, False, into)[0]:
            settings.without_effect(f"{key}_*", "there are no importance weights")
            return {}
        level = settings.one_of(key, into, ("token", "sequence"))
        bounds = settings.raw(f"{key}_threshold", str(_DEFAULT_CAP), into)
        if not re.fullmatch(_BOUNDS, bounds):
            raise RecipeError(f"{key}_threshold must be a number, or two as in 0.5_5, and is {bounds!r}")
        return {"level": Quoted(level), "bounds": Quoted(bounds)}

    def _truncated_weights(self, what: str) -> None:
        """What `cap` can do for any loss."""
        settings = self.settings
        if self._bypass:
            settings.unsupported(f"{CORRECTION}.bypass_mode", f"with {what}, distrl has no bypass mode")
        if not (weights := self._weights()):
            self.cap = "off"
            return
        bounds, key = str(weights["bounds"]), f"{CORRECTION}.rollout_is"
        if weights["level"] != "token":
            settings.unsupported(key, f"with {what}, distrl weights each token by its own ratio")
        if "_" in bounds or float(bounds) < 1:
            settings.unsupported(f"{key}_threshold", f"with {what}, distrl has one upper bound, of at least 1")
            bounds = str(_DEFAULT_CAP)
        self.cap = unless(float(bounds), _DEFAULT_CAP)

    def _rejection(self) -> Entries:
        """verl leaves out the tokens or rows at which the trainer is too far from the sampler."""
        settings, key = self.settings, f"{CORRECTION}.rollout_rs"
        if not (tests := settings.text(key, "", "the loss")):
            return {}
        limits = settings.raw(f"{key}_threshold", "", "the loss")
        if not re.fullmatch(rf"{_TEST}(?:,{_TEST})*", tests):
            settings.unsupported(key, "distrl has verl's tests such as token_k1 and seq_mean_k3")
            return {}
        if not re.fullmatch(rf"{_BOUNDS}(?:,{_BOUNDS})*", limits) or limits.count(",") not in (0, tests.count(",")):
            raise RecipeError(f"{key}_threshold must have a limit such as 2 or 0.5_2 for each test, and is {limits!r}")
        settings.note(
            "Rejected tokens add no policy loss. They still count in the mean, and in any KL or entropy term."
        )
        return {"tests": Quoted(tests), "limits": Quoted(limits)}

    def _distillation(self) -> str:
        settings, key, into = self.settings, _DISTILLATION, "the distillation's loss"
        estimator = settings.choice(f"{key}.loss_mode", "k3", into, _KL | {"abs": "abs"})
        if settings.value(f"{ROLLOUT}.temperature", 1) != 1:
            settings.unsupported(f"{ROLLOUT}.temperature", "verl's teacher scores at 1, and distrl's at this one")
        for name in ("topk", "log_prob_min_clamp"):
            settings.without_effect(f"{key}.{name}", "only the loss on the teacher's top k reads it")
        arguments: Entries = {"teacher": "teacher.log_probs(samples)", "estimator": Quoted(estimator)}
        arguments["most"] = settings.number(f"{key}.loss_max_clamp", 0, into) or None
        function = "distillation_loss"
        if settings.flag(f"{key}.use_policy_gradient", False, into):
            settings.one_of(f"{key}.policy_loss_mode", into, ("vanilla",))
            function, arguments = "distillation_ppo_loss", arguments | self._clips(key)
            self._truncated_weights("distillation")
        else:
            self.cap = "off"
            if self._bypass or self._weights():
                settings.unsupported(f"{key}.use_policy_gradient", "without it, the sampler is not corrected for")
        weight = settings.number(f"{key}.distillation_loss_coef", 1, into) if self.uses_rewards else 1
        return scaled(self.scale * weight, call("custom_loss", settings.function(function), **arguments))
