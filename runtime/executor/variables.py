"""Gives a plan's `${env:NAME}` references their values, from the environment that the run was started in."""

import os

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.secret_patterns import REFERENCE, secrets_in
from distrl.compiler.plan.secrets import Held, filled, open_values
from distrl.runtime import redaction
from distrl.runtime.errors import InputError


def revealed(plan: Plan) -> Plan:
    """The plan for workers. It holds secrets, so it is never written or shown."""
    written = (value.value if isinstance(value, Held) else value for value, _ in open_values(plan))
    names = dict.fromkeys(name for value in written for name in REFERENCE.findall(str(value)))
    if missing := [name for name in names if name not in os.environ]:
        raise InputError(
            f"the plan takes {', '.join(missing)} from the environment, but {'they are' if missing[1:] else 'it is'} "
            f"not set. Set {'each' if missing[1:] else 'it'} where the run starts: export {missing[0]}=..."
        )
    result = filled(plan, os.environ)
    redaction.remember(os.environ[name] for name in names if not os.path.isabs(os.environ[name]))
    redaction.remember(secret for value, key in open_values(result) for secret in secrets_in(str(value), key))
    return result
