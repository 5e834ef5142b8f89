# DAPO on the 20% of tokens with the highest entropy (Wang et al. 2025).
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  doubt = actor.entropy(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward), high = 0.28, where = doubt >= quantile(doubt, 80%)))
  rollout.sync(actor)
}
