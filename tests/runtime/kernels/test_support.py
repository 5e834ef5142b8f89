"""A node that lacks what the plan's kernels need."""

import io
from unittest.mock import patch

import pytest
import torch

from distrl.runtime.kernels import support
from distrl.runtime.kernels.operator import OPERATORS
from tests.gpu.plans import run_here
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_results, lines_of, plan_of


@pytest.mark.parametrize(
    ("capability", "missing", "lacked"),
    [
        ((9, 0), None, set()),
        ((9, 0), "find_spec", {"fused"}),
        ((9, 0), "which", {"fused"}),
        ((9, 0), "headers", {"fused"}),
        ((7, 5), None, {"fused", "varlen_attention"}),
    ],
)
def test_what_a_node_lacks(monkeypatch, tmp_path, capability, missing, lacked):
    (tmp_path / ("other.h" if missing == "headers" else "Python.h")).touch()
    monkeypatch.setattr(support.sysconfig, "get_path", lambda _: tmp_path)
    for name in ("find_spec", "which"):
        monkeypatch.setattr(support, name, lambda _, name=name: name != missing)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert support.lacking(torch.device("cuda")).keys() == lacked


def without_triton(plan, folder):
    with (
        patch.object(support, "lacking", lambda _: {"fused": "a compiler"}),
        patch.object(OPERATORS["heads_forward"], "dispatched", None),
        patch("sys.__stdout__", printed := io.StringIO()),
    ):
        run_here(plan, folder)
    return printed.getvalue()


@pytest.mark.slow
def test_the_run_warns_and_gives_the_same_numbers(task, tmp_path):
    plan = plan_of(task, "main.device=h100", "tiny.dtype=fp32", "experiment.steps=1")
    (printed,) = run_ranks(1, without_triton, plan, tmp_path / "plain", simulated=True)
    run_ranks(1, run_here, plan, tmp_path / "fused", simulated=True)
    assert "`actor` will be slower and need more memory than planned: `fused` needs a compiler" in printed
    assert_same_results(lines_of(tmp_path / "plain"), lines_of(tmp_path / "fused"), 1e-3)
