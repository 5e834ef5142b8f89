"""What a run needs of any launcher: time to stop, and its secrets."""

import math

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.secrets import variables_of

_SAVE_SECONDS = 300
# A lagged run has two steps under way, and the estimate may be short.
_STEPS_TO_STOP = 3


def grace_seconds(plan: Plan) -> int:
    """From the signal until the run has ended its step and saved, in whole minutes."""
    step = plan.estimate.step_seconds if plan.estimate else 0
    return _SAVE_SECONDS + 60 * math.floor(_STEPS_TO_STOP * step / 60)


def variable_checks(plan: Plan) -> list[str]:
    """Shell lines. They never expand the value, which `bash -x` would print."""
    return [
        f'[[ -v {name} ]] || {{ echo "error: the plan takes {name} from the environment: export it" >&2; exit 1; }}'
        for name in variables_of(plan)
    ]
