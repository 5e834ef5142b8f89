"""Compiles specs and reads what their runs wrote."""

import json
from pathlib import Path

import pytest

from distrl.compiler.driver import compile_spec

ROOT = Path(__file__).parents[2]
SPECS = ROOT / "specs"


def plan_of(spec, *overrides, text=None):
    compiled = compile_spec(Path(spec), overrides, text=text)
    assert compiled.plan, [diagnostic.message for diagnostic in compiled.diagnostics]
    return compiled.plan


def lines_of(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(folder) / name).read_bytes().splitlines()]


def results(lines):
    """The metrics that no layout, restart or resume may change: all but the times."""
    return [{key: value for key, value in line.items() if "second" not in key} for line in lines]


def assert_same_results(lines, expected, tolerance=1e-4):
    assert [line["step"] for line in lines] == [line["step"] for line in expected]
    for line, wanted in zip(results(lines), results(expected), strict=True):
        assert line == pytest.approx(wanted, rel=tolerance, abs=tolerance / 50), f"{line} is not {wanted}"
