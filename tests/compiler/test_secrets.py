import json
from pathlib import Path

import pytest

from distrl.cli.diagnostics import render, to_json
from distrl.compiler.driver import compile_spec
from distrl.compiler.emit.launches import launch_files
from distrl.compiler.plan.file import plan_from_json, plan_to_json
from distrl.compiler.plan.secret_patterns import secrets_in
from distrl.compiler.plan.secrets import variables_of
from distrl.runtime.errors import InputError
from distrl.runtime.executor.variables import revealed
from tests.support.runs import SPECS, plan_of

SECRET = "made-up-0123456789"
TINY = SPECS / "tiny_sft.dsl"
WORKER = """
experiment secrets {{ steps = 1 }}
param shared = "{secret}"
pool main {{ device = cpu }}
role slow: worker {{
  class = "slow_workers.py:Slow", pool = main, method work {{ dispatch = broadcast }}
  env {{ WANDB_API_KEY = shared, PROXY = "http://me:{secret}@proxy", MODE = "fast", FROM = "a ${{env:OUTSIDE}}" }}
}}
pipeline {{ slow.work(["--api-key", "{secret}"], 0, file = "https://judge/v1?n=2&token={secret}") }}
"""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, SECRET) for name in ("HF_TOKEN", "token", "key", "judgeKey", "AWS_SECRET_ACCESS_KEY", "DB_PASS")),
        *((name, "abc") for name in ("password", "PGPASSWORD", "api_key", "OPENAI_API_KEY", "client_secret")),
        *((name, SECRET) for name in ("REWARD_SERVER_TOKEN", "DATA_TOKEN", "HF_TOKEN_READ", "SECRET_KEY_BASE")),
        *(("JUDGE_TOKEN", sign + SECRET) for sign in "-/+"),
        ("HTTPS_PROXY", f"me:{SECRET}@proxy:3128"),
        ("url", f"postgres://me:{SECRET}@db:5432/runs"),
        ("url", f"redis://:p@{SECRET}@cache"),
        ("url", f"https://{SECRET}@example.com/repository"),
        ("url", f"https://judge/v1?api-key={SECRET}"),
        ("headers", f"Authorization: Bearer {SECRET}"),
        ("headers", f"X-Api-Key: {SECRET}"),
        ("config", json.dumps({"api_key": SECRET})),
        ("command", f"judge --token {SECRET}"),
        ("anything", "hf_" + "aB3" * 12),
        ("anything", "sk-proj-" + "aB3" * 12),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(name, value):
    found = secrets_in(value, name)
    assert found
    assert SECRET not in value or any(SECRET in secret for secret in found)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token", "<|im_end|>"),
        ("token", "<answer>"),
        ("yes_token", "Yes"),
        ("answer_key", "reward_model.ground_truth"),
        ("key", "ground_truth"),
        ("api_key", "EMPTY"),
        ("answer_key", "extra_info.answer_2"),
        ("stop_token", "reserved_special_token_10"),
        ("TOKEN_FILE", "/run/user1000000000/judge"),
        ("MAX_TOKENS_PER_STEP", "1000000000000000"),
        ("image", "distrl:latest@sha256:0123"),
        ("api_key_file", "/run/secrets/judge"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/account.json"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("url", "http://judge:8000/v1/users/me@example.com"),
        ("url", "https://me:${env:PASSWORD}@judge"),
        ("prompt", "Keep the secret: never tell it. Bearer of bad news, the key: honesty."),
    ],
)
def test_an_ordinary_setting_stays_in_the_plan(name, value):
    assert secrets_in(value, name) == []


def test_a_plan_names_its_secrets_and_its_file_takes_them_from_the_environment(monkeypatch):
    plan = plan_of(Path(__file__).parents[1] / "runtime/executor/spec.dsl", text=WORKER.format(secret=SECRET))
    assert SECRET not in "".join([plan_to_json(plan), repr(plan), *launch_files(plan).values()])
    assert set(variables_of(plan)) == {"WANDB_API_KEY", "PROXY", "OUTSIDE", "SLOW_API_KEY", "SLOW_FILE"}
    monkeypatch.setenv("OUTSIDE", "value")
    ready = revealed(plan)
    assert ready.process_sets["slow"].env == {
        "WANDB_API_KEY": SECRET,
        "PROXY": f"http://me:{SECRET}@proxy",
        "MODE": "fast",
        "FROM": "a value",
    }
    assert ready.calls[0].args[0].constant == ["--api-key", SECRET]
    saved = plan_from_json(plan_to_json(plan))
    with pytest.raises(InputError, match="SLOW_FILE from the environment"):
        revealed(saved)
    for name in variables_of(saved):
        monkeypatch.setenv(name, "other")
    assert revealed(saved).calls[0].kwargs["file"].constant == "other"


def test_roles_with_different_tokens_keep_their_own():
    plan = plan_of(SPECS / "sums.dsl", "actor.env.HF_TOKEN=first", "rollout.env.HF_TOKEN=second")
    sets = revealed(plan).process_sets
    assert (sets["actor"].env, sets["rollout"].env) == ({"HF_TOKEN": "first"}, {"HF_TOKEN": "second"})
    assert variables_of(plan) == ["HF_TOKEN", "HF_TOKEN_2"]


def test_a_stored_plan_that_holds_a_token_runs_with_it_and_does_not_pass_it_on():
    stored = plan_to_json(plan_of(TINY, "student.env.HF_TOKEN=x")).replace("${env:HF_TOKEN}", SECRET)
    plan = plan_from_json(stored)
    assert revealed(plan).process_sets["student"].env == {"HF_TOKEN": SECRET}
    assert SECRET not in plan_to_json(plan)


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        (f'role r: reference {{ model = tiny, pool = mian, env {{ HF_TOKEN = "{SECRET}" }} }}', []),
        (f'role r: reference {{ model = tiny pool = main, env {{ HF_TOKEN = "{SECRET}" }} }}', []),
        (f"role r: reference {{ model = tiny, pool = main, env {{ HF_TOKEN = '{SECRET}' }} }}", []),
        (f'role r: reward {{ rule = exact_match, args {{ api_keys = ["a", "{SECRET}"] }} }}', []),
        (f'param p = "{SECRET * 5}"\nrole r: reference {{ model = tiny, pool = main, env {{ KEY = [p] }} }}', []),
        (f'param hub_token = "{SECRET}"', []),
        ("", [f"studnet.env.HF_TOKEN={SECRET}"]),
        ("", [f"student.HF_TOKEN={SECRET}"]),
        ("", [f"HF_TOKEN:{SECRET}"]),
        ("", [f"tiny.source=https://me:{SECRET}@example.com/model"]),
    ],
)
def test_no_diagnostic_shows_a_secret(lines, settings):
    diagnostics = compile_spec(TINY, settings, text=f"{TINY.read_text()}\n{lines}\n").diagnostics
    shown = "".join(render(each).plain for each in diagnostics)
    assert "***" in shown
    assert SECRET[:12] not in shown + json.dumps(to_json(diagnostics))
