# RPO (Pang et al. 2024): DPO, and the mean negative log-likelihood of the chosen side.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  actor.train(answers, loss = dpo(anchor.log_probs(answers), beta = 0.1) + 1.0 * cross_entropy(), average = rows)
}
