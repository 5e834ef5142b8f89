"""Finds the steps in which a role had no gradient, and words what the console says of them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from distrl.compiler.plan.plan import Plan


class NoGradient:
    def __init__(self, plan: Plan) -> None:
        self._roles = set(plan.model_roles)
        self._counts: Counter[str] = Counter()

    def roles(self, metrics: Mapping[str, Any]) -> list[str]:
        """A `report` may log the same norm again under its own name."""
        zero = [key.removesuffix("/grad_norm") for key, it in metrics.items() if key.endswith("/grad_norm") and it == 0]
        return [name for name in zero if name.partition("#")[0] in self._roles]

    def warnings(self, metrics: Mapping[str, Any]) -> list[str]:
        """For each step in turn. It speaks of a role's 1st, 10th, 100th.. such step."""
        warnings = []
        for role in self.roles(metrics):
            self._counts[role] += 1
            if (count := self._counts[role]) == 10 ** (len(str(count)) - 1):
                cause = ": every group's rewards were equal" if metrics.get(f"{role}/no_signal") == 1 else ""
                tally = f" ({count} such steps since this start)" if count > 1 else ""
                warnings.append(f"`{role}` had no gradient in step {metrics['step']}{cause}{tally}")
        return warnings
