# GDPO (Liu et al. 2026): each reward is normalised in its group, and their sum over the batch.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  summed = grpo(reward) + grpo(reward.short)
  advantages = custom_step("gdpo.py:over_the_batch", returns = advantages, summed = mean(summed))
  actor.train(samples, loss = ppo_clip(advantages), average = rows)
  rollout.sync(actor)
}
