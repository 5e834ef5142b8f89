# Stage 1: imitate right replies.
import "common.dsl"

experiment sft { steps = 2 }

model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }

data worked: examples { path = "sums", split = "train", batch = 8, max_tokens = 32, columns { completion = "chosen" } }
data unseen: examples { path = "sums", split = "test", batch = all, max_tokens = 32, columns { completion = "chosen" } }

role actor: policy { model = smol, pool = local, optimizer { lr = 2e-5 } }

pipeline {
  actor.train(worked, loss = cross_entropy())
  evaluate {
    rollout.sync(actor)
    report(held_out = actor.loss(unseen, cross_entropy()))
    report(accuracy = judge.score(rollout.generate(holdout, n = 4)))
  }
}
