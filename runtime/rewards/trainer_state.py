"""The `trainer_state` that TRL's reward functions read."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class, whose import would cost each scoring process seconds."""

    global_step: int = 0  # the steps that are done
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    train_batch_size: int | None = None
    num_input_tokens_seen: int = 0
    log_history: list[dict[str, float]] = field(default_factory=list)
    logging_steps: int = 1
    # The rest belong to features of transformers' Trainer, and are as they are when those are off.
    eval_steps: int = 500
    save_steps: int = 500
    total_flos: float = 0.0
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False
    trial_name: str | None = None
    trial_params: dict[str, Any] | None = None
    stateful_callbacks: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Position:
    step: int = 1
    last_step: int = 1
    steps_per_pass: float = 1


@dataclass
class ScoreHistory:
    """What a reward has scored so far."""

    tokens: int = 0
    steps: list[dict[str, float]] = field(default_factory=list)

    def state_at(self, position: Position, rows: int, tokens: int) -> TrainerState:
        done = position.step - 1
        return TrainerState(
            global_step=done,
            max_steps=position.last_step,
            epoch=done / position.steps_per_pass,
            num_train_epochs=math.ceil(position.last_step / position.steps_per_pass),
            train_batch_size=rows,
            num_input_tokens_seen=self.tokens + tokens,  # TRL counts a batch before it scores it
            log_history=[entry for entry in self.steps if entry["step"] <= done],
        )

    def add(self, position: Position, tokens: int, metrics: dict[str, float]) -> None:
        self.tokens += tokens
        if not self.steps or self.steps[-1]["step"] < position.step:  # a refill is not logged
            self.steps.append(metrics | {"step": position.step, "epoch": position.step / position.steps_per_pass})
