from pathlib import Path

import pytest

from distrl.compiler.plan.devices import DEVICES, UNKNOWN_GPU
from distrl.dsl.load import load, load_text, overridden
from distrl.dsl.schema import blocks

SPECS = Path(__file__).parents[2] / "specs"
ROLE = "model m { }\npool p { }\nrole a: policy {\n  model = m, pool = p, optimizer { lr = 1e-5 }\n  %s\n}\n"


def codes(spec):
    return [found.code for found in spec.diagnostics]


def from_memory(files, overrides=()):
    def read(path):
        if str(path) not in files:
            raise FileNotFoundError(2, "No such file or directory")
        return files[str(path)]

    return load(Path(next(iter(files))), overrides, read)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("nodes", "16 / 2", 8),
        ("nodes", "2 + 3 * 4 - -1", 15),
        ("nodes", "(2 + 3) * 4", 20),
        ("nodes", "20 - 4 - 3", 13),
        ("nodes", "7% * 100", 7),
        ("nodes", "1e3", 1000),
        ("nodes", "1_024", 1024),
        ("nodes", "1TiB / 128GiB", 8),
        ("cpus_per_device", "50%", 0.5),
        ("memory", "80GiB - 2 * 1GB", 80 * 2**30 - 2 * 10**9),
        ("memory", "90% * 10GB", 9 * 10**9),
        ("speeds.network_bandwidth", "400Gbps", 50e9),
        ("speeds.node_bandwidth", "300GBps", 300e9),
        ("speeds.network_latency", "20ms", 0.02),
        ("speeds.flops", "312TFLOPS", 312e12),
        ("devices_per_node", "[8, 2 * 2,]", (8, 4)),
    ],
)
def test_values(key, text, value):
    found = load_text("pool p { }", [f"p.{key}={text}"]).pools["p"]
    for word in key.split("."):
        found = getattr(found, word)
    assert found == value
    assert type(found) is type(value)


def test_the_devices_are_those_that_the_compiler_knows():
    assert set(blocks.DEVICES) == set(DEVICES) - {UNKNOWN_GPU.name}


def test_a_parameter_can_hold_any_value_and_wins_over_a_built_in():
    text = "param auto = 4\nparam where = p[0:auto] + p\nparam which = m\n" + ROLE % "parallel { tp = auto }"
    role = load_text(text, ["a.pool=where", "a.model=which"]).roles["a"]
    assert (role.parallel.tp, role.model) == (4, "m")
    assert [part[:3] for part in role.pool] == [("p", 0, 4), ("p", None, None)]


