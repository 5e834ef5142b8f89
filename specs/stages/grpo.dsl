# Stage 3: learn from its own replies.
import "common.dsl"

experiment grpo { steps = 12, checkpoint { keep_best = "accuracy" } }

model smol { source = "./runs/dpo" }

data questions: prompts { path = "sums", split = "train", batch = 16, max_tokens = 32 }

role actor: policy { model = smol, pool = local, optimizer { lr = 4e-6, schedule = cosine, min_lr = 1e-6 } }

pipeline {
  samples = rollout.generate(questions, n = 8)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
  evaluate every 6 {
    reward = judge.score(rollout.generate(holdout, n = 4))
    report(accuracy = reward, pass_at_4 = pass_at(reward), voted = majority(reward))
  }
}
