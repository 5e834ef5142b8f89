"""What a user's `state_dict` may hold."""

import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch

from distrl.runtime.batch import Batch, Ragged
from distrl.runtime.errors import InputError
from distrl.runtime.user_state import from_bytes, to_bytes

VALUES = [
    {1: None, (2, "b"): [True, 2**80, float("inf"), "\ud800é"], b"": {frozenset([1])}},
    [Counter(a=2), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1, 2], maxlen=3), b"\0\xff"],
    [np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.float32(0.1), np.array(["a", "bc"]), np.zeros((0, 2))],
    [torch.arange(6).reshape(2, 3).T, torch.tensor(0.5, dtype=torch.bfloat16), torch.zeros(0, 2), torch.tensor([True])],
    [random.Random(1).getstate(), np.random.RandomState(1).get_state(), np.random.default_rng(1).bit_generator.state],
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_comes_back_with_its_types(value):
    assert repr(from_bytes(to_bytes(value, "w"))) == repr(value)


def test_a_batch_comes_back():
    batch = Batch({"x": torch.arange(2), "r": Ragged(torch.arange(3), [1, 2]), "text": ["a", "b"]}, {"step": 3})
    back = from_bytes(to_bytes(batch, "w"))
    assert (back["x"].tolist(), [row.tolist() for row in back["r"]]) == ([0, 1], [[0], [1, 2]])
    assert (back["text"], dict(back.meta)) == (["a", "b"], {"step": 3})


def test_a_model_and_its_optimizer_go_on_as_if_never_saved():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()

    first, second = ((model := torch.nn.Linear(2, 2), torch.optim.AdamW(model.parameters())) for _ in range(2))
    step(*first)
    for part, state in zip(second, from_bytes(to_bytes([part.state_dict() for part in first], "w")), strict=True):
        part.load_state_dict(state)
    step(*first)
    step(*second)
    assert torch.equal(first[0].weight, second[0].weight)


@pytest.mark.parametrize(
    "value", [object(), print, namedtuple("Pair", "a")(1), defaultdict(lambda: 1), np.array([None])], ids=type
)
def test_what_would_not_come_back_is_refused_with_its_place(value):
    with pytest.raises(InputError, match=rf"`w` cannot be saved: state\['a'\]\[1\] is a {type(value).__name__}"):
        to_bytes({"a": [0, value]}, "w")


def test_damage_and_pickles_are_refused():
    content = to_bytes({"seen": 1234}, "w")
    for damaged in (content.replace(b"1234", b"1235"), content[:-30], b"", pickle.dumps({"seen": 1234})):
        with pytest.raises(ValueError):  # noqa: PT011
            from_bytes(damaged)
