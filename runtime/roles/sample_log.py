"""The lines of samples.jsonl."""

import math
from collections.abc import Mapping
from typing import Any

from distrl.runtime import columns
from distrl.runtime.algorithms.rewards import row_sums, row_totals, scored_rows
from distrl.runtime.batch import RowSource
from distrl.runtime.redaction import redacted
from distrl.runtime.roles.summaries import fetch_present

_OF_SAMPLES = ("id", "origin", "sample", "record", "completion", "trained", "finished")


def shown_samples(
    labels: Mapping[str, str],
    samples: RowSource,
    rewards: RowSource,
    trained: tuple[RowSource, RowSource] | None,
    n: int,
    count: int | None,
) -> list[dict[str, Any]]:
    """All rows, or `count` from all over the batch. `trained` has the trained rows and their advantages."""
    count = len(samples) if count is None else min(count, len(samples))
    rows = [number * len(samples) // count for number in range(count)]
    texts, advantages = samples.fetch(rows, _OF_SAMPLES), _advantages(*trained) if trained else {}
    scores = fetch_present(rewards, *columns.OF_REWARDS, columns.REWARD_EXTRAS, rows=rows)
    further = {
        key: scores[it]
        for key, it in (("parts", columns.REWARD_PARTS), ("extra", columns.REWARD_EXTRAS))
        if it in scores
    }
    played = fetch_present(samples, columns.MESSAGES, columns.EPISODE, rows=rows)
    if columns.MESSAGES in played:
        texts = texts.with_columns({columns.COMPLETION: _without_secrets(texts[columns.COMPLETION])})
        further["messages"] = list(map(_without_secrets, played[columns.MESSAGES]))
        further["other_conversations"] = [_without_secrets(it["other_conversations"]) for it in played[columns.EPISODE]]
    own = zip(
        *(column if isinstance(column := texts[it], list) else column.tolist() for it in _OF_SAMPLES), strict=True
    )
    numbers = zip(row_totals(scores).tolist(), scored_rows(scores).tolist(), strict=True)
    lines = []
    for row, (values, (reward, is_scored)) in enumerate(zip(own, numbers, strict=True)):
        id, origin, sample, record, completion, length, finished = values
        line = {**labels, "id": None if id < 0 else id, "origin": origin, "group": sample // n, "sample": sample}
        line |= {"prompt": record.get("prompt"), "completion": completion, "reward": reward if is_scored else None}
        line |= {"length": length, "truncated": not finished, "advantage": advantages.get(sample)}
        lines.append(line | {key: column[row] for key, column in further.items() if column[row]})
    return lines


def _advantages(rows: RowSource, advantages: RowSource) -> dict[int, float]:
    """Each sample's mean over its tokens."""
    values = advantages.fetch(columns=[columns.ADVANTAGES])[columns.ADVANTAGES]
    means = row_sums(values.values.double(), values.lengths) / values.lengths.clamp(min=1)
    return dict(zip(rows.fetch(columns=[columns.SAMPLE])[columns.SAMPLE].tolist(), means.float().tolist(), strict=True))


def _without_secrets(value: Any) -> Any:
    """A tool may have shown the model one."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_secrets, value))
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else redacted(str(value))
