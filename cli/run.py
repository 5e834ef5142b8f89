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
    overrides: SetOption = None,
) -> None:
    """Run a spec, or resume it if its folder holds a checkpoint."""
    require_run_extra("run")
    runnable = Runnable(spec, overrides or [])
    plan = runnable.plan

    from distrl.cli.run_view import RunView
    from distrl.runtime.errors import RunError
    from distrl.runtime.executor.folder import RunFolder
    from distrl.runtime.executor.stopping import StopRequest
    from distrl.runtime.files import new_ray_logs

    folder = RunFolder(out or Path("runs") / plan.experiment.name)
    view = RunView(plan)
    stop = StopRequest(view)
    try:
        with stop, folder, view:
            view.status("starting Ray" if address is None else f"connecting to {address}")
            from distrl.runtime.executor.session import Session

            with Session(new_ray_logs(folder.logs), address) as session:
                result = session.run_in(runnable.bound(session), folder, view, stop, trace=trace)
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
