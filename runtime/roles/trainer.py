"""One rank of a policy or critic."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean

import torch

from distrl.compiler.plan.calls import Train
from distrl.compiler.plan.losses import keeps_groups, on_samples
from distrl.compiler.plan.plan import Plan
from distrl.runtime.algorithms.batching import mini_batches
from distrl.runtime.algorithms.counting import counted_tokens, rows_with_gradient, totals_of
from distrl.runtime.algorithms.losses import Objective, needs_entropy
from distrl.runtime.algorithms.micro_batch import Counted
from distrl.runtime.algorithms.segments import Segments
from distrl.runtime.batch import RowSource
from distrl.runtime.columns import AGE, GROUP, LENGTH, SAMPLED_LOG_PROBS, SEGMENTS, TRAINED
from distrl.runtime.errors import NonFiniteError
from distrl.runtime.roles.functions import with_local_function
from distrl.runtime.roles.model import SIZE_COLUMNS, ModelWorker, engine_rows
from distrl.runtime.roles.reports import TrainReport
from distrl.runtime.sequences import Loss, Outputs, Row
from distrl.runtime.weights.table import frozen

# In fp16 a forward pass can overflow on one odd batch. No loss scale mends that, so a run of them is an error.
_MOST_SKIPPED_LOSSES = 2


class TrainerWorker(ModelWorker):
    def __init__(self, plan: Plan, name: str) -> None:
        super().__init__(plan, name)
        self._skipped_losses: Counter[str] = Counter()  # in a row, by call

    def train(self, call: Train, rows: RowSource, inputs: Mapping[str, RowSource], lr: float) -> TrainReport | None:
        by_id = {each.id: each for each in self.plan.calls}
        value = by_id[call.rows].result
        assert value is not None
        sampled = on_samples(by_id, call) if self.role.kind == "policy" else None
        call = replace(call, loss=tuple(map(with_local_function, call.loss)))
        whole = keeps_groups(by_id, call)
        columns = self.row_columns(call) + (SAMPLED_LOG_PROBS,) * bool(sampled) + (AGE,) * (AGE in rows.columns)
        sizes = rows.fetch(columns=SIZE_COLUMNS)
        counted = counted_tokens(call, sizes, inputs, value.type == "pairs")
        wanted = [True] * len(rows) if whole else rows_with_gradient(call, counted, inputs, len(rows))
        cuts = mini_batches(sizes[GROUP].tolist(), call.updates, whole_groups=whole) * call.epochs

        def objective_of(some: list[int], cut: list[int]) -> tuple[Objective, list[Row]]:
            share = self.own_share(sizes, some, whole_groups=whole)
            given = {name: source.fetch(share) for name, source in inputs.items()}
            totals = partial(totals_of, sizes=sizes, rows=cut, token_limit=value.token_limit)
            masks = {place: Counted(tokens[share], totals(tokens)) for place, tokens in counted.items()}
            own = rows.fetch(share, columns)
            objective = Objective(call, own, given, totals(sizes[TRAINED]), sampled, masks)
            if SEGMENTS in own and not whole:
                Segments(own).spread(objective)
            return objective, engine_rows(own)

        sums: list[Counter[str]] = []
        norms = []
        self.engine.count_experts()
        for cut in cuts:
            sums.append(Counter())
            if (skipped := [row for row in cut if not wanted[row]]) and (sampled or call.old_log_probs):
                sums[-1].update(self._measure(*objective_of(skipped, cut)))
            objective, sequences = objective_of([row for row in cut if wanted[row]], cut)
            loss = _by_episode(objective) if SEGMENTS in objective.rows else objective
            self.engine.accumulate(sequences, loss, call.temperature, needs_entropy(call), whole)
            # Checked before the norm, which every rank shares, so that the rank whose loss it is gets named.
            self._check_loss(call, float(objective.sums["loss"]))
            norm = self.engine.gradient_norm()
            if self.engine.apply(norm, lr):
                norms.append(norm)
            sums[-1].update(_numbers(objective))
        balance = _balance(self.engine.expert_loads())
        if not self.engine.is_output:
            return None
        shares = {name: fmean(each[name] for each in sums) for name in dict.fromkeys(chain(*sums))}
        if not call.old_log_probs:  # in later updates the gap would include what has been learnt
            shares |= {name: sums[0][name] for name in ("mismatch", "mismatch_kl") if name in shares}
        tokens = int(sizes[LENGTH].sum())
        return TrainReport(
            shares=shares, norms=norms, overflows=len(cuts) - len(norms), lr=lr, tokens=tokens, balance=balance
        )

    def open_link(self, policy: str, generator: str, address: tuple[str, int], key: str) -> None:
        super().open_link(policy, generator, address, key)
        if self.role.lora and self.plan.model_roles[generator].on_vllm:  # it has read no weights to put adapters on
            self._link(self.links[generator].channel, policy, generator, frozen).transfer(
                self.engine.frozen_weights(), []
            )
            self.park()

    def send(self, generator: str, step: int) -> None:
        weights = self.engine.changing_weights(to_write=False)
        if self.rank == 0:
            self.offers[generator].make(step)
        self.links[generator].transfer(weights, [])

    def _measure(self, objective: Objective, sequences: list[Row]) -> dict[str, float]:
        """A pass without gradients, so that skipping rows changes nothing that is logged."""
        if scores := self.engine.infer(sequences, objective.call.temperature):
            objective.measure(Outputs(range(len(scores)), torch.cat(scores)))
        return _numbers(objective)

    def _check_loss(self, call: Train, loss: float) -> None:
        skipped = self._skipped_losses[call.id] = 0 if math.isfinite(loss) else self._skipped_losses[call.id] + 1
        if skipped and self.role.dtype != "fp16":
            raise NonFiniteError(f"its loss is {loss}, so the update was not applied")
        if skipped > _MOST_SKIPPED_LOSSES:
            raise NonFiniteError(
                f"its loss is {loss}, and was not finite in {skipped} updates in a row. "
                "No loss scale can mend that: check the loss and its inputs, or use bf16"
            )


def _by_episode(objective: Objective) -> Loss:
    """Where groups stay whole, a pass has all segments of its episodes, one after the other."""
    episodes = Segments(objective.rows).rows.tolist()
    return lambda outputs: objective(replace(outputs, rows=list(dict.fromkeys(episodes[it] for it in outputs.rows))))


def _balance(loads: torch.Tensor | None) -> dict[str, float]:
    """Means over the layers."""
    if loads is None or not (loads := loads.cpu().double()).any():
        return {}
    return {
        "expert_imbalance": float((loads.amax(1) / loads.mean(1)).mean()),
        "idle_experts": float((loads == 0).double().mean()),
    }


def _numbers(objective: Objective) -> dict[str, float]:
    return {name: float(total) for name, total in objective.sums.items()}
