# A game of several turns, streamed: episodes run across weight updates.

experiment guess { steps = 10 }

model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }

pool local { devices_per_node = 2 }

data secrets: prompts { path = "../data/secrets.jsonl", batch = 4, max_tokens = 80 }

role actor: policy { model = smol, pool = local[0:1], optimizer { lr = 1e-5 } }
role rollout: generator { model = smol, pool = local[1:2], max_new_tokens = 24 }
role game: environment { class = "guess.py:Guess", max_turns = 4, max_tokens = 256 }

pipeline {
  samples = rollout.generate(secrets, n = 4, environment = game)
  actor.train(samples, loss = ppo_clip(grpo(game.score(samples)), cap = 2))
  rollout.sync(actor, lag = 2, stream = true)
}
