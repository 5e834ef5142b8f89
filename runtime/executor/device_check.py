"""Measures a plan's devices and links, and names the slow ones. Compute and network are judged apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from distrl.compiler.plan.experiment import Health
from distrl.compiler.plan.plan import Plan
from distrl.runtime.executor.backend import Backend
from distrl.runtime.executor.probes import Probes
from distrl.runtime.health.links import Pair, attribute, pairs_across, pairs_within
from distrl.runtime.health.report import AllReduce, Finding, Rank, Reading, Report
from distrl.runtime.health.verdict import slow_ones, typical

Timings = Mapping[str, Mapping[Rank, Sequence[float]]]  # seconds for one operation, by kernel

# A suspect is measured this often, and must be slow each time.
_MEASUREMENTS = 3
# Healthy GPUs reach two thirds of their rating, and those with little power to spare under half.
_LEAST_SHARE_OF_RATING = 1 / 3
# No data centre needs this long to all-reduce one number.
_SLOW_NETWORK_SECONDS = 3e-3


def examine(plan: Plan, backend: Backend) -> Report:
    tolerance = (plan.health or Health()).tolerance
    probes = Probes(plan, backend)
    measurements = [probes.time_compute(probes.ranks)]
    while (findings := judge_compute(measurements, tolerance)) and len(measurements) < _MEASUREMENTS:
        measurements.append(probes.time_compute(probes.ranks))
    temperatures = probes.ask("temperatures", dict.fromkeys(probes.ranks, ()))  # while they are warm
    memory = probes.ask_in_turns("memory_bandwidth", probes.ranks)

    slow = {rank for finding in findings for rank in finding.ranks}
    far = _edge_pools(plan)
    for ranks in _grouped(probes.ranks, lambda rank: (rank.on_gpu, rank.pool in far and rank.pool)):
        # A rank that computes slowly also reduces slowly, which is not its link's fault.
        if sound := [rank for rank in ranks if rank not in slow]:
            stated = max(plan.pools[rank.pool].speeds.network_latency or 0 for rank in sound)
            findings += _check_links(probes, sound, tolerance, _SLOW_NETWORK_SECONDS + 10 * stated)
        hosts, measured = _grouped(ranks, attrgetter("host")), {rank for pair in probes.all_reduces for rank in pair}
        probes.time_pairs(
            [pair for pair in pairs_across(hosts) or pairs_within(hosts) if not measured.issuperset(pair)]
        )
    probes.close()

    links: dict[tuple[Rank, bool], AllReduce] = {}
    for pair, link in sorted(probes.all_reduces.items(), key=lambda item: item[1].bandwidth):
        links |= {(rank, pair[0].host == pair[1].host): link for rank in pair}
    readings = [
        Reading(
            rank=rank,
            matmul_flops=1 / typical(measurements[-1]["matmul"][rank]),
            attention_flops=1 / typical(measurements[-1]["attention"][rank]),
            memory_bandwidth=memory[rank],
            node=links.get((rank, True)),
            network=links.get((rank, False)),
            cpu_celsius=temperatures[rank][0],
            gpu_celsius=temperatures[rank][1],
        )
        for rank in probes.ranks
    ]
    return Report(readings, findings)


def judge_compute(measurements: Sequence[Timings], tolerance: float) -> list[Finding]:
    """The ranks that are slow in every one of the measurements."""
    verdicts = [{finding.ranks: finding for finding in _slow_in(timings, tolerance)} for timings in measurements]
    return [verdicts[-1][ranks] for ranks in sorted(verdicts[-1]) if all(ranks in verdict for verdict in verdicts)]


def _slow_in(timings: Timings, tolerance: float) -> list[Finding]:
    """A rank's worst finding comes last."""
    findings = []
    for kernel, by_rank in timings.items():
        for alike in _grouped(by_rank, attrgetter("model", "cores")):
            for rank, slowdown in slow_ones({rank: by_rank[rank] for rank in alike}, tolerance).items():
                message = f"{rank} computes slowly: {kernel} takes {slowdown:.2f} times as long as on its peers"
                findings.append(Finding(kind="compute", ranks=(rank,), slowdown=slowdown, message=message))
    for rank, samples in timings["matmul"].items():
        if rank.rated_flops and (share := 1 / typical(samples) / rank.rated_flops) < _LEAST_SHARE_OF_RATING:
            message = f"{rank} computes slowly: matmul reaches {share:.0%} of the rated speed of an {rank.model}"
            findings.append(Finding(kind="compute", ranks=(rank,), slowdown=1 / share, message=message))
    return sorted(findings, key=attrgetter("slowdown"))


