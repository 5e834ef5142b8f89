"""verl's advantage estimators."""

from distrl.compiler.importers.verl.errors import RecipeError
from distrl.compiler.importers.verl.settings import Settings
from distrl.compiler.importers.verl.writing import call, scaled, unless

_BUILT_IN = ("gae", "grpo", "grpo_vectorized", "rloo", "rloo_vectorized", "reinforce_plus_plus", "remax", "gdpo")
_FUNCTIONS = ("reinforce_plus_plus_baseline", "gpg", "opo", "grpo_passk")


def read_estimator(settings: Settings) -> str:
    # No other estimator of verl's has a critic, so grpo is the nearest to one that we lack.
    key, known = "algorithm.adv_estimator", {name: name.removesuffix("_vectorized") for name in _BUILT_IN + _FUNCTIONS}
    return settings.choice(key, "grpo" if settings.value(key) else "gae", "the advantages", known)


def advantages(settings: Settings, kind: str, rewards: str, n: int) -> str:
    if kind in ("gae", "reinforce_plus_plus"):
        gamma = unless(settings.number("algorithm.gamma", 1, "gamma"), 1)
        if kind == "reinforce_plus_plus":
            return call("reinforce", rewards, gamma=gamma)
        lam = unless(settings.number("algorithm.lam", 1, "gae(lam)"), 1)
        return call("gae", rewards, "critic.values(samples)", gamma=gamma, lam=lam)
    if kind == "remax":
        return call("remax", rewards, "baseline")
    if kind == "gdpo":
        return _gdpo(settings)
    if kind in _FUNCTIONS:
        std = _divides_by_std(settings) if kind == "grpo_passk" else None
        return call("custom_advantages", settings.function(f"{kind}_advantages"), rewards, std=std)
    if n == 1:
        settings.note(f"With one sample for each prompt, verl's {kind} has no baseline: the advantage is the reward.")
        return call("custom_advantages", settings.function("unchanged_advantages"), rewards)
    if kind == "rloo":
        return call("rloo", rewards)
    return call("grpo", rewards, std=unless(_divides_by_std(settings), True))


def _divides_by_std(settings: Settings) -> bool:
    return settings.flag("algorithm.norm_adv_by_std_in_grpo", True, "the advantages' `std`")


def _gdpo(settings: Settings) -> str:
    parts = settings.items("algorithm.gdpo_reward_keys", [], "the reward's parts")
    weights = settings.items("algorithm.gdpo_reward_weights", [1] * len(parts), "the weights of the reward's parts")
    if not parts or not all(isinstance(part, str) and part.isidentifier() and part.isascii() for part in parts):
        raise RecipeError("gdpo needs algorithm.gdpo_reward_keys: a list of names, of letters, digits and `_`")
    if len(weights) != len(parts) or not all(type(weight) in (int, float) for weight in weights):
        raise RecipeError("algorithm.gdpo_reward_weights must have one number for each of gdpo_reward_keys")
    std = unless(_divides_by_std(settings), True)
    terms = [
        scaled(weight, call("grpo", f"reward.{part}", std=std)) for part, weight in zip(parts, weights, strict=True)
    ]
    summed = call("mean", " + ".join(terms))
    function = settings.function("whitened")
    return call("custom_step", function, returns="advantages", values=summed, lengths="samples.length")
