# Stage 2: prefer a right reply to a near miss.
import "common.dsl"

experiment dpo { steps = 6 }

model smol { source = "./runs/sft" }

data choices: pairs { path = "sums", split = "train", batch = 16, max_tokens = 32 }
data unseen: pairs { path = "sums", split = "test", batch = all, max_tokens = 32 }

role actor: policy { model = smol, pool = local, optimizer { lr = 5e-6 } }
role anchor: reference { model = smol, pool = local }

pipeline {
  actor.train(choices, loss = dpo(anchor.log_probs(choices)))
  evaluate {
    rollout.sync(actor)
    report(held_out = actor.loss(unseen, dpo(anchor.log_probs(unseen))))
    report(accuracy = judge.score(rollout.generate(holdout, n = 4)))
  }
}
