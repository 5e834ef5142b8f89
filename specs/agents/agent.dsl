# The same game, played by an agent with the `openai` client.

experiment agent { steps = 10 }

model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }

pool local { devices_per_node = 2 }

data secrets: prompts { path = "../data/secrets.jsonl", batch = 4, max_tokens = 80 }

role actor: policy { model = smol, pool = local[0:1], optimizer { lr = 1e-5 } }
role rollout: generator { model = smol, pool = local[1:2], max_new_tokens = 24 }
role player: environment { agent = "guess.py:solve", max_turns = 4, max_tokens = 256, concurrency = 32 }

pipeline {
  samples = rollout.generate(secrets, n = 4, environment = player)
  actor.train(samples, loss = cispo(grpo(player.score(samples), std = false)))
  rollout.sync(actor, lag = 2, stream = true)
}
