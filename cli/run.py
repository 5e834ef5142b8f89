"""`distrl run`."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.running import Runnable, fail, require_run_extra
from distrl.cli.specs import AddressOption, SetOption
from distrl.compiler.plan.runs import is_remote


def command(
    spec: Annotated[Path, typer.Argument(help="A spec, or a plan.json from `distrl compile --out`.")] = Path(
        "spec.dsl"
    ),
    out: Annotated[
        str | None,
        typer.Option(
            help="The run's folder, or a URL such as s3://bucket/run.", metavar="DIR", show_default="runs/EXPERIMENT"
        ),
    ] = None,
    address: AddressOption = None,
    trace: Annotated[bool, typer.Option("--trace", help="Write a Perfetto timeline to DIR/trace.json.")] = False,
    profile: Annotated[
        int | None, typer.Option(help="Trace, and add torch's profile of this step.", metavar="STEP", min=1)
    ] = None,
    origin: Annotated[
        str | None, typer.Option("--from", help="Branch from a checkpoint of the run in this folder.", metavar="RUN")
    ] = None,
    at: Annotated[
        int | None, typer.Option(help="The step to branch from.", metavar="STEP", show_default="the newest")
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Run a spec, or resume it if its folder holds a checkpoint."""
    if at is not None and origin is None:
        raise typer.BadParameter("it needs `--from`, the run to branch from", param_hint="--at")
    require_run_extra("run")
    runnable = Runnable(spec, overrides or [])
    plan = runnable.plan

    from distrl.cli.run_view import RunView
    from distrl.runtime.errors import RunError
    from distrl.runtime.executor.branching import Branch
    from distrl.runtime.executor.bucket import run_folder
    from distrl.runtime.executor.stopping import StopRequest
    from distrl.runtime.files import new_ray_logs, shown

    view, out = RunView(plan), out or f"runs/{plan.experiment.name}"
    stop = StopRequest(view)
    branch = Branch.at(origin, at) if origin else None
    try:
        folder = run_folder(out, view.warn)
    except RunError as error:
        fail(str(error))
    try:
        if branch:
            branch.require_apart(folder.path)
        with stop, folder, view:
            borrowed = branch.start(folder, plan, view) if branch else None
            view.status("starting Ray" if address is None else f"connecting to {address}")
            from distrl.runtime.executor.session import Session

            with Session(new_ray_logs(folder.logs), address) as session:
                plan = runnable.bound(session)
                files = runnable.spec_files()
                result = session.run_in(
                    plan, folder, view, stop, trace=trace, profiled_step=profile, spec=files, origin=borrowed
                )
    except RunError as error:
        fail(folder.told(str(error)), logs=folder.logs)
    except OSError as error:
        fail(f"{error.strerror or error}: {error.filename or folder.path}")
    except KeyboardInterrupt:
        view.interrupted()
        raise typer.Exit(128 + (stop.signal or 2)) from None
    view.finished(result, out.rstrip("/") if is_remote(out) else str(shown(folder.path)))
    if stop.signal and result.step < result.last_step:
        raise typer.Exit(128 + stop.signal)
