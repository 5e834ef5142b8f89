"""The real huggingface_hub client, against a small hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from distrl.cli.compiling import fetch_configs
from distrl.dsl.load import load_text
from distrl.runtime.errors import InputError
from distrl.runtime.hub import HubUnavailable, Repository, pin, source_of, tokenizer_of
from tests.support.runs import SPECS, plan_of

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        if isinstance(hub.fault, int):
            return self.answer(hub.fault)
        if self.path.startswith("/api/"):
            return self.describe()
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = hub.main if revision == "main" else revision
        if name not in ("org/model", "org/words") or commit not in hub.commits:
            return self.answer(
                404, {"X-Error-Code": "RevisionNotFound" if commit not in hub.commits else "RepoNotFound"}
            )
        content = hub.commits[commit].get(file)
        if hub.fault == "mirror" and file != "config.json":
            return self.answer(404)
        if content is None or (name, file) == ("org/words", "config.json"):
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def describe(self):
        if self.server.fault == "mirror" and NEW in self.path:
            return self.answer(404)
        files = self.server.commits[self.server.main]
        listing = [{"type": "file", "path": name, "size": len(it), "oid": OLD} for name, it in files.items()]
        is_ahead = self.server.fault == "mirror" and OLD not in self.path
        about = {
            "id": "org/model",
            "sha": NEW if is_ahead else self.server.main,
            "siblings": [{"rfilename": name} for name in files],
        }
        return self.answer(200, content=json.dumps(listing if "/tree/" in self.path else about).encode())

    def answer(self, status, headers=(), content=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and self.server.fault != "broken":
            time.sleep(self.server.delay)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    files = ("config.json", "tokenizer_config.json", "generation_config.json")
    server.commits = {commit: dict.fromkeys(files, json.dumps({"of": commit}).encode()) for commit in (OLD, NEW)}
    server.main, server.fault, server.delay, server.requests = OLD, None, 0, []
    server.url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fail(hub, fault, monkeypatch):
    hub.fault = fault
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", fault == "offline")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries


def plan_on_hub(**changes):
    plan = plan_of(SPECS / "sums.dsl")
    changes = {"source": "org/model", "tokenizer": "org/words"} | changes
    return replace(plan, models={name: replace(model, **changes) for name, model in plan.models.items()})


def commits_read(plan):
    (model,) = plan.models.values()
    return [of(model).read_json("generation_config.json")["of"] for of in (source_of, tokenizer_of)]


def test_files_and_their_absence_are_asked_for_once(hub):
    repository = Repository("org/model", OLD)
    for _ in range(2):
        hub.requests.clear()
        assert repository.read_json("config.json") == {"of": OLD}
        assert repository.find("chat_template.jinja") is None
    assert not hub.requests


def test_a_mirror_may_name_a_newer_commit_than_it_serves(hub, monkeypatch):
    repository = Repository("org/model")
    fail(hub, "mirror", monkeypatch)
    assert repository.read_json("config.json") == {"of": OLD}
    assert repository.find("chat_template.jinja") is None


def test_a_mirrors_bare_404_means_absent_only_if_the_listing_agrees(hub, monkeypatch):
    repository = Repository("org/model", OLD)
    fail(hub, "mirror", monkeypatch)
    assert repository.find("chat_template.jinja") is None
    with pytest.raises(HubUnavailable, match=r"cannot get generation_config\.json"):
        repository.find("generation_config.json")
    fail(hub, "offline", monkeypatch)
    assert repository.find("chat_template.jinja") is None


@pytest.mark.parametrize("fault", ["offline", 404, 429, 500, 503, "broken"])
def test_a_hub_that_fails_is_not_taken_for_a_missing_file(hub, monkeypatch, fault):
    repository = Repository("org/model", OLD)
    fail(hub, fault, monkeypatch)
    with pytest.raises(HubUnavailable, match=f"cannot get generation_config.json of org/model at commit {OLD} from"):
        repository.find("generation_config.json")
    fail(hub, None, monkeypatch)
    assert repository.read_json("generation_config.json") == {"of": OLD}


@pytest.mark.parametrize(
    "repository", [Repository("org/absent"), Repository("org/model", "c" * 40), Repository("a--b")]
)
def test_a_wrong_name_or_commit_is_the_users_fault(hub, repository):
    with pytest.raises(InputError, match=f"cannot get config.json of {repository.name}"):
        repository.find("config.json")


@pytest.mark.parametrize("fault", ["offline", 503, "broken"])
def test_compiling_reports_a_hub_that_fails(hub, monkeypatch, capsys, fault):
    monkeypatch.setattr("distrl.cli.compiling.sources_without_shape", lambda _: ["org/model"])
    fail(hub, fault, monkeypatch)
    fetch_configs(load_text(""))
    assert "cannot download the config.json of org/model: " in capsys.readouterr().err


def test_a_whole_download_serves_offline(hub, monkeypatch):
    from huggingface_hub import HfApi

    HfApi(endpoint=hub.url).snapshot_download("org/model")
    fail(hub, "offline", monkeypatch)
    plan = pin(plan_on_hub(tokenizer="org/model"))
    assert commits_read(plan) == [OLD, OLD]
    assert Repository("org/model", OLD).find("chat_template.jinja") is None


def test_a_run_keeps_its_commits_and_a_new_run_takes_the_latest(hub):
    first = pin(plan_on_hub())
    hub.main = NEW
    assert commits_read(pin(plan_on_hub())) == [NEW, NEW]
    hub.requests.clear()
    assert pin(plan_on_hub(), first) == pin(first) == first
    assert not hub.requests
    assert commits_read(first) == [OLD, OLD]


def test_a_run_from_before_pinning_keeps_what_the_cache_held(hub):
    assert commits_read(plan_on_hub()) == [OLD, OLD]
    pin(plan_on_hub())
    hub.main = NEW
    assert commits_read(pin(plan_on_hub(), plan_on_hub())) == [OLD, OLD]


@pytest.mark.parametrize("fault", ["offline", 429, 503])
def test_without_the_hub_the_caches_commit_is_pinned(hub, monkeypatch, fault):
    first = pin(plan_on_hub())
    hub.main = NEW
    fail(hub, fault, monkeypatch)
    assert pin(plan_on_hub()) == first


def test_folders_have_no_commit(hub, tmp_path):
    plan = plan_on_hub(source=str(tmp_path), tokenizer=str(tmp_path))
    assert pin(plan) == plan
    assert not hub.requests


@pytest.mark.slow
def test_ranks_that_start_together_download_a_file_once_and_see_it_whole(hub, tmp_path):
    content = hub.commits[OLD]["model.safetensors"] = os.urandom(2**20)
    hub.delay = 1
    program = (
        "import hashlib; from huggingface_hub import hf_hub_download; from distrl.runtime.hub import Repository; "
        f"print(flush=True); input(); path = Repository('org/model', '{OLD}').find('model.safetensors'); "
        "print(hashlib.sha1(path.read_bytes()).hexdigest())"
    )
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache")}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", program], env=env, **pipes) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert {rank.communicate(timeout=120)[0].strip() for rank in ranks} == {hashlib.sha1(content).hexdigest()}
    assert hub.requests.count(("GET", f"/org/model/resolve/{OLD}/model.safetensors")) == 1


def test_a_generator_that_syncs_reads_its_policys_commit_and_its_own_tokenizer():
    plan = plan_on_hub(tokenizer=None)
    ((name, model),) = plan.models.items()
    models = {name: replace(model, revision=OLD), "other": replace(model, source="org/words", revision=NEW)}
    plan = replace(plan, models=models, roles=plan.roles | {"rollout": replace(plan.roles["rollout"], model="other")})
    model = plan.model_of("rollout")
    assert (source_of(model), tokenizer_of(model)) == (Repository("org/model", OLD), Repository("org/words", NEW))