@pytest.mark.parametrize(
    ("entry", "code", "named"),
    [
        ("micro_bach = 2", "unknown-key", "`micro_batch`"),
        ("ppo_mini_batch_size = 2", "unknown-key", "updates"),
        ("per_device_train_batch_size = 2", "unknown-key", "`micro_batch`"),
        ("tp = 2", "unknown-key", "parallel { tp"),
        ("max_new_tokens = 2", "unknown-key", "`generator`"),
        ("micro_batch = 2, micro_batch = 4", "repeated-key", "micro_batch"),
        ("optimizer { lr = 1 }", "repeated-key", "optimizer"),
        ("micro_batch = 2, micro_tokens = 4", "conflicting-keys", "micro_tokens"),
        ("micro_batch = 15 / 2", "wrong-value", "7.5"),
        ("micro_batch = true", "wrong-value", "whole number"),
        ("micro_batch = 1 / 0", "bad-arithmetic", "zero"),
        ("micro_batch = 0", "out-of-range", "from 1"),
        ("micro_batch = rows", "unknown-name", "param rows"),
        ("micro_batch { }", "wrong-value", "not a block"),
        ("parallel = 2", "wrong-value", "is a block"),
        ('recompute = "full"', "wrong-value", "write `full`"),
        ("offload = activations", "wrong-value", "[activations]"),
        ("offload = [activation]", "unknown-choice", "`activations`"),
        ("lora { }", "missing-key", "`rank`"),
        ("lora { rnak = 2 }", "unknown-key", "`rank`"),
        ("edge { pool = m }", "unknown-name", "is a model"),
        ("edge { pool = p + q }", "unknown-name", "no pool `q`"),
    ],
)
def test_a_mistake_in_a_block_is_one_diagnostic(entry, code, named):
    [found] = load_text(ROLE % entry).diagnostics
    assert (found.code, found.span.line) == (code, 5)
    assert named in f"{found.message} {found.help}"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("experiment e { }", "missing-key"),
        ("experiment e { steps = 1 }\nexperiment f { steps = 1 }", "declared-twice"),
        ("pool p { nodes = 3, devices_per_node = [8, 4] }", "conflicting-keys"),
        ("data d: prompts { batch = 1, max_tokens = 8 }", "missing-key"),
        ('data d: random { path = "a", batch = 1, max_tokens = 8 }', "conflicting-keys"),
        ("data d: random { batch = all, max_tokens = 8 }", "conflicting-keys"),
        ("role r: reward { }", "missing-key"),
        ('role r: reward { function = "a.py" }', "wrong-value"),
        ('role r: reward { function = "a.py:f", rule = regex }', "conflicting-keys"),
        ('model m { }\nrole r: reward { function = "a.py:f", model = m }', "conflicting-keys"),
        ("role r: reward { rule = regex }", "missing-key"),
        ('role r: reward { rule = regex, args { pattern = "(" } }', "wrong-value"),
        ('role r: reward { rule = exact_match, args { pattern = "a" } }', "unknown-key"),
        ('pool p { }\nrole w: worker { class = "a.py:A", pool = p, method f { } }', "missing-key"),
        ("param a = b\nparam b = a + 1\npool p { nodes = a }\npool q { nodes = b }", "circular-parameter"),
    ],
)
def test_rules_between_keys(text, code):
    assert codes(load_text(text)) == [code]


def test_a_broken_block_causes_no_error_in_those_that_name_it():
    spec = load_text((ROLE % "").replace("pool p { }", "pool p { nodes = 0 }"))
    assert codes(spec) == ["out-of-range"]
    assert "p" not in spec.pools
    assert "a" in spec.roles


@pytest.mark.parametrize(
    ("text", "warmup"), [("10", 10), ("5%", 0.05), ("10% * 10", 1), ("10 / 20", None), ("100%", None)]
)
def test_a_warm_up_is_steps_or_a_share_and_never_either(text, warmup):
    spec = load_text(ROLE % "", [f"a.optimizer.warmup={text}"])
    assert (spec.roles["a"].optimizer.warmup if spec.ok else None) == warmup


@pytest.mark.parametrize(
    ("offload", "found"), [("[optimizer]", ["conflicting-keys"]), ("[activations]", []), ("auto", [])]
)
def test_muons_state_stays_on_the_device(offload, found):
    assert codes(load_text(ROLE % f"offload = {offload}", ["a.optimizer.kind=muon"])) == found


def test_a_marked_block_shows_its_overrides():
    spec = load_text(ROLE % "parallel { tp = 2 }", ["a.parallel.tp=4"])
    assert [label.span.text for label in spec.mark("a.parallel")] == ["parallel", "a.parallel.tp=4"]


def test_a_misspelt_key_is_read_as_meant():
    assert load_text(ROLE % "paralel { tp = 2 }").roles["a"].parallel.tp == 2


def test_imports_join_once_and_paths_follow_their_file():
    spec = from_memory(
        {
            "/x/spec.dsl": 'import "lib/a.dsl"\nimport "lib/b.dsl"\ndata d: prompts { path = [file, "own.csv"], '
            "batch = rows, max_tokens = 8 }",
            "/x/lib/a.dsl": 'import "b.dsl"\nimport "../spec.dsl"\nparam file = "rows.csv"',
            "/x/lib/b.dsl": "param rows = 4",
        }
    )
    assert spec.diagnostics == []
    assert spec.data["d"].path == ("/x/lib/rows.csv", "/x/own.csv")


def test_a_missing_import_is_the_only_error():
    text = 'import "gone.dsl"\nrole g: generator { model = m, pool = p, max_new_tokens = n * 2 }'
    assert codes(from_memory({"spec.dsl": text}, ["m.layers=2"])) == ["unreadable-file"]


