"""An episode's tokens. Sampled ones are never encoded again, and they alone are targets."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages
from distrl.runtime.episodes.chat import ChatFormat, Parsed
from distrl.runtime.episodes.protocol import Episode, Sampled, Start, new_account
from distrl.runtime.episodes.rehearsal import scripted
from distrl.runtime.seeds import seed_of

# Takes the episode's id, a context, a seed, the most new tokens and stop texts.
Sampler = Callable[[int, list[int], int, int, tuple[str, ...]], Awaitable[Sampled]]


@dataclass(eq=False)
class Segment:
    options: Record
    messages: Messages = field(default_factory=list)  # the last is a sampled turn
    turns: list[int] = field(default_factory=list)  # the places of those that were sampled in it
    last_turn: int = 0  # its number in the episode
    completion: str = ""  # that turn's text
    is_open: bool = True  # its last turn's tokens say what its message does
    tokens: list[int] = field(default_factory=list)
    targets: list[bool] = field(default_factory=list)
    experts: list[NDArray[Any]] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    """What the model reads for one turn."""

    messages: Messages
    options: Record
    tokens: list[int]
    segment: Segment | None = None  # that it goes on with
    turns: int = 0  # that the segment had


@dataclass(frozen=True)
class SampledTurn:
    message: Record
    malformed: str | None
    is_cut: bool
    tokens: int
    segment: Segment


class Transcript:
    def __init__(self, chat: ChatFormat, role: EnvironmentRole, start: Start, sample: Sampler) -> None:
        self._chat, self._role, self._start, self._sample = chat, role, start, sample
        self._segments: list[Segment] = []
        self._repeats: Counter[bytes] = Counter()
        self.account, self.truncated = new_account(), False
        self.messages: Messages = []
        self._completion = ""

    @property
    def has_turns_left(self) -> bool:
        return self.account["turns"] < self._role.max_turns

    def room_after(self, context: Context) -> int:
        return self._role.max_tokens - len(context.tokens)

    def context_for(self, messages: Messages, options: Record) -> Context:
        """It goes on with the longest recorded conversation that these messages continue, or else starts a segment."""
        earlier = [it for it in self._segments if it.options == options and _continues(messages, it.messages)]
        if segment := max(reversed(earlier), key=lambda it: len(it.messages), default=None):
            messages = [*map(_with_reasoning, messages, segment.messages), *messages[len(segment.messages) :]]
            bridge = (
                self._chat.bridge(messages, segment.turns, segment.tokens[-1], options) if segment.is_open else None
            )
            if bridge is not None:
                return Context(messages, options, segment.tokens + bridge, segment, len(segment.turns))
        return Context(messages, options, self._chat.encode(messages, options))

    async def take_turn(
        self, context: Context, most: int | None = None, stop: tuple[str, ...] = (), calls: bool = True
    ) -> SampledTurn:
        """`most` and `stop` are an agent's own. A turn that is cancelled leaves no trace."""
        limit = min(self._start.turn_tokens, self.room_after(context))
        digest = hashlib.blake2b(array("q", context.tokens), digest_size=16).digest()
        seed = seed_of(self._start.seed, digest, self._repeats[digest])
        self._repeats[digest] += 1
        number = self.account["turns"] = self.account["turns"] + 1
        try:
            sampled = await self._sample(self._start.id, context.tokens, seed, min(limit, most or limit), stop)
        except BaseException:
            self._repeats[digest] -= 1
            self.account["turns"] -= 1
            raise
        tools, is_cut = context.options.get("tools") if calls else None, sampled.is_cut and not self._role.rehearsed
        parsed = self._chat.parse(context.tokens, sampled.tokens, None if is_cut else tools)
        if self._role.rehearsed and tools and number == 1:
            parsed = Parsed(scripted(tools[seed % len(tools)]))
        message = _with_ids(parsed.message, number)
        content = min([message["content"], *(message["content"].partition(text)[0] for text in stop)], key=len)
        segment = self._record(context, sampled, message | {"content": content})
        segment.is_open = not is_cut and content == message["content"]
        self.truncated |= is_cut and len(sampled.tokens) == limit
        segment.last_turn, segment.completion = number, self._chat.tokenizer.decode(sampled.tokens)
        self.messages, self._completion = segment.messages, segment.completion
        return SampledTurn(segment.messages[-1], parsed.malformed, is_cut, len(sampled.tokens), segment)

    def choose_main(self) -> None:
        """The latest conversation with the longest one's tools and system message. An agent's others are asides."""

        def kind(segment: Segment) -> object:
            return segment.options["tools"], segment.messages[0]["role"] == "system" and segment.messages[0]["content"]

        if longest := max(reversed(self._segments), key=lambda it: len(it.messages), default=None):
            main = max((it for it in self._segments if kind(it) == kind(longest)), key=lambda it: it.last_turn)
            self.messages, self._completion = main.messages, main.completion

    def episode(self) -> Episode:
        episode = Episode(
            account=self.account, messages=self.messages, completion=self._completion, truncated=self.truncated
        )
        conversations = [*(it.messages for it in self._segments), self.messages]
        for place, segment in enumerate(self._segments):
            episode.segments.append(len(segment.tokens))
            for name in ("tokens", "targets", "experts", "log_probs", "versions", "rewards"):
                getattr(episode, name).extend(getattr(segment, name))
            if not any(_starts_with(later, segment.messages) for later in conversations[place + 1 :]):
                self.account["other_conversations"].append(segment.messages)
        return episode

    def _record(self, context: Context, sampled: Sampled, message: Record) -> Segment:
        segment = context.segment
        if segment is None or len(segment.turns) != context.turns:  # another request has gone on with it meanwhile
            self._segments.append(segment := Segment(context.options))
        if sampled.experts is not None:  # the earlier ones stay as they were when their turns were drawn
            segment.experts.append(sampled.experts[max(len(segment.tokens) - 1, 0) :])
        segment.targets += [False] * (len(context.tokens) - len(segment.tokens)) + [True] * len(sampled.tokens)
        segment.tokens = context.tokens + sampled.tokens
        segment.log_probs += sampled.log_probs
        segment.versions += sampled.versions
        segment.rewards += [0.0] * len(sampled.tokens)
        segment.turns.append(len(context.messages))
        segment.messages = [*context.messages, message]
        return segment


def _with_ids(message: Record, turn: int) -> Record:
    """Mistral's templates want nine letters and digits."""
    calls = [{"id": f"call{turn:03}{place:02}"} | it for place, it in enumerate(message.get("tool_calls", ()))]
    return message | {"tool_calls": calls} if calls else message


def _with_reasoning(given: Record, recorded: Record) -> Record:
    """Most clients leave it out when they send a turn back."""
    return given | {"reasoning_content": recorded["reasoning_content"]} if "reasoning_content" in recorded else given


def _continues(messages: Messages, recorded: Messages) -> bool:
    return len(messages) > len(recorded) and _starts_with(messages, recorded)


def _starts_with(messages: Messages, recorded: Messages) -> bool:
    return len(messages) >= len(recorded) and all(map(_is_same, messages, recorded))


def _is_same(given: Record, recorded: Record) -> bool:
    def said(message: Record) -> object:
        calls = [(it["function"]["name"], it["function"]["arguments"]) for it in message.get("tool_calls", ())]
        return (
            message["role"],
            message["content"].strip() if message["role"] == "assistant" else message["content"],
            calls,
        )

    reasoning = given.get("reasoning_content")
    return given is recorded or (
        said(given) == said(recorded) and reasoning in (None, recorded.get("reasoning_content"))
    )
