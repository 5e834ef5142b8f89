"""The reward of the recipes."""

import re


def right_and_short(completion: str, answer: str) -> dict[str, float]:
    """The score is whether the first number is the answer. `short` is a part, which a pipeline can read."""
    number = re.search(r"\d+", completion)
    return {"score": float(number is not None and number.group() == answer), "short": 1 / (1 + len(completion))}
