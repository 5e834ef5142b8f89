# What the recipes in this folder share: a small model on one device.

model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }

pool local { devices_per_node = 1 }

data questions: prompts { path = "../data/sums_train.jsonl", batch = 4, max_tokens = 32 }
data answers: pairs { path = "../data/sums_pairs.jsonl", batch = 16, max_tokens = 32 }

role actor: policy { model = smol, pool = local, optimizer { lr = 1e-5 } }
role anchor: reference { model = smol, pool = local }
role rollout: generator { model = smol, pool = local, max_new_tokens = 8 }
role judge: reward { function = "rewards.py:right_and_short" }
