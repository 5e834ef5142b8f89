"""The functions and methods of the pipeline. This table is also their reference."""

from typing import Any, NamedTuple

from distrl.compiler.plan.losses import ROWS
from distrl.dsl.schema.forms import Choice, Flag, Form, Line, Many, Mismatch, PythonName, Real, Whole
from distrl.dsl.schema.roles import RETURNED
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


class _Cap(Real):
    words = ("off",)

    def __init__(self) -> None:
        super().__init__(least=1)
        self.description = "a number of at least 1, or `off`"

    def read(self, value: Value) -> Any:
        if isinstance(value, Word) and value.name == "off":
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 1:
            raise Mismatch(self, value)
        return float(value)


class _Bounds(Many):
    def __init__(self) -> None:
        super().__init__(Real(least=0), length=2)
        self.description = "a lower and an upper bound around 1, such as `[0.5, 5]`"

    def read(self, value: Value) -> Any:
        bounds: Any = super().read(value)
        if not bounds[0] < 1 < bounds[1]:
            raise Mismatch(self, value, out_of_range=True)
        return list(bounds)


_KEEP = Parameter("keep", _Bounds(), None)
_CORRECTIONS = (Parameter("cap", _Cap(), None), _KEEP)
_SAMPLES = Parameter("samples", ("samples",))
_REWARDS = Parameter("rewards", ("rewards",))
_ADVANTAGES = Parameter("advantages", ("advantages",))
_LOG_PROBS = Parameter("log_probs", ("log_probs",))
_FUNCTION = Parameter("function", PythonName())
_SHARE = Real(least=0, most=1)
_GAMMA = Parameter("gamma", _SHARE, 1.0)
VALUES = ("rewards", "advantages", "log_probs", "values", "row_values", "token_values")
_NUMBERS = (*VALUES, "schedule", "constant")
_VALUE = Parameter("value", VALUES)
_WHERE = Parameter("where", ("row_values", "token_values", "rewards", "advantages"), None)
_BY = Parameter("by", ("rewards",))
_WHITEN = Parameter("whiten", Flag(), True)

