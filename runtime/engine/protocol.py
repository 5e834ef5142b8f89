"""What a role's worker needs of a training engine. It names no engine."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from torch import Tensor

from distrl.runtime.sequences import Loss, Row
from distrl.runtime.weights.slices import Views


class TrainingEngine(Protocol):
    """One rank of a role that trains or scores. Every call is collective over the role's ranks."""

    dp_rank: int
    is_output: bool  # one rank of each replica gets the results

    def shortfalls(self) -> list[str]:
        """What the plan counted on, and the model turned out not to allow."""

    def infer(self, rows: Sequence[Row], temperature: float = 1.0, entropy: bool = False) -> list[Tensor] | None:
        """Each row's log-probs or values, or else its entropies, one for each target, on the output rank."""

    def without_adapters(self) -> AbstractContextManager[None]:
        """Inside, a LoRA role computes with its source's weights alone."""

    def accumulate(
        self,
        rows: Sequence[Row],
        loss: Loss,
        temperature: float = 1.0,
        entropy: bool = False,
        keep_groups: bool = False,
    ) -> None:
        """Sets the gradients to the sum, over micro-batches and dp, of the gradients of `loss`."""

    def gradient_norm(self) -> float: ...

    def apply(self, norm: float, lr: float) -> bool:
        """Clips by `norm` and steps. It says whether the update was made."""

    def count_experts(self) -> None: ...

    def expert_loads(self) -> Tensor | None:
        """[layers with experts, experts] since `count_experts`, if the engine can count them."""

    def changing_weights(self, to_write: bool = True) -> Views:
        """This rank's slices of the weights that training changes."""

    def frozen_weights(self) -> Views:
        """And of those beneath LoRA's adapters."""

    def save(self, folder: Path, seed: int) -> None:
        """What the role trains, in fp32, with its optimizer, in a form that any layout loads."""

    def load(self, *folders: Path) -> None: ...

    def park(self, weights: bool = True) -> None:
        """Moves what the role's `park` names to the host, until it is needed."""

    def close(self) -> None: ...
