# SimPO (Meng et al. 2024): a margin between mean log-probs, without a reference.
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  actor.train(answers, loss = custom_loss("simpo.py:simpo", per = pair, beta = 2.0, gamma = 0.5))
}
