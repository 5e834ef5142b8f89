"""One rank of a reward model: a sequence classifier that reads the text with its own tokenizer."""

import torch

from distrl.compiler.plan.plan import Plan
from distrl.runtime import progress
from distrl.runtime.batch import Batch, Placed, RowSource
from distrl.runtime.columns import COMPLETION, EPISODE, MESSAGES, ORIGIN, RECORD, REWARD
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError
from distrl.runtime.hub import source_of
from distrl.runtime.rewards.scorer import fallbacks_of
from distrl.runtime.roles.model import SIZE_COLUMNS, ModelWorker
from distrl.runtime.roles.summaries import fetch_present
from distrl.runtime.sequences import Row


class RewardModelWorker(ModelWorker):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        self.tokenizer = Tokenizer(self.model)
        source = source_of(self.model)
        config = source.read_json("config.json") if source else None
        self.padding = (config or {}).get("pad_token_id")

    def score(self, samples: RowSource) -> Placed | None:
        share = self.own_share(samples.fetch(columns=SIZE_COLUMNS), range(len(samples)))
        own = fetch_present(samples, RECORD, COMPLETION, ORIGIN, MESSAGES, EPISODE, rows=share)
        records = list(map(_before_last_turn, own[RECORD], own[MESSAGES])) if MESSAGES in own else own[RECORD]
        texts = zip(records, own[COMPLETION], own[ORIGIN], strict=True)
        rows = [self._row(self.tokenizer.encode_scored(record, text), origin) for record, text, origin in texts]
        scores = self.engine.infer(rows)
        if scores is None:
            return None
        rewards = torch.cat([torch.empty(0), *scores])
        for row, reward in fallbacks_of(own).items():
            rewards[row] = reward
        return Placed(Batch({REWARD: rewards}), share)

    def _row(self, tokens: list[int], origin: str) -> Row:
        progress.advance()
        while len(tokens) > 1 and tokens[-1] == self.padding:  # transformers scores the last token that is no padding
            tokens = tokens[:-1]
        context = self.model.shape.context
        if len(tokens) >= context:
            raise InputError(
                f"{origin}: with its completion it is {len(tokens)} tokens for `{self.name}`, "
                f"whose context of {context} has room for {context - 1}"
            )
        # The head is read just before a target, so one more token makes it score the text's last.
        return Row(torch.tensor([*tokens, 0]), torch.arange(len(tokens) + 1) == len(tokens))


def _before_last_turn(record: Record, messages: Messages) -> Record:
    """An episode's completion is its last turn, so its prompt is all that came before."""
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return record | {"prompt": messages[: turns[-1]]} if turns else record
