"""A report is made to be passed on, so it hides secrets that the run's own files may hold."""

import os

from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.secret_patterns import has_secret_form, is_secret_name, masked, secrets_in
from distrl.compiler.plan.secrets import Held, open_values, variables_of
from distrl.runtime.redaction import known, redacted, remember

# A secret that is known by its form has one of these signs, or is one long word.
_SIGNS = ("@", "Bearer ", "PRIVATE KEY")
_SHORTEST_KEY = 20


def learn_secrets(plans: list[Plan]) -> None:
    """Those of the environment, of the variables that the plans name, and those that an old plan wrote out."""
    remember(known())
    for plan in plans:
        remember(os.environ.get(name, "") for name in variables_of(plan))
        for value, key in open_values(plan):
            if isinstance(value, Held):
                remember(secrets_in(str(value.value), key))


def safe(text: str, name: str = "") -> str:
    """For what the user's code says, which can quote a failed request. `name` is the text's key."""
    return "***" if name and is_secret_name(name) else masked(redacted(text))


def safe_text(text: str) -> str:
    """A model that writes `token = "abc123"` gives away nothing, so here a name alone hides no value."""
    text = redacted(text)
    # Searching all the prose would double the command's time.
    is_marked = any(sign in text for sign in _SIGNS)
    suspect = text if is_marked else " ".join([word for word in text.split() if len(word) >= _SHORTEST_KEY])
    return masked(text) if has_secret_form(suspect) else text
