# GRPO that draws a prompt by how much its past samples disagreed (as in Foster and Foerster 2025).
import "common.dsl"

experiment recipe { steps = 20 }

pipeline {
  prompts = custom_step("curriculum.py:draw", returns = prompts, uniform = questions)
  samples = rollout.generate(prompts, n = 8)
  reward = judge.score(samples)
  custom_step("curriculum.py:record", reward = reward)
  actor.train(samples, loss = ppo_clip(grpo(reward)))
  rollout.sync(actor)
}
