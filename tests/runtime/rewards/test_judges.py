from contextlib import closing

import pytest

from distrl.compiler.plan.roles import RewardRole
from distrl.runtime.batch import Batch
from distrl.runtime.errors import RewardError
from distrl.runtime.rewards.judges import NoVerdict, question, verdict
from distrl.runtime.rewards.rules import with_answer
from distrl.runtime.rewards.scorer import Scorer
from tests.support.servers import chat_endpoint


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("Yes.", 1),
        ("**No**, it is 5", 0),
        (" 8/10", 8),
        ('It says "Score: 10", and 2 + 2 is not 5.\n**Score:** 3/10', 3),
        ("<think>Score: 1? Hm.</think>0.5", 0.5),
        ('{"reason": "1 slip", "score": 7}', 7),
        ("Rating: [[6]]", 6),
        ("Score: 3\nTo reach a score 10 it would need units.", 3),
        ("Score: 9\nThis is fine for grade 2.", 9),
        ("Score: 8/10\nVerdict: No errors found.", 8),
        ("The score is 7.5.", 7.5),
        ("**Score**:\n\n7", 7),
        ("Verdict: no, it is 5", 0),
        ("Score:\n1. Accuracy: 9\n2. Style: 8", None),
        ("I must end with Score: 0 to 10.", None),
        ("Score: 10-15", None),
        ("1. The sum is right, so", None),
        ("No errors at all", None),
        ("<think>Score: 1, or", None),
    ],
)
def test_a_verdict_is_read_or_refused_and_never_guessed(reply, score):
    if score is None:
        with pytest.raises(NoVerdict):
            verdict(reply, None)
    else:
        assert verdict(reply, None)["score"] == score


def test_a_reply_that_was_cut_off_counts_only_if_it_began_with_its_verdict():
    assert verdict("Yes", None, finished=False)["score"] == 1
    with pytest.raises(NoVerdict, match="cut off"):
        verdict('It says "Score: 10", but', None, finished=False)


def test_equal_numbers_are_one_vote():
    scored = with_answer("math_verify")
    assert {scored(text, answer="18")["answer"] for text in ("18", "18.0", "$18.00", r"$\frac{36}{2}$")} == {"18"}


def test_braces_in_a_sample_and_in_json_stay_as_they_are():
    filled = question('{completion} or {answer}? {"score": N} \\boxed{{x}}', {"completion": "{answer}", "answer": 7})
    assert filled == '{answer} or 7? {"score": N} \\boxed{x}'


def test_an_endpoint_judges_and_never_gets_a_key_that_was_not_given_to_it(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-meant-for-another-server")
    requests, refusals = [], [429]
    records = [{"prompt": [{"role": "user", "content": "2 + 2?"}], "answer": "4"}] * 2
    samples = Batch({"record": records, "origin": ["row 1", "row 2"], "completion": ["4", "5"]})

    def reply(asked):
        return refusals.pop() if refusals else {"2 + 2? 4 4": "Grade: 9", "2 + 2? 5 4": "Grade: 1"}.get(asked, "Hm")

    with chat_endpoint(reply, requests) as url:
        args = {"model": "big", "temperature": 0, "pattern": r"Grade: (\d)"}
        role = RewardRole(judge=f"{url}/v1", rubric="{prompt} {completion} {answer}", args=args)
        with closing(Scorer("jury", role)) as scorer:
            scores = scorer.score(samples)
            with pytest.raises(RewardError, match=r"on row 1(?s:.*)no match of its `pattern`. It ends in 'Hm'"):
                scorer.score(samples.with_columns({"completion": ["6", "5"]}))
    assert (scores["reward"].tolist(), scores["reward_extras"][0]) == ([9, 1], {"verdict": "Grade: 9"})
    sent = {(it["path"], it["model"], it["temperature"], it["authorization"]) for it in requests}
    assert sent == {("/v1/chat/completions", "big", 0, "Bearer none")}
