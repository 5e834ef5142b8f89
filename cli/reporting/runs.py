"""Reads run folders into what the page shows."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from distrl.cli.reporting.lines import Line, finite, read_lines
from distrl.cli.reporting.samples import Samples, Score
from distrl.cli.reporting.secrecy import learn_secrets, safe
from distrl.cli.reporting.settings import list_settings
from distrl.compiler.plan.calls import Report
from distrl.compiler.plan.file import PlanFileError, read_plan
from distrl.compiler.plan.plan import Plan
from distrl.runtime.errors import InputError

# The executor's module of these names imports torch.
_METRICS, _SAMPLES, _PLAN = "metrics.jsonl", "samples.jsonl", "plan.json"


class _Metrics(Line):
    model_config = ConfigDict(extra="allow")


@dataclass
class Run:
    name: str
    folder: Path
    plan: Plan | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def sample_bytes(self) -> int:
        return path.stat().st_size if (path := self.folder / _SAMPLES).exists() else 0

    def read(self, samples: Samples) -> dict[str, Any]:
        def warn(message: str) -> None:
            self.warnings.append(safe(message))

        plan, metrics, scores = self.plan, self.folder / _METRICS, self.folder / _SAMPLES
        curves = _curves(read_lines(metrics, _Metrics, warn) if metrics.exists() else ())
        return {
            "name": self.name,
            "step": max((steps[-1] for _, steps, _ in curves), default=0),
            "steps": plan and plan.experiment.steps,
            "reports": [call.name for call in plan.calls if isinstance(call, Report)] if plan else [],
            "settings": list_settings(plan) if plan else [],
            "curves": curves,
            **samples.read(read_lines(scores, Score, warn) if scores.exists() else ()),
            "warnings": self.warnings,
        }


def open_runs(paths: list[Path]) -> list[Run]:
    """Each is named by the part of its path that tells it from the others."""
    folders = {Path(os.path.abspath(folder)): folder for folder in map(_folder, paths)}
    common = os.path.commonpath([path.parent for path in folders])
    runs = [Run(str(path.relative_to(common)), folder) for path, folder in folders.items()]
    for run in runs:
        try:
            run.plan = read_plan(run.folder / _PLAN) if (run.folder / _PLAN).exists() else None
        except PlanFileError as error:
            run.warnings.append(safe(f"the settings are left out: {error}"))
    learn_secrets([run.plan for run in runs if run.plan])
    return runs


def _folder(path: Path) -> Path:
    folder = path.parent if path.name == _METRICS else path
    # A run that has not ended its first step has only run.json.
    if (folder / _METRICS).exists() or (folder / "run.json").exists():
        return folder
    if (folder / "sweep.json").exists():
        raise InputError(f"{path} is a sweep. Name its runs: {path / 'points'}/*")
    raise InputError(f"{path} is not a run's folder: it {f'has no {_METRICS}' if path.exists() else 'does not exist'}")


def _curves(lines: Iterable[_Metrics]) -> list[tuple[str, list[int], list[float]]]:
    curves: dict[str, dict[int, float]] = {}
    for line in lines:
        for name, value in (line.model_extra or {}).items():
            if (number := finite(value)) is not None:
                curves.setdefault(name, {})[line.step] = number
    return [(name, sorted(curve), [curve[step] for step in sorted(curve)]) for name, curve in curves.items()]
