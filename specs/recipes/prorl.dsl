# ProRL (Liu et al. 2025): DAPO with a KL that decays, from a reference that is reset to the policy.
import "common.dsl"

experiment recipe { steps = 20 }

param period = 5

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  kept = informative(samples, reward)
  penalty = ramp(0.1, 0.01) * kl(anchor.log_probs(kept))
  actor.train(kept, loss = ppo_clip(grpo(rewards_of(kept)), high = 0.4) + penalty, updates = 2)
  rollout.sync(actor)
  every period {
    anchor.sync(actor)
  }
}
