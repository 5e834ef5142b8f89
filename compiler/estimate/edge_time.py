"""A split role's schedule under the cost model: its lags, what is in flight, and how long its cloud waits."""

from typing import NamedTuple

from distrl.compiler.estimate.edge_simulation import Costs, derive_lags, pipeline_seconds
from distrl.compiler.estimate.hardware import BYTES
from distrl.compiler.estimate.kernels import head_time, layer_time
from distrl.compiler.estimate.parameters import has_vocabulary_head
from distrl.compiler.estimate.workload import Job, Work, passes_of
from distrl.compiler.plan.edge_schedule import EDGE, Hop, Lags, route, served_by
from distrl.compiler.plan.roles import Edge, ModelRole


class Waits(NamedTuple):
    """Seconds for which the slowest cloud stage is idle in one pass over a mini-batch."""

    edge: float  # with a link that takes no time
    link: float  # what the link adds
    one_at_a_time: float  # in all, without the schedule


def lags_of(job: Job, role: ModelRole, edge: Edge) -> Lags:
    return Lags(training=_lags(job, role, edge, True), inference=_lags(job, role, edge, False))


def in_flight(job: Job, role: ModelRole, edge: Edge, worker: int, count: int) -> int:
    """The most micro-batches that have had their forward pass on a worker and not their backward pass."""
    place = route(role.parallel.pp, True).index(Hop(worker, "backward"))
    return min(count, _lags(job, role, edge, True)[place] + 1) * (_served(role, edge) if worker == EDGE else 1)


def waits_of(job: Job, role: ModelRole, edge: Edge, work: Work) -> Waits:
    training, count = work.op == "train", passes_of(role, work).number
    costs, lags = costs_of(job, role, edge, work), _lags(job, role, edge, training)
    busy = count * max(load for worker, load in costs.loads.items() if worker != EDGE)
    unlinked = pipeline_seconds(costs._replace(latency=0.0, transfer=0.0), lags, count)
    # A call ends when the cloud has heard the norm, or that no rows are left.
    linked, alone = (pipeline_seconds(costs, each, count) + costs.latency for each in (lags, [0] * len(lags)))
    return Waits(edge=unlinked - busy, link=linked - unlinked, one_at_a_time=alone - busy)


def _lags(job: Job, role: ModelRole, edge: Edge, training: bool) -> tuple[int, ...]:
    """Of the call with the shortest rounds, which needs the most in flight."""
    every = [costs_of(job, role, edge, work) for work in job.works if work.rows and (work.op == "train") == training]
    return derive_lags(min(every, key=lambda costs: costs.period)) if every else ()


def costs_of(job: Job, role: ModelRole, edge: Edge, work: Work) -> Costs:
    passes, size = passes_of(role, work), BYTES[role.dtype]
    training = role.training if work.op == "train" else None

    def layer(on_edge: bool) -> tuple[float, float]:
        time = layer_time(job.setting(role, on_edge), passes.mean_tokens, work.keys)
        forward = time.compute + time.tp + time.ep
        if training is None:
            return forward, 0.0
        again = time.again(training, job.hardware_at(on_edge).is_cpu)
        return forward, time.backward(training) + again + time.tp / 2 + time.ep

    head = head_time(job.setting(role, True), passes.mean_targets, training) if has_vocabulary_head(role.kind) else 0.0
    ends, middle = layer(True), layer(False)

    def seconds(hop: Hop) -> float:
        if hop.worker != EDGE:
            return role.layers[hop.worker] * middle[hop.work == "backward"]
        if hop.work == "turn":
            return _served(role, edge) * (edge.last_layers * sum(ends) + head)
        return _served(role, edge) * edge.first_layers * ends[hop.work == "backward"]

    hops = tuple(route(role.parallel.pp, training is not None))
    crossing = role.parallel.dp * passes.mean_tokens * job.shape.hidden * size
    return Costs(
        hops,
        tuple(map(seconds, hops)),
        latency=job.hardware.network_latency if edge.latency is None else edge.latency,
        transfer=crossing / (edge.bandwidth or job.hardware.network_bandwidth),
    )


def _served(role: ModelRole, edge: Edge) -> int:
    return len(served_by(0, edge.parallel.dp, role.parallel.dp))
