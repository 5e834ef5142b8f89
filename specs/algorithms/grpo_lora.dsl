# GRPO on LoRA adapters. The generator samples with them unmerged, and `distrl export --adapter` writes them for peft.
import "common.dsl"

experiment grpo_lora { steps = 10 }

data questions: prompts { path = "../data/sums_train.jsonl", batch = 4, max_tokens = 32 }

role actor: policy { model = smol, pool = local, lora { rank = 8 }, optimizer { lr = 3e-4 } }

pipeline {
  when step == 1 {
    report(before = judge.score(rollout.generate(holdout, n = 4)))
  }
  samples = rollout.generate(questions, n = 8)
  reward = judge.score(samples)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor)
  every 5 {
    report(after = judge.score(rollout.generate(holdout, n = 4)))
  }
}
