# Dr. GRPO (Liu et al. 2025), without the rows that ran into the token limit.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  advantages = grpo(reward, std = false)
  actor.train(samples, loss = ppo_clip(advantages, where = not samples.truncated), average = limit)
  rollout.sync(actor)
}
