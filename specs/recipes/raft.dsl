# RAFT (Dong et al. 2023): fine-tuning on the best of each prompt's samples.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  actor.train(best(samples, by = reward), loss = cross_entropy())
  rollout.sync(actor)
}
