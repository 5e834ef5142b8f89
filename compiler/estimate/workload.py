"""What the pipeline asks of each model role in a step, whatever the role's layout."""

from math import ceil
from typing import NamedTuple

from distrl.compiler.cost.base import Rank
from distrl.compiler.estimate.hardware import BYTES, Hardware, hardware_of
from distrl.compiler.estimate.kernels import Setting
from distrl.compiler.estimate.regions import regions_of
from distrl.compiler.plan.architecture import Architecture, Shape
from distrl.compiler.plan.calls import Adopt, Call, Generate, Infer, Score, Sync, Train
from distrl.compiler.plan.colocation import shares_devices
from distrl.compiler.plan.guards import steps_with_any
from distrl.compiler.plan.kernels import Kernels, kernels_for
from distrl.compiler.plan.losses import as_passed, may_need_entropy, temperatures_of
from distrl.compiler.plan.paging import ASSUMED_ROWS, paged_tokens
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole

ASSUMED_STEPS = 1000


class Work(NamedTuple):
    """One call. Every row counts at its greatest length."""

    call: str
    op: str
    share: float  # how often it runs in a step, on average
    wakes: bool  # another role used the devices last
    batches: int = 1  # of a stream: its rows are those of this many steps
    rows: int = 0
    sequences: int = 1  # in a row
    length: int = 0  # of a sequence
    targets: int = 0  # the tokens of a sequence that are scored or sampled
    group: int = 1
    updates: int = 1
    epochs: int = 1
    entropy: bool = False
    temperatures: int = 1  # at which a loss reads log-probs, each from logits of its own
    sorts: bool = False  # sampling takes a nucleus of the whole vocabulary
    near: bool = False  # a sync's source is on the same devices

    @property
    def row_tokens(self) -> int:
        return self.sequences * self.length

    @property
    def prompt(self) -> int:
        return self.length - self.targets

    @property
    def keys(self) -> float:
        """That a token attends to, on average, where a group's prompt is computed once."""
        new = self.group * self.targets
        return (self.prompt**2 / 2 + new * (self.prompt + self.targets / 2)) / max(1, self.prompt + new)

    def most_tokens(self, rows: int) -> int:
        """Of rows from as many prompts as an update has, since groups are shared out and rows are skipped."""
        prompts = ceil(ceil(self.rows / self.updates) / self.group)
        return rows * self.sequences * self.targets + min(rows, prompts) * self.prompt

    def tokens(self, rows: int) -> int:
        """Of consecutive rows. Those of a group share their prompt."""
        return rows * self.sequences * self.targets + ceil(rows / self.group) * self.prompt

    def cached(self, rows: int) -> int:
        """The room that they take in the KV cache, which is handed out in pages."""
        return paged_tokens(rows, self.group, self.prompt, self.targets)


class Job(NamedTuple):
    name: str
    architecture: Architecture
    hardware: Hardware
    edge_hardware: Hardware | None
    works: tuple[Work, ...]
    held_copies: int  # of a lagging generator's weights, which wait on the host
    shares_devices: bool

    @property
    def shape(self) -> Shape:
        return self.architecture.shape

    def hardware_at(self, on_edge: bool) -> Hardware:
        return self.edge_hardware if on_edge and self.edge_hardware else self.hardware

    def kernels(self, role: ModelRole, on_edge: bool = False) -> Kernels:
        return kernels_for(self.hardware_at(on_edge).capability, self.architecture, role.dtype, role.parallel.expert_tp)

    def setting(self, role: ModelRole, on_edge: bool = False) -> Setting:
        parallel = role.edge.parallel if role.edge and on_edge else role.parallel
        hardware, kernels = self.hardware_at(on_edge), self.kernels(role, on_edge)
        rank = Rank(parallel, kernels, BYTES[role.dtype], hardware.is_cpu, bool(role.generation), bool(role.lora))
        return Setting(self.architecture, hardware, rank)


class Passes(NamedTuple):
    """How one dp rank's share of a mini-batch is cut."""

    number: int
    mean_tokens: float
    mean_targets: float
    most_tokens: int
    most_targets: int
    most_keys: int  # that attention reads, where a shared prompt counts for each of its samples
    most_rows: int
    all_tokens: int  # of all passes together, at the most


