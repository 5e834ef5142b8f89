"""A game, and an agent that plays it through the endpoint."""

import re


class Guess:
    def reset(self, secret: int) -> None:
        self.secret = secret

    def step(self, reply: str) -> tuple[str, float, bool]:
        guess = int((re.findall(r"\d{1,3}", reply) or [0])[-1])
        return "Higher." if guess < self.secret else "Lower.", float(guess == self.secret), guess == self.secret


async def solve(prompt: list[dict[str, str]], secret: int, base_url: str, api_key: str) -> float:
    from openai import AsyncOpenAI

    game, messages = Guess(), list(prompt)
    game.reset(secret)
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(4):
            answer = await client.chat.completions.create(model="policy", messages=messages)
            reply = answer.choices[0].message.content
            hint, reward, done = game.step(reply)
            if done:
                break
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
    return reward
