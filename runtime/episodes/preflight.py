"""What can be known of an environment's episodes before any model is loaded, and without the user's code."""

from collections.abc import Iterable

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import EnvironmentRole
from distrl.runtime.data.dataset import Dataset
from distrl.runtime.data.formats import FileRow
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.episodes.chat import ChatFormat
from distrl.runtime.errors import InputError, RewardError


def check_playable(name: str, role: EnvironmentRole, model: Model, dataset: Dataset) -> None:
    try:
        chat = ChatFormat(Tokenizer(model))
        if role.tools or role.mcp:
            chat.require_calls()
        if not role.agent:
            dataset.check("playable", _check_prompts)
    except InputError as error:
        raise RewardError(f"environment `{name}`: {error}") from None


def _check_prompts(rows: Iterable[FileRow]) -> None:
    for row in rows:
        if not isinstance(prompt := row.record["prompt"], str) and prompt[-1]["role"] == "assistant":
            raise InputError(f"{row.origin} ends in an assistant's message, and an episode cannot continue one")