def passes_of(role: ModelRole, work: Work) -> Passes:
    rows = max(1, ceil(ceil(work.rows / work.updates) / role.parallel.dp))
    if role.micro_tokens:
        groups, left = divmod(role.micro_tokens, work.tokens(work.group))
        each = groups * work.group or max(1, (left - work.prompt) // (work.sequences * work.targets))
        # Shorter rows can fill what whole rows leave of a budget.
        most = min(max(role.micro_tokens, work.row_tokens), work.most_tokens(rows))
        targets = min(most, rows * work.sequences * work.targets)
        keys = most + (rows * work.prompt if work.group > 1 else 0)
    else:
        each = min(rows, role.micro_batch or 1)
        most, targets, keys = work.most_tokens(each), each * work.sequences * work.targets, each * work.row_tokens
    count = ceil(rows / each)
    if role.parallel.vpp > 1:
        count = ceil(count / role.parallel.pp) * role.parallel.pp
    mean = max(1.0, rows / count)
    mean_targets = mean * work.sequences * work.targets
    mean_tokens = mean_targets + ceil(mean / work.group) * work.prompt
    # Where a group is parted between passes, each computes its prompt.
    in_all = min(rows * work.row_tokens, work.most_tokens(rows) + 2 * count * work.prompt)
    return Passes(count, mean_tokens, mean_targets, most, targets, keys, each if role.micro_batch else rows, in_all)


def jobs_of(plan: Plan) -> dict[str, Job]:
    roles = plan.model_roles
    regions = regions_of(plan)
    neighbours = {name: {each for region in regions if name in region.roles for each in region.roles} for name in roles}
    by_id = {call.id: call for call in plan.calls}
    calls = [call for call in plan.calls if isinstance(call, Generate | Infer | Score | Train | Sync)]
    jobs = {}
    for name, role in roles.items():
        nearby = [call for call in calls if call.role in neighbours[name]]
        works = tuple(
            _work(plan, call, by_id, nearby[index - 1].role != name, neighbours[name])
            for index, call in enumerate(nearby)
            if call.role == name
        )
        lags = [call.behind for call in plan.calls if isinstance(call, Adopt) and call.role == name]
        jobs[name] = Job(
            name=name,
            architecture=plan.models[role.model].architecture,
            hardware=hardware_of(plan, role.processes, role.dtype),
            edge_hardware=hardware_of(plan, role.edge.processes, role.dtype) if role.edge else None,
            works=works,
            held_copies=max(lags, default=0),
            shares_devices=shares_devices(plan, name),
        )
    return jobs


def share_of(call: Call, steps: int | None) -> float:
    """The share of a run's steps in which the call's guards hold."""
    steps = steps or ASSUMED_STEPS
    return steps_with_any([call.guards], steps) / steps


def _work(
    plan: Plan, call: Generate | Infer | Score | Train | Sync, by_id: dict[str, Call], wakes: bool, near: set[str]
) -> Work:
    share = share_of(call, plan.experiment.steps)
    if isinstance(call, Sync):
        return Work(call=call.id, op="sync", share=share, wakes=wakes, near=call.source in near)
    rows = call.id if isinstance(call, Generate) else call.samples if isinstance(call, Score) else call.rows
    value, sequences = as_passed(by_id, rows, call)
    length = max(1, value.prompt_tokens + value.new_tokens)
    batches = call.ahead + 1 if isinstance(call, Generate) else 1
    return Work(
        call=call.id,
        op="infer" if isinstance(call, Score) else call.op,
        share=share,
        wakes=wakes,
        batches=batches,
        rows=(value.rows or ASSUMED_ROWS * value.group) * batches,
        sequences=sequences,
        length=length,
        targets=value.new_tokens or length,
        group=value.group,
        updates=call.updates if isinstance(call, Train) else 1,
        epochs=call.epochs if isinstance(call, Train) else 1,
        entropy=may_need_entropy(call) if isinstance(call, Train) else isinstance(call, Infer) and call.entropy,
        temperatures=temperatures_of(by_id, call) if isinstance(call, Train) else 1,
        sorts=isinstance(call, Generate) and _sorts(plan.model_roles[call.role], call),
    )


def _sorts(role: ModelRole, call: Generate) -> bool:
    assert role.generation is not None
    top_p, top_k = role.generation.cuts_of(call.top_p, call.top_k)
    return (top_p < 1 or "top_p" in call.schedules) and not top_k