def _check_links(probes: Probes, ranks: list[Rank], tolerance: float, most_seconds: float) -> list[Finding]:
    findings: list[Finding] = []
    for alike in _grouped(ranks, attrgetter("model")):
        timings = probes.time_pairs(pairs_within(_grouped(alike, attrgetter("host"))))
        if alike[0].on_gpu:  # CPU ranks of one host have no link between them
            # Pairs on one host may differ by design, as where only some GPUs are bridged, so paths are not judged.
            inside = attribute(timings, probes.time_pairs, lambda one, other: one.host == other.host, tolerance)
            for rank, slowdown in inside.ranks.items():
                findings.append(_slow_link([rank], slowdown, f"{rank} has a slow link to the other GPUs of its host"))

    hosts = _grouped(ranks, attrgetter("host"))
    timings = probes.time_pairs(pairs_across(hosts))
    across = attribute(timings, probes.time_pairs, lambda one, other: one.host != other.host, tolerance)
    for on_host in hosts:
        findings += _of_host(on_host, across.ranks)
    for (one, other), slowdown in across.paths.items():
        findings.append(_slow_link([one, other], slowdown, f"the network is slow between {one} and {other}"))
    return findings + list(_uniformly_slow(probes, list(timings), most_seconds))


def _of_host(ranks: list[Rank], slow: Mapping[Rank, float]) -> list[Finding]:
    if all(rank in slow for rank in ranks):
        return [_slow_link(ranks, min(slow[rank] for rank in ranks), f"host {ranks[0].host} has a slow network link")]
    return [_slow_link([rank], slow[rank], f"{rank} has a slow network link") for rank in ranks if rank in slow]


def _uniformly_slow(probes: Probes, pairs: list[Pair[Rank]], most_seconds: float) -> Iterator[Finding]:
    """Two hosts have one link, and so nothing to compare it with."""
    least = 0.0
    for attempt in range(_MEASUREMENTS):
        probes.time_pairs(pairs[:1] if attempt else [])
        if (least := min((probes.all_reduces[pair].seconds for pair in pairs), default=0)) < most_seconds:
            return
    ranks = sorted({rank for pair in pairs for rank in pair})
    hosts = list(dict.fromkeys(rank.host for rank in ranks))
    where = f"{hosts[0]} and {hosts[1]} (a third host would tell which end)" if len(hosts) == 2 else "all hosts"
    message = f"the network is slow between {where}: an all-reduce of one number takes {least * 1e3:.1f} ms"
    yield Finding(kind="network", ranks=tuple(ranks), slowdown=least / most_seconds, message=message)


def _slow_link(ranks: Sequence[Rank], slowdown: float, what: str) -> Finding:
    message = f"{what}: an all-reduce takes {slowdown:.2f} times as long as between others"
    return Finding(kind="network", ranks=tuple(ranks), slowdown=slowdown, message=message)


def _edge_pools(plan: Plan) -> set[str]:
    """They are far from the others by design."""
    edges = [part for part in plan.parts.values() if part.on_edge]
    return {part.pool for edge in edges for part in plan.process_sets[edge.processes].devices}


def _grouped(ranks: Iterable[Rank], key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return list(groups.values())
