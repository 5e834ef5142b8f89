"""Plays episodes in this process, with a model that says what a script tells it to."""

import asyncio
import itertools
import textwrap
from dataclasses import replace

from distrl.compiler.plan.roles import EnvironmentRole, Symbol
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.agents import Agent
from distrl.runtime.episodes.calling import FunctionRunner
from distrl.runtime.episodes.chat import ChatFormat
from distrl.runtime.episodes.endpoint import Endpoint
from distrl.runtime.episodes.environment import Environment
from distrl.runtime.episodes.protocol import Sampled, Start
from distrl.runtime.episodes.transcript import Transcript
from distrl.runtime.episodes.turn_loop import TurnLoop
from tests.runtime.episodes.families import save_tokenizer

ROOMS = """
def room_of(person: str) -> int:
    \"""Gives a person's room.

    Args:
        person: Their first name.
    \"""
    return 10 + len(person)

class Chatty:
    asked = False
    def step(self, reply):
        done, self.asked = self.asked, True
        return "Sure?", 0.5, done
"""
END = "<|im_end|>"
_files = itertools.count()


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def role_in(folder, code, /, tools=(), cls=None, agent=None, **settings):
    path = folder / f"user{next(_files)}.py"
    path.write_text(textwrap.dedent(code))
    named = {"environment_class": cls and Symbol(str(path), cls), "agent": agent and Symbol(str(path), agent)}
    role = EnvironmentRole(max_turns=8, max_tokens=8000, tools=tuple(Symbol(str(path), it) for it in tools), **named)
    return replace(role, **settings)


class Stage:
    def __init__(self, folder, family):
        self.folder, (self.model, self.inner) = folder, save_tokenizer(folder / family, family)
        self.chat = ChatFormat(Tokenizer(self.model))
        self._endpoint = None

    def spelt(self, text):
        """As a model may: " y" as two tokens, which no encoding of the text would give."""
        merged, apart = self.inner.convert_tokens_to_ids("Ġy"), self.inner.convert_tokens_to_ids(["Ġ", "y"])
        return [it for token in self.inner.encode(text) for it in (apart if token == merged else [token])]

    def play(self, role, script, record=None, turn_tokens=400, delay=0):
        """Afterwards `contexts`, `sampled` and `seeds` have each turn's."""
        self.contexts, self.sampled, self.seeds, turns = [], [], [], iter(script)

        async def sample(episode, context, seed, most, stop):
            await asyncio.sleep(delay)
            text = next(turns)
            text = min([text, *("".join(text.partition(it)[:2]) for it in stop)], key=len)
            tokens = self.spelt(text)
            self.contexts.append(context), self.sampled.append(tokens[:most]), self.seeds.append(seed)
            numbers = {"log_probs": [-1.0] * len(tokens[:most]), "versions": [0] * len(tokens[:most])}
            return Sampled(request=0, tokens=tokens[:most], is_cut=len(tokens) > most, **numbers)

        start = Start(
            record={"prompt": "Where is Ann?"} | (record or {}), seed=1, group_seed=2, turn_tokens=turn_tokens
        )
        return asyncio.run(self.played(role, start, sample))

    async def played(self, role, start, sample):
        transcript, caller = Transcript(self.chat, role, start, sample), FunctionRunner(role.timeout)
        try:
            if role.agent:
                self._endpoint = self._endpoint or Endpoint(self.chat)
                await Agent(role, self._endpoint).play(transcript, start, caller)
            else:
                await (environment := Environment(role)).connect()
                await TurnLoop(environment, transcript, start, caller, self.chat.error_role).play()
        finally:
            caller.close()
        return transcript.episode()

    def assert_trained_as_sampled(self, episode):
        """Each turn's ids are targets once, after exactly the context that they were drawn in."""
        found, first = [], 0
        for size in episode.segments:
            tokens, targets, at = episode.tokens[first : first + size], episode.targets[first : first + size], 0
            for is_target, run in itertools.groupby(targets):
                start, at = at, at + len(list(run))
                found += [(tokens[:start], tokens[start:at])] * is_target
            first += size
        assert sorted(found) == sorted(zip(self.contexts, self.sampled, strict=True))
        assert len(episode.log_probs) == len(episode.rewards) == sum(episode.targets)


def results(episode):
    return [it["content"] for it in episode.messages if it["role"] == "tool"]
