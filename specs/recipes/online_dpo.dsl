# Online DPO (Guo et al. 2024): each prompt's best and worst sample are a pair.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  duels = pairs(samples, by = reward)
  actor.train(duels, loss = dpo(anchor.log_probs(duels), beta = 0.1))
  rollout.sync(actor)
}
