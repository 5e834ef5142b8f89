# GRPO that explores first: the sampling temperature falls over the run.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8, temperature = ramp(1.3, 0.7))
  reward = judge.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)), updates = 2)
  rollout.sync(actor)
}
