import pytest

from tests.compiler.support import RL, codes, planned

NAME = ("first_number_matches", "score")
WORKER = """
experiment one { steps = 1 }
pool main { device = cpu }
role helper: worker { class = "rewards.py:Helper", pool = main, method go { dispatch = broadcast } }
pipeline { helper.go(1, fast = true) }
"""


@pytest.fixture
def python(tmp_path):
    def write(text):
        (tmp_path / "rewards.py").write_text(text, encoding="utf-8")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("raise SystemExit\nasync def score(completion): ...", ""),
        ("\ufeffdef score(completion):\r\n    return 1", ""),
        ("from other import grade as score", ""),
        ("from other import *", ""),
        ("score = make(3)", ""),
        ("try:\n    import fast\nexcept ImportError:\n    def score(completion): ...", ""),
        ("def outer():\n    def score(completion): ...", "missing-definition"),
        ("class Judge:\n    def score(self): ...", "missing-definition"),
        ("# def score(completion): ...", "missing-definition"),
        ("score = 3", "missing-definition"),
        ("def score(:", "unreadable-python"),
        ("\0", "unreadable-python"),
    ],
)
def test_a_function_is_found_from_syntax_alone(python, text, expected):
    assert codes(RL, NAME, folder=python(text)) == expected.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("class Base:\n    def go(self, n, fast): ...\nclass Helper(Base): ...", ""),
        ("from other import Base\nclass Helper(Base): ...", ""),
        ("class Helper(Worker):\n    @staticmethod\n    def go(n, *, fast): ...", ""),
        ("class Helper(Worker):\n    @wrapped\n    def go(self): ...", ""),
        ("class Helper(Worker):\n    def go(self, *args, **kwargs): ...", ""),
        ("class Helper(Worker): ...\ndef go(): ...", "missing-definition"),
        ("def Helper(): ...", "missing-definition"),
        ("class Helper(Worker):\n    def go(self, n): ...", "python-arguments"),
        ("class Helper(Worker):\n    def go(self, fast): ...", "python-arguments"),
        ("class Helper(Worker):\n    def go(self, n, m, fast): ...", "python-arguments"),
    ],
)
def test_a_method_is_found_through_its_bases(python, text, expected):
    assert codes(WORKER, folder=python(text)) == expected.split()


@pytest.mark.parametrize(
    ("parameters", "needs"),
    [
        ("prompt, completion, answer, level=1, **rest", ("answer",)),
        ("prompts, completions, solution, **kwargs", None),  # TRL and verl pass a gap on as None
        ("data_source, solution_str, ground_truth, extra_info", ("data_source",)),
    ],
)
def test_the_columns_that_every_row_needs_follow_from_the_parameters(python, parameters, needs):
    plan = planned(RL, NAME, folder=python(f"def score({parameters}): ..."))
    assert plan.data["questions"].needs.get("judge") == needs


def test_custom_functions_get_their_values_and_constants(python):
    folder = python(
        "def score(completion): ...\ndef rank(rewards, lengths, power): ...\ndef loss(log_probs, gain, scale): ..."
    )
    custom = 'custom_loss("rewards.py:loss", gain = custom_advantages("rewards.py:rank", reward, power = 2), scale = 3)'
    changes = (NAME, ("ppo_clip(grpo(reward))", custom))
    by_id = {call.id: call for call in planned(RL, *changes, folder=folder).calls}
    (term,) = by_id["actor.train"].loss
    assert (term.kind, term.inputs, term.settings) == ("custom", {"gain": "custom_advantages"}, {"scale": 3})
    assert (by_id["custom_advantages"].kind, by_id["custom_advantages"].settings) == ("custom", {"power": 2})
    for missing in (", power = 2", ", scale = 3"):
        assert codes(RL, *changes, (missing, ""), folder=folder) == ["python-arguments"]
