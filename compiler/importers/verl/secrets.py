"""Keeps the keys and passwords of a script, and of its environment, out of the spec and the report."""

from collections.abc import Mapping

from distrl.compiler.plan.secret_patterns import masked, secrets_in

_SHORTEST = 6  # a shorter value would be found in text that has nothing to do with it


class Secrets:
    def __init__(self, variables: Mapping[str, list[str]]) -> None:
        held = {value: name for name, values in variables.items() for value in values if secrets_in(value, name)}
        self._variables = {value: name for value, name in held.items() if name.isidentifier()}
        self._known = {secret for value, name in held.items() for secret in secrets_in(value, name)}

    def replaced(self, key: str, text: str) -> tuple[str, list[str]]:
        """The value of a key with `${env:NAME}` in place of each secret, and the variables that it then needs."""
        needed = []
        for value in sorted(self._variables, key=len, reverse=True):
            if len(value) >= _SHORTEST and value in text:
                needed.append(self._variables[value])
                text = text.replace(value, f"${{env:{needed[-1]}}}")
        if found := secrets_in(text, key):
            self._known.update(found)
            return f"${{env:{key.upper()}}}", [key.upper()]
        return text, needed

    def masked(self, text: str, key: str = "") -> str:
        return "***" if secrets_in(text, key) == [text] else masked(text, self._known)
