"""One rank of a reward model: a sequence classifier that reads the text with its own tokenizer."""

from itertools import compress

import torch

from distrl.compiler.plan.calls import Score
from distrl.compiler.plan.graph import data_of
from distrl.compiler.plan.plan import Plan
from distrl.runtime import progress
from distrl.runtime.batch import Batch, Placed, RowSource
from distrl.runtime.columns import COMPLETION, EPISODE, MESSAGES, ORIGIN, RECORD, REWARD, SOURCE, UNSCORED
from distrl.runtime.data.files import Record
from distrl.runtime.data.messages import Messages
from distrl.runtime.data.tokenizer import Tokenizer
from distrl.runtime.errors import InputError
from distrl.runtime.hub import source_of
from distrl.runtime.rewards.scorer import fallbacks_of, rows_of_others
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

    def score(self, call: Score, samples: RowSource) -> Placed | None:
        share = self.own_share(samples.fetch(columns=SIZE_COLUMNS), range(len(samples)))
        own = fetch_present(samples, RECORD, COMPLETION, ORIGIN, MESSAGES, EPISODE, SOURCE, rows=share)
        data = self.plan.data[data_of({it.id: it for it in self.plan.calls}, call.samples)]
        others = rows_of_others(data, self.name, own)
        scored = torch.tensor([row not in (others or ()) for row in range(len(own))], dtype=torch.bool)
        records = list(map(_before_last_turn, own[RECORD], own[MESSAGES])) if MESSAGES in own else own[RECORD]
        texts = compress(zip(records, own[COMPLETION], own[ORIGIN], strict=True), scored)
        rows = [self._row(self.tokenizer.encode_scored(record, text), origin) for record, text, origin in texts]
        scores = self.engine.infer(rows)
        if scores is None:
            return None
        rewards = torch.zeros(len(own)).masked_scatter(scored, torch.cat([torch.empty(0), *scores]))
        for row, reward in fallbacks_of(own).items():
            rewards[row] = reward * scored[row]
        return Placed(Batch({REWARD: rewards} | ({} if others is None else {UNSCORED: ~scored})), share)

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
