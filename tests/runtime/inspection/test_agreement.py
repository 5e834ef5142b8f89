"""What inspect finds is what a run's own Dataset and Scorer do."""

from contextlib import closing

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from distrl.compiler.plan.model import Model
from distrl.runtime import columns
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.encoding import encode_rows
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError
from distrl.runtime.generation.protocol import Completion
from distrl.runtime.inspection import fates, survey
from distrl.runtime.inspection.scoring import Judge
from distrl.runtime.inspection.survey import Survey
from distrl.runtime.inspection.tokens import tokens_of
from distrl.runtime.rewards.scorer import Scorer
from distrl.runtime.roles.sampling import samples_of
from tests.runtime.data.models import ARCHITECTURE, assistant, user
from tests.runtime.inspection.support import plan_of, questions, write_spec


def rows_of(kind, count=12):
    """Every third is too long, and some have nothing to train on."""
    for number in range(count):
        asked = [user("é" * (40 if number % 3 == 1 else number % 7 + 1))]
        reply = [assistant("" if number % 5 == 2 else f"r{number}")]
        yield {
            "prompts": {"prompt": asked, "answer": str(number)},
            "examples": {"messages": asked + reply},
            "pairs": {"prompt": asked, "chosen": reply, "rejected": [assistant("no")]},
        }[kind]


def dataset_of(plan):
    return Dataset("train", plan.data["train"], plan.models["tiny"], plan.experiment.seed)


@pytest.mark.parametrize("overlong", ["drop", "truncate_left", "truncate_right"])
@pytest.mark.parametrize("kind", ["prompts", "examples", "pairs"])
def test_an_id_gives_the_row_and_the_tokens_of_a_run(tmp_path, kind, overlong):
    plan = plan_of(write_spec(tmp_path, rows_of(kind), kind), f"train.overlong={overlong}", "train.shuffle=false")
    dataset, found = dataset_of(plan), Survey(plan, "train")
    for id, row in enumerate(dataset):
        seen, batch = found.seen(found.with_id(id)), dataset.batch(range(id, id + 1))
        assert (seen.id, seen.row.origin) == (id, row.origin)
        assert [side.tokens.tolist() for side in seen.sides] == [it.tolist() for it in batch[columns.TOKENS]]
        if kind != "prompts":
            assert [side.targets.tolist() for side in seen.sides] == [it.tolist() for it in batch[columns.TARGETS]]
    with pytest.raises(InputError, match=f"a run keeps {len(dataset)} rows"):
        found.with_id(len(dataset))
    assert found.problems() == []


def test_forked_processes_find_the_same(tmp_path, monkeypatch):
    plan = plan_of(write_spec(tmp_path, rows_of("examples", 250), "examples"), "train.overlong=drop")
    monkeypatch.setattr(fates, "_WORTH_FORKING", 1)
    monkeypatch.setattr(fates.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    found = Survey(plan, "train")
    kept = [found.rows[at].origin for at in found.sample(250) if not found.is_dropped(at)]
    assert kept == [row.origin for row in dataset_of(plan)]


@pytest.mark.parametrize(
    ("rows", "overrides"),
    [
        (list(rows_of("prompts")), []),
        (list(rows_of("prompts")), ["train.overlong=drop", "train.batch=9"]),
        ([*questions(), {"prompt": "", "answer": "1"}], []),
    ],
)
def test_a_problem_is_the_error_of_a_run(tmp_path, rows, overrides):
    plan = plan_of(write_spec(tmp_path, rows), *overrides)
    with pytest.raises(InputError) as refusal:
        dataset_of(plan)
    found = Survey(plan, "train")
    found.sample()
    assert found.problems() == str(refusal.value).splitlines()[:1]


def test_an_overlong_row_is_found_outside_the_sample(tmp_path):
    found = Survey(plan_of(write_spec(tmp_path, [*questions(200), {"prompt": "a" * 99, "answer": "1"}])), "train")
    assert 200 not in found.sample(3)
    found.examine_longest()
    (problem,) = found.problems()
    assert "row 201: it has 100 tokens" in problem
    assert "encoded rows too long). Raise `max_tokens` to at least 100" in problem


@pytest.mark.parametrize(("prompt", "stops"), [("short", True), ("long" * 30, False)])
def test_a_bad_answer_stops_a_run_only_in_a_row_that_is_kept(tmp_path, prompt, stops):
    rows = [*questions(1001), {"prompt": prompt, "answer": " "}]
    problems = Survey(plan_of(write_spec(tmp_path, rows), "train.overlong=drop"), "train").problems()
    assert ["row 1002: the answer in `answer` is empty" in problem for problem in problems] == [True] * stops


def test_long_rows_make_a_smaller_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLE_TOKENS", 1000)
    found = Survey(plan_of(write_spec(tmp_path, questions(300))), "train")
    assert len(found.sample()) == len(found.found) == 100


@pytest.mark.parametrize("function", ["ours", "trl", "verl", "verl_batched", "waits", "Counts", None])
def test_scores_are_those_of_a_run(tmp_path, function):
    reward = f'function = "rewards.py:{function}"' if function else "rule = exact_match"
    plan = plan_of(write_spec(tmp_path, questions(), reward=reward), "train.shuffle=false")
    texts, tokenizer, dataset = ["2", "<start>0"], Tokenizer(plan.models["tiny"]), dataset_of(plan)
    judge = Judge(plan, "judge", Survey(plan, "train"))
    judge.prepare(range(6))
    scores = list(judge.score(range(4), lambda _: texts))

    sampled = [tokenizer.encode(f"{text}<end>", templated=True) for text in texts] * 2
    replies = [
        Completion(request=0, index=0, tokens=it, log_probs=[0.0] * len(it), versions=[], finish_reason="stop")
        for it in sampled
    ]
    groups, expected = [0, 0, 1, 1], []
    with closing(Scorer("judge", plan.roles["judge"])) as scorer:
        for positions in (range(2), range(2, 4)):
            samples = samples_of(dataset.batch(positions).index(groups), groups, replies, tokenizer)
            result = scorer.score(samples, all_columns=list(dataset[0].record))
            for row, value in enumerate(result[columns.REWARD].tolist()):
                unscored = columns.UNSCORED in result and result[columns.UNSCORED][row]
                metrics = result[columns.REWARD_METRICS][row] if columns.REWARD_METRICS in result else {}
                parts, extras = result[columns.REWARD_PARTS][row], result[columns.REWARD_EXTRAS][row]
                expected.append((samples[columns.COMPLETION][row], None if unscored else value, parts, metrics, extras))
    assert [(it.completion, it.value, it.parts, it.metrics, it.extras) for it in scores] == expected
    assert len({it.value for it in scores}) > 1


def test_sentencepiece_tokens_keep_their_spaces_and_characters_stay_whole(tmp_path):
    pieces = ["</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in "日".encode())]
    inner = Backend(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(tmp_path)
    tokenizer = Tokenizer(Model(architecture=ARCHITECTURE, source=str(tmp_path)))
    row = FileRow("here", {"prompt": "a", "completion": " a日日 a"}, ("prompt", "completion"), {})
    ((side,),) = encode_rows([row], tokenizer, 99, None)
    assert [token.text for token in tokens_of(side, tokenizer)] == ["a", " a", "", "", "日", "", "", "日", " a", "</s>"]
