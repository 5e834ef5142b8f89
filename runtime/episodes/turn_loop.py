"""Plays an episode with tools or a class: sample a turn, answer it, and go on until nothing answers."""

from bisect import bisect_left
from copy import deepcopy
from functools import partial
from typing import Any

from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages
from distrl.runtime.data.values import BadRow
from distrl.runtime.episodes.calling import CallFailure, FunctionRunner, named, with_columns
from distrl.runtime.episodes.environment import Environment, attributes_of, opened, reward_in, stepped
from distrl.runtime.episodes.protocol import Start
from distrl.runtime.episodes.tools import BadCall, Rewarded, ToolCall, text_of
from distrl.runtime.episodes.transcript import Context, SampledTurn, Transcript
from distrl.runtime.seeds import seed_of

_GAP = "\n[...]\n"
_LONGEST_TOKEN = 32  # characters, on average: more text than this is not worth encoding
USER_SEEDS = 2**31  # which every library takes


class TurnLoop:
    def __init__(
        self, environment: Environment, transcript: Transcript, start: Start, caller: FunctionRunner, error_role: str
    ) -> None:
        self._environment, self._transcript, self._start, self._caller = environment, transcript, start, caller
        self._error_role, self._account = error_role, transcript.account
        self._instance: Any = None
        self._options = {key: start.record.get(key) for key in ("tools", "chat_template_kwargs")}
        if environment.tools:
            self._options["tools"] = [tool.schema for tool in environment.tools.values()]

    async def play(self) -> None:
        if constructor := self._environment.constructor(lambda: deepcopy(self._transcript.messages)):
            self._instance = await self._caller.call("__init__", constructor, on_loop=self._environment.is_async)
        try:
            await self._take_turns(await self._reset())
            if get_reward := getattr(self._instance, "get_reward", None):
                self._account["reward"] = reward_in("get_reward", await self._caller.call("get_reward", get_reward))
            self._account["attributes"] = attributes_of(self._instance)
        except BadRow as problem:
            raise CallFailure("its messages cannot be rendered", str(problem)) from None
        finally:
            await self._close()

    async def _reset(self) -> Messages:
        prompt = self._start.record["prompt"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (reset := getattr(self._instance, "reset", None)) is None:
            return messages
        seed = named(reset, {"seed": self._start.group_seed % USER_SEEDS})
        return opened(
            messages, await self._caller.call("reset", with_columns(reset, deepcopy(self._start.record), seed))
        )

    async def _take_turns(self, messages: Messages) -> None:
        transcript = self._transcript
        context: Context | None = transcript.context_for(messages, self._options)
        if context and transcript.room_after(context) < 1:
            limit = self._environment.role.max_tokens
            raise CallFailure(
                f"its prompt and tools have {len(context.tokens):,} tokens, and `max_tokens` is {limit:,}"
            )
        while context:
            turn = await transcript.take_turn(context, calls=bool(self._environment.tools))
            if turn.is_cut:
                return
            answers, done = await self._answer(turn)
            transcript.messages = [*turn.segment.messages, *answers]
            if done or not answers:
                return
            context = self._fitted(turn, answers) if transcript.has_turns_left else None
        transcript.truncated = True

    async def _answer(self, turn: SampledTurn) -> tuple[Messages, bool]:
        if turn.malformed:
            self._account["tool_errors"] += 1
            return [{"role": self._error_role, "content": text_of(f"Error: {turn.malformed}")}], False
        if calls := turn.message.get("tool_calls"):
            return [await self._call_tool(turn, call) for call in calls], False
        if (step := getattr(self._instance, "step", None)) is None:
            return [], True
        call = partial(step, turn.message["content"], **named(step, {"seed": self._seed(self._account["turns"])}))
        answers, reward, done = stepped(await self._caller.call("step", call))
        turn.segment.rewards[-1] += reward
        return answers, done

    async def _call_tool(self, turn: SampledTurn, call: Record) -> Record:
        name, tools = call["function"]["name"], self._environment.tools
        try:
            if name not in tools:
                raise BadCall(f"there is no tool {name}. The tools are {', '.join(tools)}")
            given = ToolCall(
                deepcopy(call["function"]["arguments"]), self._seed(call["id"]), self._start.record, self._instance
            )
            result = await self._caller.call(name, tools[name].bound(given))
            if isinstance(result, Rewarded):
                turn.segment.rewards[-1] += reward_in(name, result.reward) or 0.0
                result = result.result
        except CallFailure as failure:
            result = f"Error: {failure.told}"
            self._account["tool_errors"] += 1
            if not isinstance(failure, BadCall):
                self._account["faults"].append(failure.fault("the model got the error as its result"))
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text_of(result)}

    def _fitted(self, turn: SampledTurn, answers: Messages) -> Context | None:
        """Answers lose their middles to leave room for a whole turn, but may take half of the room that is left."""
        transcript, role = self._transcript, self._environment.role

        def cut_to(characters: int) -> Context:
            return transcript.context_for(
                [*turn.segment.messages, *(_cut(it, characters) for it in answers)], self._options
            )

        longest = min(max(len(it["content"]) for it in answers), role.max_tokens * _LONGEST_TOKEN)
        context = cut_to(longest)
        if transcript.room_after(context) < self._start.turn_tokens:
            wanted = min(self._start.turn_tokens, max(1, transcript.room_after(cut_to(0)) // 2))
            if transcript.room_after(context) < wanted:
                too_many = bisect_left(range(longest), True, key=lambda it: transcript.room_after(cut_to(it)) < wanted)
                context = cut_to(max(too_many - 1, 0))
        return context if transcript.room_after(context) > 0 else None

    async def _close(self) -> None:
        try:
            if close := getattr(self._instance, "close", None):
                await self._caller.call("close", close)
        except CallFailure as failure:
            self._account["faults"].append(failure.fault("the episode was kept"))

    def _seed(self, place: object) -> int:
        return seed_of(self._start.seed, place) % USER_SEEDS


def _cut(message: Record, characters: int) -> Record:
    text, half = message["content"], characters // 2
    if len(text) <= characters + len(_GAP):
        return message
    return message | {"content": text[: characters - half] + _GAP + text[len(text) - half :]}
