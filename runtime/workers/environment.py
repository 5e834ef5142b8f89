"""The variables that workers take over from the driver, and those that Ray must not see."""

import os
from collections.abc import Mapping

from distrl.compiler.plan.secret_patterns import secrets_in
from distrl.runtime.redaction import redacted

_HUB_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE")
_PLACE_SUFFIXES = ("_HOME", "_CACHE", "_PATH")


def hub_environment() -> dict[str, str]:
    """A worker of a running cluster has only its node's environment, and may have another home folder."""
    from huggingface_hub import get_token

    settings = {name: value for name, value in os.environ.items() if name.startswith(_HUB_PREFIXES)}
    return settings | ({"HF_TOKEN": token} if (token := get_token()) else {})


def adopt_hub_environment(settings: Mapping[str, str]) -> None:
    """A node that names folders of its own keeps them all, since the driver's may not exist there."""
    has_places = any(name.startswith(_HUB_PREFIXES) and name.endswith(_PLACE_SUFFIXES) for name in os.environ)
    os.environ.update(
        {name: it for name, it in settings.items() if not (has_places and name.endswith(_PLACE_SUFFIXES))}
    )


def without_secrets(env: Mapping[str, str]) -> dict[str, str]:
    """Ray puts a `runtime_env` on command lines, in its logs and on its dashboard."""
    return {name: value for name, value in env.items() if not secrets_in(value, name) and redacted(value) == value}
