"""Turns a finished step into its line of metrics.jsonl."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from distrl.compiler.plan.calls import Train
from distrl.compiler.plan.losses import has_policy_gradient
from distrl.runtime.errors import InputError
from distrl.runtime.executor.pending import PendingStep
from distrl.runtime.roles.reports import TrainReport


def collect_metrics(step: PendingStep) -> dict[str, Any]:
    metrics: dict[str, Any] = {"step": step.number, "seconds": step.seconds}
    for summary in step.summaries:
        # A report's name can prefix both a generator's metrics and a reward's parts, which the user names.
        metrics |= {f"{key}#2" if key in metrics else key: value for key, value in summary.get().items()}
    returned, tokens = {}, 0
    for call, prefix, trained in step.trained:
        reports = [report for report in trained.get() if report]
        returned[id(trained)] = training = _training_metrics(call, reports)
        metrics |= {f"{prefix}/{name}": value for name, value in training.items()}
        tokens = max(tokens, reports[0].tokens)
    for name, future in step.reported:
        values = returned.get(id(future)) or _worker_metrics(name, future.get())
        metrics |= {f"{name}/{key}" if key != "" else name: value for key, value in values.items()}
    metrics |= step.constants
    if step.trained:
        metrics |= {"tokens": tokens, "tokens_per_second": tokens / step.seconds}
    seconds = _seconds_by_call(step)
    if step.learning:
        seconds["seconds/waiting"] = max(
            0.0, step.seconds - sum(seconds.get(f"seconds/{it}", 0) for it in step.learning)
        )
    if step.evaluation_seconds is not None:
        seconds["seconds/evaluation"] = step.evaluation_seconds
    return metrics | seconds


def _training_metrics(call: Train, reports: list[TrainReport]) -> dict[str, float | None]:
    # Rows without signal are skipped, so perhaps no rank has logged these.
    clips = has_policy_gradient(call.loss)
    totals: dict[str, float] = defaultdict(float, loss=0.0, **({"clip_fraction": 0.0} if clips else {}))
    for report in reports:
        for name, share in report.shares.items():
            totals[name] += share
    first = reports[0]
    metrics = {**totals, "grad_norm": fmean(first.norms) if first.norms else None, "lr": first.lr, **first.balance}
    return metrics | ({"overflows": first.overflows} if first.overflows else {})


def _worker_metrics(name: str, result: Any) -> dict[str, float]:
    """`broadcast` and `scatter` give one result for each rank, which are averaged."""
    found = defaultdict(list)
    for each in result if isinstance(result, list) else [result]:
        try:
            for key, value in each.items():
                found[key].append(float(value))
        except (AttributeError, TypeError, ValueError, RuntimeError):
            kind = "this" if isinstance(each, Mapping) else f"a {type(each).__name__}"
            raise InputError(f"`report({name} = ..)` needs a dict of numbers, but got {kind}: {each!r:.200}") from None
    return {key: fmean(values) for key, values in found.items()}


def _seconds_by_call(step: PendingStep) -> dict[str, float]:
    """A call's time is that of its slowest process. A refill adds to it."""
    busy: dict[str, dict[tuple[str, int], float]] = defaultdict(lambda: defaultdict(float))
    for call, future in step.timed:
        for timing in future.timings:
            busy[call][timing.host, timing.pid] += timing.end - timing.start
    return {f"seconds/{call}": max(by_process.values()) for call, by_process in busy.items()}
