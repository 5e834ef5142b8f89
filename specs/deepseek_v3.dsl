# GRPO on DeepSeek-V3, whose FP8 weights are widened to bf16 as they load.
experiment deepseek_v3 { steps = 500 }

model deepseek { source = "deepseek-ai/DeepSeek-V3" }
pool main { nodes = 64, devices_per_node = 8, device = h100 }
data questions: prompts { path = "data/sums.jsonl", batch = 64, max_tokens = 1024 }

role actor: policy {
  model = deepseek
  pool = main
  parallel { tp = auto, pp = auto, ep = auto }
  recompute = auto
  park = auto
  distributed_optimizer = true
  replay_routing = true
  optimizer { lr = 1e-6 }
}
role rollout: generator { model = deepseek, pool = main, parallel { tp = auto, ep = auto }, park = auto, max_new_tokens = 4096 }
role judge: reward { function = "rewards.py:first_number_matches" }

pipeline {
  samples = rollout.generate(questions, n = 16)
  reward = judge.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor)
}
