"""The functions and methods of the pipeline. This table is also their reference."""

from typing import NamedTuple

from distrl.compiler.plan.losses import ROWS
from distrl.dsl.schema.forms import Choice, Flag, Form, Mismatch, PythonName, Real, Whole
from distrl.dsl.values import Value, Word, written

REQUIRED = object()


class Parameter(NamedTuple):
    name: str
    takes: tuple[str, ...] | Form  # the types of a pipeline value, or the form of a constant
    default: object = REQUIRED


class Builtin(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    gives: str
    description: str
    example: str
    kinds: tuple[str, ...] = ()  # of the roles that have this method
    more: str = ""  # what further named arguments hold, if it takes any

    @property
    def signature(self) -> str:
        shown = [
            name if default is REQUIRED else f"{name} = {'..' if default is None else written(default)}"
            for name, _, default in self.parameters
        ]
        shown += [f"NAME = {self.more}, .."] * bool(self.more)
        return f"{self.name}({', '.join(shown)})"


class _Cap(Form):
    description = "a number of at least 1, or `off`"
    words = ("off",)

    def read(self, value: Value) -> float | None:
        if isinstance(value, Word) and value.name == "off":
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 1:
            raise Mismatch(self, value)
        return float(value)


_SAMPLES = Parameter("samples", ("samples",))
_REWARDS = Parameter("rewards", ("rewards",))
_ADVANTAGES = Parameter("advantages", ("advantages",))
_LOG_PROBS = Parameter("log_probs", ("log_probs",))
_FUNCTION = Parameter("function", PythonName())
_SHARE = Real(least=0, most=1)
_GAMMA = Parameter("gamma", _SHARE, 1.0)
_WHITEN = Parameter("whiten", Flag(), True)

_METHODS = (
    Builtin(
        "generate",
        (Parameter("prompts", ("prompts",)), Parameter("n", Whole(), 1), Parameter("temperature", Real(least=0), None)),
        "samples",
        "Samples a group of `n` completions for each prompt, by default at the role's temperature.",
        "samples = rollout.generate(questions, n = 8)",
        ("generator",),
    ),
    Builtin(
        "sync",
        (Parameter("policy", ("role",)), Parameter("lag", Whole(0, 1000), 0)),
        "nothing",
        "Gives the generator the policy's weights. Step t's training samples come from those after step t - 1 - lag.",
        "rollout.sync(actor, lag = 1)",
        ("generator",),
    ),
    Builtin("score", (_SAMPLES,), "rewards", "One reward for each row.", "reward = judge.score(samples)", ("reward",)),
    Builtin(
        "log_probs",
        (Parameter("rows", ROWS),),
        "log_probs",
        "The log-probability of each trained token; for samples, at their sampling temperature (1 when greedy).",
        "base = anchor.log_probs(samples)",
        ("policy", "reference"),
    ),
    Builtin(
        "values",
        (_SAMPLES,),
        "values",
        "The critic's value of each sampled token.",
        "values = critic.values(samples)",
        ("critic",),
    ),
    Builtin(
        "train",
        (
            Parameter("rows", ROWS),
            Parameter("loss", ("loss",)),
            Parameter("updates", Whole(), 1),
            Parameter("epochs", Whole(), 1),
            Parameter("average", Choice("tokens", "rows", "limit"), "tokens"),
            Parameter("cap", _Cap(), 2.0),
        ),
        "metrics",
        "Cuts the rows into `updates` mini-batches, and takes an optimizer step on each, `epochs` times over. A loss "
        "is averaged over the mini-batch's trained `tokens`, over each row's and then the `rows`, or over the rows "
        "times the generator's token `limit`. On samples, policy gradients and custom losses are weighted by the "
        "trainer's probability over the sampler's, up to `cap`; `cap = off` leaves them unweighted.",
        "actor.train(samples, loss = ppo_clip(grpo(reward)), updates = 4)",
        ("policy", "critic"),
    ),
)

_FUNCTIONS = (
    Builtin(
        "grpo",
        (_REWARDS, Parameter("std", Flag(), True)),
        "advantages",
        "A row's reward less its group's mean; with `std`, over the group's sample deviation + 1e-6.",
        "advantages = grpo(reward, std = false)",
    ),
    Builtin(
        "rloo",
        (_REWARDS,),
        "advantages",
        "A row's reward less the mean of the others in its group.",
        "advantages = rloo(reward)",
    ),
    Builtin(
        "reinforce",
        (_REWARDS, _GAMMA, _WHITEN),
        "advantages",
        "Discounted returns, whitened over the batch's tokens.",
        "advantages = reinforce(reward)",
    ),
    Builtin(
        "remax",
        (_REWARDS, Parameter("baseline", ("rewards",))),
        "advantages",
        "Each token's return less its prompt's `baseline`: the reward of one more sample, usually the greedy one.",
        "advantages = remax(reward, judge.score(rollout.generate(questions, temperature = 0)))",
    ),
    Builtin(
        "gae",
        (_REWARDS, Parameter("values", ("values",)), _GAMMA, Parameter("lam", _SHARE, 1.0), _WHITEN),
        "advantages",
        "Generalised advantage estimates. They also carry the returns and old values that `value_loss` needs.",
        "advantages = gae(reward, critic.values(samples), lam = 0.95)",
    ),
    Builtin(
        "custom_advantages",
        (_FUNCTION, _REWARDS),
        "advantages",
        "Calls your function with a tensor of rewards shaped (prompts, n), the constants, and each row's `lengths` if "
        "it names them. It returns that shape.",
        'advantages = custom_advantages("mine.py:ranked", reward, power = 2)',
        more="constant",
    ),
    Builtin(
        "overlong",
        (_SAMPLES, Parameter("buffer", Whole())),
        "rewards",
        "Rewards that fall from 0 to -1 over the last `buffer` tokens before `max_new_tokens`.",
        "reward = judge.score(samples) + overlong(samples, buffer = 16)",
    ),
    Builtin(
        "informative",
        (_SAMPLES, _REWARDS, Parameter("refill", Whole(0, 1000), 0)),
        "samples",
        "The samples of the groups whose rewards differ. While there are too few, up to `refill` further batches are "
        "drawn, sampled and scored.",
        "kept = informative(samples, reward, refill = 3)",
    ),
    Builtin(
        "rewards_of",
        (_SAMPLES,),
        "rewards",
        "The rewards by which `informative` kept these samples.",
        "advantages = grpo(rewards_of(kept))",
    ),
    Builtin(
        "ppo_clip",
        (
            _ADVANTAGES,
            Parameter("low", _SHARE, 0.2),
            Parameter("high", Real(least=0), 0.2),
            Parameter("dual", Real(above=1), None),
        ),
        "loss",
        "PPO's objective, with each token's ratio clipped to 1 - `low` and 1 + `high`. With `dual`, the ratio of a "
        "negative advantage is also capped at that.",
        "actor.train(samples, loss = ppo_clip(advantages, high = 0.28))",
    ),
    Builtin(
        "gspo",
        (_ADVANTAGES, Parameter("low", _SHARE, 3e-4), Parameter("high", Real(least=0), 4e-4)),
        "loss",
        "The clipped objective on each row's mean ratio, averaged over rows.",
        "actor.train(samples, loss = gspo(advantages))",
    ),
    Builtin(
        "kl",
        (_LOG_PROBS, Parameter("estimator", Choice("k1", "k2", "k3"), "k3")),
        "loss",
        "An estimate of the policy's KL divergence from the model that gave the log-probs.",
        "actor.train(samples, loss = ppo_clip(advantages) + 0.001 * kl(anchor.log_probs(samples)))",
    ),
    Builtin(
        "entropy",
        (),
        "loss",
        "The policy's entropy at each trained token. Subtract it for a bonus.",
        "actor.train(samples, loss = ppo_clip(advantages) - 0.01 * entropy())",
    ),
    Builtin(
        "cross_entropy",
        (),
        "loss",
        "The negative log-probability of each trained token, always at temperature 1.",
        "actor.train(chats, loss = cross_entropy())",
    ),
    Builtin(
        "value_loss",
        (_ADVANTAGES, Parameter("clip", Real(least=0), 0.5)),
        "loss",
        "Half the larger squared error of the value, as it is and clipped to within `clip` of the old value. "
        "`clip = 0` turns clipping off.",
        "critic.train(samples, loss = value_loss(advantages))",
    ),
    Builtin(
        "dpo",
        (_LOG_PROBS, Parameter("beta", Real(above=0), 0.1)),
        "loss",
        "Direct preference optimisation against a reference's log-probs, averaged over pairs.",
        "actor.train(choices, loss = dpo(anchor.log_probs(choices)))",
    ),
    Builtin(
        "custom_loss",
        (_FUNCTION,),
        "loss",
        "Calls your function for each row, with the named values as tensors of its tokens, and with `log_probs` (a "
        "critic's `values`), `entropy` and `sampled_log_probs` if it names them. It returns a loss for each token, or "
        "one for the row.",
        'actor.train(samples, loss = custom_loss("mine.py:weighted", advantages = advantages))',
        more="value or constant",
    ),
    Builtin(
        "report",
        (),
        "nothing",
        "Logs each value's mean as `NAME`; for metrics, each as `NAME/key`.",
        "report(accuracy = judge.score(samples))",
        more="value",
    ),
)

METHODS = {builtin.name: builtin for builtin in _METHODS}
FUNCTIONS = {builtin.name: builtin for builtin in _FUNCTIONS}

# What other frameworks call both sides of a clip at once.
CLIP_RANGES = ("clip", "clip_ratio", "clip_range", "cliprange", "epsilon", "eps")
# What they call an argument.
OTHER_NAMES = {
    **dict.fromkeys(("mini_batch", "minibatch", "mini_batch_size", "ppo_mini_batch_size", "batch_size"), "updates"),
    **dict.fromkeys(("num_generations", "num_return_sequences", "group_size"), "n"),
    **dict.fromkeys(("ppo_epochs", "num_iterations"), "epochs"),
    **dict.fromkeys(("clip_ratio_low", "epsilon_low"), "low"),
    **dict.fromkeys(("rollout_is_threshold", "tis_imp_ratio_cap", "vllm_importance_sampling_cap"), "cap"),
    **dict.fromkeys(("clip_ratio_high", "epsilon_high"), "high"),
    "clip_ratio_c": "dual",
    "lambda": "lam",
    "loss_agg_mode": "average",
}
