"""The specs in which the checks' examples stand."""

_COMMON = """
experiment example { steps = 10 }
model tiny {
  tokenizer = "HuggingFaceTB/SmolLM2-135M"
  family = llama, layers = 4, hidden = 64, heads = 4, vocab = 49_152, context = 128
}
pool main { devices_per_node = 4, device = cpu }
role actor: policy { model = tiny, pool = main, optimizer { lr = 1e-5 } }
"""

SUPERVISED = f"""{_COMMON}
data chats: examples {{ path = "chats.jsonl", batch = 16, max_tokens = 64 }}
pipeline {{ actor.train(chats, loss = cross_entropy()) }}
"""

REINFORCED = f"""{_COMMON}
data questions: prompts {{ path = "questions.jsonl", batch = 16, max_tokens = 64 }}
role rollout: generator {{ model = tiny, pool = main, max_new_tokens = 32 }}
role judge: reward {{ rule = exact_match }}
pipeline {{
  samples = rollout.generate(questions, n = 4)
  actor.train(samples, loss = ppo_clip(grpo(judge.score(samples))))
  rollout.sync(actor)
}}
"""

AGENTIC = f"""{_COMMON}
data questions: prompts {{ path = "questions.jsonl", batch = 16, max_tokens = 32 }}
role rollout: generator {{ model = tiny, pool = main, max_new_tokens = 32 }}
role game: environment {{ class = "game.py:Guess", max_turns = 4, max_tokens = 128 }}
pipeline {{
  samples = rollout.generate(questions, n = 4, environment = game)
  actor.train(samples, loss = ppo_clip(grpo(game.score(samples))))
  rollout.sync(actor)
}}
"""
GAME = {
    "game.py": '''\
class Guess:
    def step(self, reply):
        return "Try again.", float("7" in reply), "7" in reply

def hint(level):
    return "It is odd."

def parity(number: int) -> str:
    """Says whether a number is odd."""
    return "odd" if number % 2 else "even"
'''
}
