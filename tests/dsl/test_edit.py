import pytest

from distrl.dsl.checks import CONFLICTING_KEYS
from distrl.dsl.edit import apply_edits, set_keys
from distrl.dsl.load import load_text
from distrl.dsl.review import reviewed


def review(text):
    spec = load_text(text)
    return reviewed(spec, spec.diagnostics, lambda changed: changed.diagnostics)


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("pool p { nodes = 1 }  # one", {"p.nodes": 2}, "pool p { nodes = 2 }  # one"),
        ("pool p {}", {"p.nodes": 2, "p.device": "cpu"}, "pool p { nodes = 2, device = cpu }"),
        ("pool p { nodes = 1, }", {"p.devices_per_node": (8, 4)}, "pool p { nodes = 1, devices_per_node = [8, 4] }"),
        (
            "role a: policy {\r\n\tmodel = m # why\r\n}\r\n",
            {"a.parallel.tp": 2, "a.parallel.pp": 4, "a.distributed_optimizer": True},
            "role a: policy {\r\n\tmodel = m # why\r\n\tparallel { tp = 2, pp = 4 }\r\n"
            "\tdistributed_optimizer = true\r\n}\r\n",
        ),
        (
            "role a: policy { parallel { tp = auto } }",
            {"a.parallel.tp": 2, "a.parallel.pp": 4, "a.micro_batch": 1},
            "role a: policy { parallel { tp = 2, pp = 4 }, micro_batch = 1 }",
        ),
        ("param n = 1\npool p { nodes = n }", {"p.nodes": 2}, "param n = 2\npool p { nodes = n }"),
        (
            "param n = 1\npool p { nodes = n }\ncluster { nodes = n }",
            {"p.nodes": 2},
            "param n = 1\npool p { nodes = 2 }\ncluster { nodes = n }",
        ),
    ],
)
def test_setting_keys_changes_nothing_else(before, values, after):
    spec = load_text(before)
    assert apply_edits(set_keys(spec, values).edits) == {spec.source: after}


def test_a_fix_that_compiles_is_offered():
    [found] = review("pool p { cpus_per_device = 2,5 }")
    assert list(apply_edits(found.fix.edits).values()) == ["pool p { cpus_per_device = 2.5 }"]


def test_a_fix_that_brings_another_error_is_not():
    assert load_text("pool p { nodes = 2,5 }").diagnostics[0].fix is not None
    assert review("pool p { nodes = 2,5 }")[0].fix is None


def test_a_fix_that_leaves_its_diagnostic_is_not():
    def check(spec):
        return [CONFLICTING_KEYS("always", spec.span("p.nodes"), fix=set_keys(spec, {"p.nodes": 2}))]

    spec = load_text("pool p { nodes = 1 }")
    assert reviewed(spec, check(spec), check)[0].fix is None


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("param a = 1\nparam b = 1", ["a", "b"]),
        ("param a = 1  # distrl: allow unused-parameter (kept for later)\nparam b = 1", ["b"]),
        ("param a = 1\n# distrl: allow bad-allow, unused-parameter\n# why\nparam b = 1", ["a"]),
        ("# distrl: allow-file unused-parameter\nparam a = 1\nparam b = 1", []),
        ('param a = "# distrl: allow-file unused-parameter"', ["a"]),
    ],
)
def test_a_comment_silences_a_warning(text, left):
    assert [found.span.text for found in review(f"{text}\nexperiment e {{ steps = 1 }}")] == left


def test_an_error_cannot_be_silenced():
    found = review("pool p { nodes = 0 }  # distrl: allow out-of-range")
    assert [item.code for item in found] == ["out-of-range", "bad-allow"]


def test_a_flood_of_diagnostics_is_cut_short_and_says_so():
    found = review("".join(f"pool p{number} {{ nodes = 0 }}\n" for number in range(500)))
    assert len(found) == 100
    assert "first 100" in found[-1].notes[-1]
