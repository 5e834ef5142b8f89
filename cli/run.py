"""`distrl run`."""

from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.running import Runnable, fail, require_run_extra
from distrl.cli.specs import AddressOption, SetOption


def command(
    spec: Annotated[Path, typer.Argument(help="A spec, or a plan.json from `distrl compile --out`.")] = Path(
        "spec.dsl"
    ),
    out: Annotated[
        Path | None, typer.Option(help="The run's folder.", metavar="DIR", show_default="runs/EXPERIMENT")
    ] = None,
    address: AddressOption = None,
    trace: Annotated[bool, typer.Option("--trace", help="Write a Perfetto timeline to DIR/trace.json.")] = False,
    profile: Annotated[
        int | None, typer.Option(help="Trace, and add torch's profile of this step.", metavar="STEP", min=1)
    ] = None,
    origin: Annotated[
        Path | None, typer.Option("--from", help="Branch from a checkpoint of the run in this folder.", metavar="RUN")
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
    from distrl.runtime.executor.folder import RunFolder
    from distrl.runtime.executor.stopping import StopRequest
    from distrl.runtime.files import new_ray_logs

    folder = RunFolder(out or Path("runs") / plan.experiment.name)
    view = RunView(plan)
    stop = StopRequest(view)
    branch = Branch(origin, at) if origin else None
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
        fail(str(error), logs=folder.logs)
    except OSError as error:
        fail(f"{error.strerror or error}: {error.filename or folder.path}")
    except KeyboardInterrupt:
        view.interrupted()
        raise typer.Exit(128 + (stop.signal or 2)) from None
    view.finished(result, folder.path)
    if stop.signal and result.step < result.last_step:
        raise typer.Exit(128 + stop.signal)
