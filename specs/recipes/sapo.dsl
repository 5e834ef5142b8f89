# SAPO (Gao et al. 2025): a smooth gate in place of PPO's clip.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  loss = custom_loss("sapo.py:sapo", advantages = grpo(reward), tau_positive = 1.0, tau_negative = 1.05)
  actor.train(samples, loss = loss, average = rows, updates = 2)
  rollout.sync(actor)
}
