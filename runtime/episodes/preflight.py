"""What can be known of an environment's episodes before any model is loaded, and without the user's code."""

from collections.abc import Sequence

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.chat import ChatFormat
from distrl.runtime.errors import InputError, RewardError


def check_playable(name: str, role: EnvironmentRole, model: Model, rows: Sequence[FileRow]) -> None:
    try:
        chat = ChatFormat(Tokenizer(model))
        if role.tools or role.mcp:
            chat.require_calls()
        for row in rows if not role.agent else ():
            if not isinstance(prompt := row.record["prompt"], str) and prompt[-1]["role"] == "assistant":
                raise InputError(f"{row.origin} ends in an assistant's message, and an episode cannot continue one")
    except InputError as error:
        raise RewardError(f"environment `{name}`: {error}") from None
