# SmolLM2 learns to call a tool and use its result: first from two batches of worked examples, then by GRPO.

param warm = 2

experiment rooms { steps = 10 }

model smol { source = "HuggingFaceTB/SmolLM2-135M-Instruct" }

pool local { devices_per_node = 1 }

data worked: examples { path = "../data/rooms_worked.jsonl", batch = 4, max_tokens = 256 }
data questions: prompts { path = "../data/rooms.jsonl", batch = 4, max_tokens = 64 }
data unseen: prompts { path = "../data/rooms_unseen.jsonl", batch = all, max_tokens = 64 }

role actor: policy { model = smol, pool = local, optimizer { lr = 1e-4, schedule = linear } }
role rollout: generator { model = smol, pool = local, max_new_tokens = 40 }
role desk: environment { tools = ["rooms.py:room_of"], max_turns = 2, max_tokens = 256 }
role judge: reward { function = "rooms.py:names_the_room" }

pipeline {
  when step == 1 { report(before = judge.score(rollout.generate(unseen, environment = desk))) }
  when step <= warm { actor.train(worked, loss = cross_entropy()) }
  when step > warm {
    samples = rollout.generate(questions, n = 8, environment = desk)
    actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  }
  rollout.sync(actor)
  when step == warm { report(warmed = judge.score(rollout.generate(unseen, environment = desk))) }
  when step == steps { report(after = judge.score(rollout.generate(unseen, environment = desk))) }
}
