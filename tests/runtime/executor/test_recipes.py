"""Each recipe of specs/recipes beside a plain loop from its paper, on the same samples."""

import json
import re
from string import ascii_letters

import pytest
import torch
import transformers

from distrl.runtime.weights.slices import TensorSlice
from distrl.runtime.weights.storage import Reader
from tests.runtime.executor import papers
from tests.support.runs import SPECS

pytestmark = pytest.mark.slow

RECIPES = sorted(it.stem for it in (SPECS / "recipes").glob("*.dsl") if it.stem != "common")
STOPS = list(ascii_letters[:40])  # so that a random model ends about half of its rows
PAIRS = [("1 + 1:", " two", " eleven!"), ("count:", " 1 2 3", " no"), ("name:", " Ada", " I forget")]
RECORDING = """
import json, pathlib

def score(prompts, completion_ids, **_):
    results = [
        {"score": sum(ids) % 5 / 4 * ("0" not in prompt), "short": ids[0] % 8 / 8}
        for prompt, ids in zip(prompts, completion_ids)
    ]
    with pathlib.Path(__file__).with_name("recorded").open("a") as file:
        print(json.dumps(list(zip(prompts, completion_ids, results))), file=file)
    return results
"""


def test_there_are_eleven_and_each_is_short():
    assert len(RECIPES) == 11
    for name in RECIPES:
        text = (SPECS / f"recipes/{name}.dsl").read_text()
        assert len(text[text.index("pipeline {") :].splitlines()) <= 15
        assert (
            sum(len((SPECS / "recipes" / it).read_text().splitlines()) for it in set(re.findall(r"\w+\.py", text)))
            <= 30
        )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[pytest.mark.devices(2), pytest.mark.long])])
@pytest.mark.parametrize("recipe", RECIPES)
def test_its_gradient_is_that_of_the_papers_loop(run, task, tmp_path, recipe, ranks):
    model = task.parent / "model"
    (tmp_path / "recording.py").write_text(RECORDING)
    pairs = (dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in PAIRS)
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    overrides = [f"smol.source={model}", "local.device=cpu", f"local.devices_per_node={ranks}"]
    overrides += [f"recipe.steps={papers.STEPS}", "actor.optimizer.lr=3e-3", "actor.optimizer.eps=1e-4"]
    overrides += [f"questions.path={task.parent / 'questions.jsonl'}", f"answers.path={tmp_path / 'pairs.jsonl'}"]
    overrides += ["answers.batch=3", f"judge.function={tmp_path / 'recording.py'}:score", "actor.micro_batch=3"]
    overrides += [f"rollout.max_new_tokens={papers.LIMIT}", f"rollout.stop={json.dumps(STOPS)}"]
    overrides += [f"period={papers.PERIOD}"] * (recipe == "prorl")
    lines = run(SPECS / f"recipes/{recipe}.dsl", *overrides, out=tmp_path / "run")

    tokenizer, loop = transformers.AutoTokenizer.from_pretrained(model), papers.Loop(model)
    if recipe in ("simpo", "rpo"):

        def side(prompt, reply):
            own = tokenizer(reply, add_special_tokens=False)["input_ids"]
            return papers.Row(tokenizer(prompt)["input_ids"], [*own, tokenizer.eos_token_id])

        steps = [[(side(prompt, won), side(prompt, lost)) for prompt, won, lost in PAIRS]] * papers.STEPS
    else:
        steps = papers.sampled_steps(tmp_path / "recorded", tokenizer, STOPS)
    assert [line["actor/grad_norm"] for line in lines] == pytest.approx(list(loop.train(recipe, steps)), rel=1e-3)
    # Adam's first moment is a weighted sum of every update's gradient.
    (checkpoint,) = (tmp_path / "run").glob("checkpoints/*/actor")
    for name, parameter in loop.actor.named_parameters():
        found, expected = torch.empty(parameter.shape), loop.adam.state[parameter]["exp_avg"]
        Reader(checkpoint).read_into([(TensorSlice.whole(f"optimizer.exp_avg.{name}", tuple(found.shape)), found)])
        assert (found - expected).norm() < 2e-3 * expected.norm(), name
