"""Gathers the lines of samples.jsonl into groups: their numbers for the page's index, and their text for its blocks."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import dropwhile, groupby
from statistics import fmean
from typing import Any, NamedTuple

from distrl.cli.reporting.blocks import Blocks
from distrl.cli.reporting.lines import Line, finite
from distrl.cli.reporting.prompts import Prompts, as_text
from distrl.cli.reporting.secrecy import safe, safe_text


class Score(Line):
    """One reward role's score of one sample. Older runs lack the fields from `data` on."""

    role: str
    prompt: Any
    completion: Any
    reward: float | None = None
    origin: str | None = None
    extra: dict[str, Any] | None = None
    data: str | None = None
    id: int | None = None
    sampler: str | None = None
    group: int | str | None = None
    sample: int | None = None
    parts: dict[str, Any] | None = None
    length: int | None = None
    truncated: bool | None = None
    advantage: float | None = None
    messages: list[dict[str, Any]] | None = None  # of an episode


class Group(NamedTuple):
    """One role's rewards for the samples of one prompt in one step. assets/store.js reads it by position."""

    step: int
    row: int
    prompt: int
    completions: int | None  # its item in the blocks, if there was room
    rewards: list[float | None]
    length: float | None
    truncated: int


class Samples:
    """Of all runs. It keeps the completions of `share` of the groups, and the numbers of all."""

    def __init__(self, share: float) -> None:
        self.prompts, self.completions, self.share = Prompts(), Blocks(), share
        self._random = random.Random(0)  # every n-th group could be the same few prompts in each step

    def read(self, scores: Iterable[Score]) -> dict[str, Any]:
        """The index of one run: its data's rows, and a set of groups for each role, data and sampler."""
        rows: dict[object, int] = {}
        places: list[tuple[int | None, str | None]] = []
        sets: dict[tuple[str, str | None, str | None], list[Group]] = defaultdict(list)
        count = 0
        for _, of_step in groupby(scores, key=lambda it: it.step):
            for prompt, lines in self._groups(of_step):
                first = lines[0]
                identity = first.data, (first.origin, prompt) if first.id is None else first.id
                if (row := rows.setdefault(identity, len(rows))) == len(places):
                    places.append((first.id, first.origin and safe(first.origin)))
                samples = _by_sample(lines)
                count += len(samples)
                is_kept = self._random.random() < self.share
                stored = self.completions.append([_stored(it) for it in samples]) if is_kept else None
                for role in dict.fromkeys(it.role for it in lines):
                    own = [it for it in lines if it.role == role]
                    sets[role, first.data, first.sampler].append(_group(own, row, prompt, stored))
        return {
            "samples": count,
            "rows": places,
            "sets": [
                {"role": role, "data": data, "sampler": sampler, "groups": groups}
                for (role, data, sampler), groups in sets.items()
            ],
        }

    def _groups(self, of_step: Iterable[Score]) -> list[tuple[int, list[Score]]]:
        groups: dict[tuple[int, object], list[Score]] = defaultdict(list)
        for it in of_step:
            # An older run does not say whether two roles scored the same samples.
            group = (it.role, it.origin) if it.group is None else it.group
            groups[self.prompts.number(it.prompt, it.data), (it.data, it.sampler, it.id, group)].append(it)
        return [(prompt, lines) for (prompt, _), lines in groups.items()]


def _by_sample(lines: list[Score]) -> list[list[Score]]:
    samples: dict[tuple[int | None, int], list[Score]] = defaultdict(list)
    seen: Counter[tuple[int | None, str]] = Counter()
    for it in lines:
        seen[it.sample, it.role] += 1
        samples[it.sample, seen[it.sample, it.role]].append(it)
    return list(samples.values())


def _group(lines: list[Score], row: int, prompt: int, stored: int | None) -> Group:
    lengths = [it.length for it in lines if it.length is not None]
    length = round(fmean(lengths), 1) if lengths else None
    rewards = [finite(it.reward) for it in lines]
    return Group(lines[0].step, row, prompt, stored, rewards, length, sum(bool(it.truncated) for it in lines))


def _stored(scores: list[Score]) -> dict[str, Any]:
    first = scores[0]
    return {
        "text": safe_text(_played(first.messages) if first.messages else as_text(first.completion)),
        "length": first.length,
        "truncated": first.truncated,
        "advantage": next((finite(it.advantage) for it in scores if it.advantage is not None), None),
        "scores": [
            {
                "role": it.role,
                "reward": finite(it.reward),
                "parts": [(name, finite(value)) for name, value in (it.parts or {}).items()],
                "extra": [(name, safe(as_text(value), name)) for name, value in (it.extra or {}).items()],
            }
            for it in scores
        ],
    }


def _played(messages: list[dict[str, Any]]) -> str:
    """From the first turn on, since the page shows the prompt above."""
    turns = []
    for message in dropwhile(lambda it: it.get("role") != "assistant", messages):
        calls = (as_text(call.get("function", call)) for call in message.get("tool_calls") or ())
        parts = filter(None, (message.get("reasoning_content"), message.get("content"), *calls))
        turns.append("\n".join([f"[{message.get('role')}]", *map(as_text, parts)]))
    return "\n\n".join(turns)
