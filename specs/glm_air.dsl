# GRPO on GLM-4.5-Air, with layouts that the compiler picks.
experiment glm_air { steps = 500 }

model glm { source = "zai-org/GLM-4.5-Air" }
pool main { nodes = 8, devices_per_node = 8, device = h100 }
data questions: prompts { path = "data/sums.jsonl", batch = 64, max_tokens = 1024 }

role actor: policy {
  model = glm
  pool = main
  parallel { tp = auto, pp = auto, ep = auto }
  recompute = auto
  park = auto
  distributed_optimizer = true
  replay_routing = true
  optimizer { lr = 1e-6 }
}
role rollout: generator { model = glm, pool = main, parallel { tp = auto, ep = auto }, park = auto, max_new_tokens = 4096 }
role judge: reward { function = "rewards.py:first_number_matches" }

pipeline {
  samples = rollout.generate(questions, n = 16)
  reward = judge.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor)
}