_METHODS = (
    Builtin(
        "generate",
        (
            Parameter("prompts", ("prompts",)),
            Parameter("n", Whole(), 1),
            Parameter("temperature", Real(least=0), None),
            Parameter("top_p", Real(above=0, most=1), None),
            Parameter("top_k", Whole(0), None),
            Parameter("max_new_tokens", Whole(), None),
            Parameter("environment", ("role",), None),
        ),
        "samples",
        "Samples a group of `n` completions for each prompt. The other settings are the role's unless they are given. "
        "With an `environment`, each row is [an episode](agents.md).",
        "samples = rollout.generate(questions, n = 8)",
        ("generator",),
    ),
    Builtin(
        "sync",
        (
            Parameter("policy", ("role",)),
            Parameter("lag", Whole(0, 1000), 0),
            Parameter("mix", _SHARE, 1.0),
            Parameter("stream", Flag(), False),
        ),
        "nothing",
        "Takes the policy's weights. A generator's samples for step t come from those after step t - 1 - `lag`, or "
        "with [`stream`](streaming.md) from those or newer ones. A reference moves the share `mix` of the way to "
        "them, and so can follow as a moving average.",
        "rollout.sync(actor, lag = 1)",
        ("generator", "reference"),
    ),
    Builtin(
        "score",
        (_SAMPLES,),
        "rewards",
        "One reward for each row. An environment gives those of its own episodes.",
        "reward = judge.score(samples)",
        ("reward", "environment"),
    ),
    Builtin(
        "log_probs",
        (Parameter("rows", ROWS),),
        "log_probs",
        "The log-probability of each trained token; for samples, at their sampling temperature (1 when greedy).",
        "base = anchor.log_probs(samples)",
        ("policy", "reference"),
    ),
    Builtin(
        "entropy",
        (Parameter("rows", ROWS),),
        "token_values",
        "The entropy at each trained token, at the temperature of `log_probs`.",
        "doubt = actor.entropy(samples)",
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
    Builtin(
        "loss",
        (
            Parameter("rows", ("examples", "pairs")),
            Parameter("loss", ("loss",)),
            Parameter("average", Choice("tokens", "rows"), "tokens"),
        ),
        "metrics",
        "The loss that `train` would have on these rows, without any update.",
        "report(held_out = actor.loss(chats, cross_entropy()))",
        ("policy", "reference"),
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
        "Rewards that fall from 0 to -1 over the last `buffer` tokens before `max_new_tokens`, or before an "
        "environment's `max_tokens`.",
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
        "best",
        (_SAMPLES, _BY, Parameter("k", Whole(), 1)),
        "samples",
        "The `k` samples of each prompt with the highest rewards. Of equal ones, the first are kept.",
        "actor.train(best(samples, by = reward), loss = cross_entropy())",
    ),
    Builtin(
        "pairs",
        (_SAMPLES, _BY),
        "pairs",
        "Each prompt's best sample as the chosen side, and its worst as the rejected one. Equal rewards give no pair.",
        "duels = pairs(samples, by = reward)",
    ),
    Builtin(
        "rewards_of",
        (Parameter("samples", ("samples", "pairs")), Parameter("rewards", ("rewards",), None)),
        "rewards",
        "The rewards by which `informative`, `best`, `pairs` or a step of your own chose these rows. Given "
        "other `rewards` of the samples before a filter, it takes the kept rows' from those.",
        "advantages = grpo(rewards_of(kept))",
    ),
    Builtin(
        "ppo_clip",
        (
            _ADVANTAGES,
            Parameter("low", _SHARE, 0.2),
            Parameter("high", Real(least=0), 0.2),
            Parameter("dual", Real(above=1), None),
            _WHERE,
            *_CORRECTIONS,
        ),
        "loss",
        "PPO's objective, with each token's ratio clipped to 1 - `low` and 1 + `high`. With `dual`, the ratio of a "
        "negative advantage is also capped at that. `cap` and `keep` bound its "
        "[importance weights](algorithms.md#the-sampler-and-the-trainer).",
        "actor.train(samples, loss = ppo_clip(advantages, high = 0.28))",
    ),
    Builtin(
        "gspo",
        (_ADVANTAGES, Parameter("low", _SHARE, 3e-4), Parameter("high", Real(least=0), 4e-4), _WHERE, *_CORRECTIONS),
        "loss",
        "The clipped objective on each row's mean ratio, averaged over rows.",
        "actor.train(samples, loss = gspo(advantages))",
    ),
    Builtin(
        "cispo",
        (_ADVANTAGES, Parameter("cap", Real(least=1), 5.0), _KEEP, _WHERE),
        "loss",
        "Each token's log-prob times its advantage, weighted by the policy's probability over the sampler's, up to "
        "`cap`. The weight has no gradient, so a capped token is still trained.",
        "actor.train(samples, loss = cispo(advantages))",
    ),
    Builtin(
        "kl",
        (_LOG_PROBS, Parameter("estimator", Choice("k1", "k2", "k3"), "k3"), _WHERE),
        "loss",
        "An estimate of the policy's KL divergence from the model that gave the log-probs.",
        "actor.train(samples, loss = ppo_clip(advantages) + 0.001 * kl(anchor.log_probs(samples)))",
    ),
    Builtin(
        "entropy",
        (_WHERE,),
        "loss",
        "The policy's entropy at each trained token. Subtract it for a bonus.",
        "actor.train(samples, loss = ppo_clip(advantages) - 0.01 * entropy())",
    ),
    Builtin(
        "cross_entropy",
        (_WHERE,),
        "loss",
        "The negative log-probability of each trained token, always at temperature 1. Of a pair, it trains the "
        "chosen side.",
        "actor.train(chats, loss = cross_entropy())",
    ),
    Builtin(
        "value_loss",
        (_ADVANTAGES, Parameter("clip", Real(least=0), 0.5), _WHERE),
        "loss",
        "Half the larger squared error of the value, as it is and clipped to within `clip` of the old value. "
        "`clip = 0` turns clipping off.",
        "critic.train(samples, loss = value_loss(advantages))",
    ),
    Builtin(
        "dpo",
        (_LOG_PROBS, Parameter("beta", Real(above=0), 0.1), _WHERE),
        "loss",
        "Direct preference optimisation against a reference's log-probs, averaged over pairs.",
        "actor.train(choices, loss = dpo(anchor.log_probs(choices)))",
    ),
    Builtin(
        "custom_loss",
        (_FUNCTION, Parameter("per", Choice("row", "pair", "group"), "row"), _WHERE),
        "loss",
        "Calls [your function](research.md#your-own-loss) for each row, pair or group, with the named values, and with "
        "`log_probs` (a critic's `values`), `old_log_probs`, `sampled_log_probs`, `entropy` and a stream's `age` "
        "if it names them.",
        'actor.train(samples, loss = custom_loss("mine.py:weighted", advantages = advantages))',
        more="value or constant",
    ),
    Builtin(
        "custom_step",
        (_FUNCTION, Parameter("returns", Choice(*RETURNED), "metrics")),
        "the type that it `returns`",
        "Calls [your function](research.md#your-own-step) once, with the named values of the whole batch, and with "
        "`step`, `ids`, `data_rows`, `rng` and a checkpointed `state` if it names them.",
        'advantages = custom_step("mine.py:whitened", returns = advantages, reward = reward)',
        more="value or constant",
    ),
    Builtin(
        "ramp",
        (Parameter("a", Real()), Parameter("b", Real()), Parameter("start", Real(), 1), Parameter("end", Real(), None)),
        "schedule",
        "Goes linearly from `a` in step `start` to `b` in step `end`, by default the last, and is flat outside them.",
        "samples = rollout.generate(questions, n = 8, temperature = ramp(1.2, 0.7))",
    ),
    *(
        Builtin(
            name,
            (Parameter("a", _NUMBERS), Parameter("b", _NUMBERS)),
            "value",
            f"The {which} of two numbers, schedules or values.",
            f"reward = {name}(judge.score(samples), 0.5)",
        )
        for name, which in (("min", "smaller"), ("max", "larger"))
    ),
    Builtin(
        "pow",
        (Parameter("a", _NUMBERS), Parameter("b", _NUMBERS)),
        "value",
        "`a` to the power `b`.",
        "decay = pow(0.99, step)",
    ),
    *(
        Builtin(
            name, (Parameter("value", _NUMBERS),), "value", f"The {what} of a number, a schedule or a value.", example
        )
        for name, what, example in (
            ("abs", "absolute value", "near = abs(actor.log_probs(samples) - anchor.log_probs(samples)) < 1"),
            ("exp", "exponential", "chance = exp(anchor.log_probs(samples))"),
            ("log", "natural logarithm", "cost = log(samples.length)"),
            ("cos", "cosine", "decay = (1 + cos(ramp(0, 3.1416))) / 2"),
        )
    ),
    *(
        Builtin(
            name,
            (_VALUE,),
            "value",
            f"Each row's {name} over its trained tokens.",
            f"likelihood = {name}(anchor.log_probs(samples))",
        )
        for name in ("sum", "mean")
    ),
    Builtin(
        "quantile",
        (_VALUE, Parameter("q", _SHARE)),
        "value",
        "The number below which the share `q` of the batch's rows or tokens lies, the same for every row.",
        "short = samples.length < quantile(samples.length, 0.9)",
    ),
    Builtin(
        "pass_at",
        (_REWARDS, Parameter("k", Whole(), None)),
        "row_values",
        "The expected best reward among `k` of a prompt's samples, by default all. For rewards of 0 and 1, this is the "
        "unbiased estimate of pass@k.",
        "report(pass_at_4 = pass_at(reward, k = 4))",
    ),
    Builtin(
        "majority",
        (_REWARDS, Parameter("k", Whole(), None), Parameter("by", Line(), None)),
        "row_values",
        "maj@k: the reward of the answer that most of `k` samples give, by default all. A rule finds the answers "
        'itself, and a function returns each as `"answer"`, or under the key `by`.',
        "report(voted = majority(reward))",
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
