"""Takes a sweep through its points, from where it stopped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from hashlib import sha256

from distrl.cli.sweeping.folder import SweepError, SweepFolder, key_of
from distrl.cli.sweeping.launcher import Launcher, estimated, for_timing
from distrl.cli.sweeping.points import Point, Result, describe
from distrl.compiler.driver import Compiled
from distrl.compiler.plan.changes import changes_between
from distrl.compiler.plan.file import PlanFileError, plan_to_json, read_plan
from distrl.compiler.plan.plan import FORMAT_VERSION

_THIS_FORMAT = f"{FORMAT_VERSION}-"


@dataclass(frozen=True)
class Prepared:
    point: Point
    compiled: Compiled
    digest: str | None  # of all that decides the point's run; None if the compiler refused it


def prepare(point: Point, compiled: Compiled) -> Prepared:
    if compiled.plan is None or compiled.draft is None:
        return Prepared(point, compiled, None)
    open_keys = sorted((name, sorted(keys)) for name, keys in compiled.open_keys.items())
    digest = sha256(f"{plan_to_json(compiled.draft)}{open_keys}".encode()).hexdigest()[:12]
    return Prepared(point, compiled, _THIS_FORMAT + digest)


def check_unchanged(prepared: Prepared, folder: SweepFolder) -> None:
    """A digest of another format of plans says nothing, so such a result is judged by the plan that ran."""
    key, plan = key_of(prepared.point.settings), prepared.compiled.plan
    earlier = folder.launched.get(key)
    if earlier is None or earlier.digest == prepared.digest:
        return
    if plan and not str(earlier.digest).startswith(_THIS_FORMAT):
        try:
            ran = read_plan(folder.path / str(earlier.folder) / "plan.json")
        except PlanFileError:  # it failed before its first step, so it runs again
            del folder.launched[key]
            return
        if not changes_between(ran, for_timing(plan)):
            folder.launched[key] = replace(earlier, digest=prepared.digest)
            return
    raise SweepError(
        f"{folder.path} holds a result for {describe(prepared.point.settings)}, but the spec has changed since. "
        "Choose another --out, or delete that folder."
    )


def results_of(
    points: list[Prepared], folder: SweepFolder, launcher: Launcher | None, starting: Callable[[Point], None]
) -> Iterator[tuple[Point, Result]]:
    """Without a launcher, the cost model gives the figures."""
    ended: dict[tuple[int, ...], str] = {}  # why each place that is not `ok` ends its series
    for prepared in points:
        point, digest = prepared.point, prepared.digest
        result = folder.launched.get(key_of(point.settings))
        cause = next((ended[place] for place in point.after if place in ended), None)
        if result is None:
            result = estimated(point.settings, prepared.compiled)
            if cause:
                result = Result(
                    settings=point.settings,
                    status="skipped",
                    reason=cause,
                    parameters=result.parameters,
                    estimate=result.estimate,
                )
            elif launcher and digest:
                starting(point)
                name = sha256(key_of(point.settings).encode()).hexdigest()[:8]
                result = launcher.measure(point.settings, prepared.compiled, folder.path / "points" / name)
                result = replace(result, digest=digest, folder=f"points/{name}")
                folder.launched[key_of(point.settings)] = result
        if result.status != "ok":
            ended[point.place] = cause or f"its series ended at {describe(point.settings)}"
        yield point, result