def test_imports_end_at_their_depth_limit():
    assert codes(from_memory({f"{n}.dsl": f'import "{n + 1}.dsl"' for n in range(20)})) == ["over-limit"]


def test_every_contributing_place_is_marked():
    files = {
        "spec.dsl": 'import "a.dsl"\npool p { nodes = devices / 8 }',
        "a.dsl": "param n = 2\nparam devices = n * 6",
    }
    [found] = from_memory(files, ["n=3"]).diagnostics
    places = [(span.source.name, span.text) for span, _ in found.labels]
    assert places == [("spec.dsl", "devices / 8"), ("a.dsl", "param devices = n * 6"), ("--set", "n=3")]


def test_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = ["nodes=3", "nodes=1", "actor.parallel.cp=nodes * 2", "actor.lora.rank=8", "health.every=5"]
    texts = ["train.path=my data/a#1.csv", "qwen7b.source=org/7b-v1.5", "judge.args.p=[0-9]+", "judge.args.k=3"]
    spec = load(SPECS / "grpo_7b.dsl", [*settings, *texts, "experiment.seed=4", "actor.env.FLAG=True"])
    assert spec.diagnostics == []
    actor = spec.roles["actor"]
    assert (spec.pools["main"].nodes, actor.parallel.cp, actor.parallel.tp, actor.lora.rank) == (1, 2, 2, 8)
    assert (spec.health.every, spec.experiment.seed, actor.env) == (5, 4, {"FLAG": "True"})
    assert spec.data["train"].path == (str(tmp_path / "my data/a#1.csv"),)
    assert spec.models["qwen7b"].source == "org/7b-v1.5"
    assert spec.roles["judge"].args == {"p": "[0-9]+", "k": 3}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("nodes", "KEY=VALUE"),
        ("node=2", "`nodes`"),
        ("nodes=", "a value"),
        ("tp=2", "`actor.parallel.tp`"),
        ("actr.micro_batch=2", "`actor`"),
        ("actor.paralel.tp=2", "`parallel`"),
        ("actor.parallel=2", "is a block"),
        ("actor.micro_batch.x=2", "no keys"),
        ("trainer.nnodes=2", "`nodes` in a pool"),
        ("actor.optimizer.lr=0,5", "decimal comma"),
        ("judge.args.flag=True", "`true`"),
    ],
)
def test_a_bad_override_is_marked_in_the_override(setting, named):
    [found] = load(SPECS / "grpo_7b.dsl", [setting]).diagnostics
    assert found.span.source.name == "--set"
    assert named in f"{found.message} {found.help}"


def test_a_sweeps_points_are_overrides():
    spec = load(SPECS / "gpt_scaling.dsl")
    layouts, offload, layers = spec.sweep
    assert (layouts.values[1], offload.values, layers.grows) == ((4, 2, 1), (([],), (["activations"],)), True)
    point = overridden(spec, [*layouts.points[2], *offload.points[1], *layers.points[2]])
    student = point.roles["student"]
    assert (student.parallel.dp, student.parallel.pp, student.offload) == (2, 4, ("activations",))
    assert (point.models["gpt"].layers, spec.models["gpt"].layers) == (16, 4)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  ", "\t"),
        lambda text: text.replace(" = ", "\u00a0=\u00a0"),
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", " # \u201cgr\u00f6\u00dfe\u201d \u6a21\u578b {\n"),
        lambda text: text.replace(" {\n", "\n{\n"),
        lambda text: text.replace("\n  ", "\n"),
        lambda text: "  " + text.replace("\nrole", "\n    role"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, save):
    def meaning(folder):
        spec = load(folder / "grpo_7b.dsl")
        assert spec.diagnostics == []
        actor = spec.roles["actor"].model_dump(exclude={"pool"})
        return spec.experiment, spec.models, spec.pools, spec.data, actor, len(spec.pipeline.statements)

    for name in ("grpo_7b.dsl", "models.dsl"):
        (tmp_path / name).write_bytes(save((SPECS / name).read_text()).encode())
    assert meaning(tmp_path) == meaning(SPECS)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "a.dsl").write_text("# gr\u00f6\u00dfe\n", encoding=encoding)
    [found] = load(tmp_path / "a.dsl").diagnostics
    assert "UTF-8" in found.message
