"""The columns of the batches that a plan's calls exchange."""

# Prompts, examples, pairs and samples. A pair is two rows of one group, the chosen one first.
TOKENS = "tokens"  # ragged int64
LENGTH = "length"  # int64: tokens in the row
RECORD = "record"  # objects: the data file's row as a dict, by our names; of examples and pairs, their numbers alone
ORIGIN = "origin"  # objects: text such as "data/sums.jsonl, row 7"
ID = "id"  # int64: the row's number among those of its data that are used; -1 where the user's code made it up
SOURCE = "source"  # objects, of a mixture alone: the name of the row's source; empty where the user's code made it up

# Examples, pairs and samples.
TARGETS = "targets"  # ragged bool, as long as the tokens: true where a token is trained
TRAINED = "trained"  # int64: how many targets are true
GROUP = "group"  # int64: equal in the consecutive rows that share a prompt
SHARED = "shared"  # int64: leading tokens that are the same in the whole group and not targets

# Samples.
COMPLETION = "completion"  # objects: the decoded text
SAMPLED_LOG_PROBS = "sampled_log_probs"  # ragged fp32, one per target
EXPERTS = "experts"  # ragged int16, where the policy replays them: as in an engine's `Row`
FINISHED = "finished"  # bool: false when the row ran into max_new_tokens
SAMPLE = "sample"  # int64: its number among those of its call in this step, refills included
AGE = "age"  # ragged int64, of a stream, one per target: the steps by which the weights that drew it were behind

# Episodes. Their TOKENS and TARGETS are their segments', end to end, and FINISHED is false at any limit.
SEGMENTS = "segments"  # ragged int64: the tokens in each. One that got its `fallback` has none
MESSAGES = "messages"  # objects: the conversation of the last turn
EPISODE = "episode"  # objects: an `Account`, which is a dict, of how it went
STEP_REWARDS = "step_rewards"  # ragged fp32, one per target: the environment's, on each turn's last token

# Rewards and row values: the first always, the second when some are per token.
REWARD = "reward"  # fp32, one per row
TOKEN_REWARDS = "token_rewards"  # ragged fp32, one per target
UNSCORED = "unscored"  # bool, absent when none is: no reward applies to the row, and its REWARD of 0 says nothing
REWARD_PARTS = "reward_parts"  # objects: a dict of further numbers to log; "fallback" is 1 where the fallback was used
REWARD_METRICS = "reward_metrics"  # objects: lists of numbers by name, which a call gave to `log_metric`
REWARD_EXTRAS = "reward_extras"  # objects: a dict of what the row's function logged, and of the text that it returned
OF_REWARDS = (REWARD, TOKEN_REWARDS, UNSCORED, REWARD_PARTS)  # those that travel with the samples that a filter keeps

# Log-probs, a critic's values, and token values.
SCORES = "scores"  # ragged fp32, one per target
NONZERO = "nonzero"  # int64, from arithmetic: how many of the row's scores are not 0

# Advantages: the first two always, the others from `gae`.
ADVANTAGES = "advantages"  # ragged fp32, one per target
SIGNAL = "signal"  # bool: whether any of the row's advantages is not zero
RETURNS = "returns"
OLD_VALUES = "old_values"
