"""What `distrl doctor` prints."""

from dataclasses import asdict, replace
from decimal import Decimal
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from distrl.cli.estimate_view import duration, plain_table
from distrl.compiler.estimate.hardware import peak_flops
from distrl.compiler.plan.placement import Speeds
from distrl.compiler.plan.wording import counted
from distrl.runtime.health.report import Reading, Report

FORMAT_VERSION = 1


def as_data(report: Report) -> dict[str, Any]:
    slow = {rank for finding in report.findings for rank in finding.ranks}
    return {
        "format_version": FORMAT_VERSION,
        "ranks": [
            asdict(it.rank) | asdict(it) | {"rank": it.rank.rank} | {"slow": it.rank in slow} for it in report.readings
        ],
        "findings": [
            asdict(finding) | {"ranks": [{"pool": it.pool, "rank": it.rank, "host": it.host} for it in finding.ranks]}
            for finding in report.findings
        ],
        "speeds": {pool: asdict(_speeds(report, pool)) for pool in {it.rank.pool: None for it in report.readings}},
    }


def show_report(console: Console, report: Report) -> None:
    for pool, members in groupby(report.readings, lambda reading: reading.rank.pool):
        readings = list(members)
        models = ", ".join(dict.fromkeys(reading.rank.model for reading in readings))
        console.print(Text.assemble((f"pool {pool}", "bold"), f": {counted(len(readings), 'device')}, {models}"))
        console.print(_table(report, readings))
        console.print("\nIn the pool's block, this gives the cost model these figures:", style="dim")
        console.print(f"{speeds_block(_speeds(report, pool))}\n")
    for finding in report.findings:
        console.print(Text.assemble((f"slow {finding.kind}: ", "bold red"), finding.message), soft_wrap=True)
    if not report.findings:
        console.print("Nothing is slow." if len(report.readings) > 1 else "One device has no peers to compare with.")


def speeds_block(speeds: Speeds) -> str:
    units = {"flops": (1e12, "TFLOPS"), "network_latency": (1e-6, "us")}
    lines = []
    for key, figure in asdict(speeds).items():
        if figure is not None:
            size, unit = units.get(key, (1e9, "GBps"))
            lines.append(f"  {key} = {_rounded(figure / size)}{unit}\n")
    return f"speeds {{\n{''.join(lines)}}}"


def _speeds(report: Report, pool: str) -> Speeds:
    """A spec states the peak, of which the cost model expects a product to reach a share."""
    measured = report.speeds(pool)
    return replace(measured, flops=measured.flops and peak_flops(measured.flops))


def _table(report: Report, readings: list[Reading]) -> Table:
    slow = {rank for finding in report.findings for rank in finding.ranks}
    size, unit = (1e12, "TFLOP/s") if readings[0].rank.on_gpu else (1e9, "GFLOP/s")
    headers = ("rank", "host", "device", f"matmul\n{unit}", f"attention\n{unit}", "all-reduce\ntime", "\nGB/s", "°C")
    table = plain_table(*headers, "", right=(0, 3, 4, 5, 6, 7))
    table.padding = (0, 1, 0, 0)
    for reading in readings:
        rank, link = reading.rank, reading.network or reading.node
        sensors = {"cpu": reading.cpu_celsius, "gpu": reading.gpu_celsius}
        table.add_row(
            str(rank.rank),
            Text(rank.host),
            rank.device,
            _rounded(reading.matmul_flops / size),
            _rounded(reading.attention_flops / size),
            duration(link.seconds) if link else "-",
            _rounded(link.bandwidth / 1e9) if link else "-",
            " ".join(f"{name} {value:.0f}" for name, value in sensors.items() if value is not None) or "-",
            "slow" if rank in slow else "",
            style="red" if rank in slow else "",
        )
    return table


def _rounded(number: float) -> str:
    """Three digits, and no exponent."""
    return f"{Decimal(f'{number:.3g}'):f}"
