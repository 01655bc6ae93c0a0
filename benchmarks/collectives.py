"""Times every collective beside Open MPI, Intel MPI and Gloo, and compares the ratios with their targets."""

import contextlib
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import click
from harness.cases import COLLECTIVES, Mode
from harness.formatting import format_size, format_time
from harness.jobs import OURS, Timer, start_job, time_interleaved
from rich.console import Console
from rich.table import Table

from pyhccl_aiv._cli._params import SIZE

PEERS = ("openmpi", "intelmpi", "gloo")
SIZES = (*(64 * 4**power for power in range(9)), 32 << 20)


class Scenario(NamedTuple):
    title: str
    mode: Mode
    target: float


SCENARIOS = {
    "pooled": Scenario("buffers from comm.empty", Mode(pooled=True), 2),
    "ordinary": Scenario("ordinary arrays", Mode(), 1.5),
    "pooled-rewritten": Scenario("comm.empty, input rewritten", Mode(pooled=True, rewrites=True), 1.5),
    "rewritten": Scenario("ordinary arrays, input rewritten", Mode(rewrites=True), 1.5),
    "pooled-used": Scenario(
        "comm.empty, input rewritten, result read", Mode(pooled=True, rewrites=True, reads=True), 1.5
    ),
    "allocating": Scenario("ordinary input, no out=", Mode(allocates=True), 2),
}
OVERSUBSCRIBED_TARGET = 1.5
WORST_CELL_TARGET = 0.9


def select_mode(library: str, mode: Mode) -> Mode:
    """The MPIs have no pool. Gloo, which is far slower, runs one mode, whose time is used for all."""
    return Mode() if library == "gloo" else mode._replace(pooled=False) if library in PEERS else mode


def time_cell(
    jobs: dict[str, Timer], collective: str, size: int, scenarios: list[str], repetitions: int
) -> list[dict[str, Any]]:
    cases = {name: SCENARIOS[name].mode for name in scenarios}
    if collective == "broadcast":  # It works in place.
        cases = {name: mode for name, mode in cases.items() if not mode.allocates}
    entries = {
        (name, library): (timer, select_mode(library, mode))
        for name, mode in cases.items()
        for library, timer in jobs.items()
    }
    times = time_interleaved(entries, collective, size, repetitions)
    return [
        {
            "scenario": name,
            "collective": collective,
            "bytes": size,
            "us": {library: times[name, library] for library in jobs},
        }
        for name in cases
    ]


def compute_speedup(cell: dict[str, Any], peer: str | None = None) -> float:
    times: dict[str, float] = cell["us"]
    return (times[peer] if peer else min(time for name, time in times.items() if name != OURS)) / times[OURS]


def print_tables(cells: list[dict[str, Any]], ranks: int) -> None:
    console = Console(width=150)
    summary = Table("Case", "Geometric mean", "Target", "Worst cell", f"Cells under {WORST_CELL_TARGET}x")
    for name, scenario in SCENARIOS.items():
        if not (selected := [cell for cell in cells if cell["scenario"] == name]):
            continue
        sizes = dict.fromkeys(cell["bytes"] for cell in selected)
        table = Table("", *map(format_size, sizes), "mean", box=None, title_justify="left")
        table.title = f"{ranks} ranks, {scenario.title}: our µs, and the fastest peer's time over ours"
        for collective in dict.fromkeys(cell["collective"] for cell in selected):
            row = [cell for cell in selected if cell["collective"] == collective]
            texts = [f"{format_time(cell['us'][OURS])} {compute_speedup(cell):.1f}x" for cell in row]
            table.add_row(collective, *texts, f"{statistics.geometric_mean(map(compute_speedup, row)):.2f}x")
        console.print(table, "")
        worst = min(selected, key=compute_speedup)
        summary.add_row(
            scenario.title,
            f"{statistics.geometric_mean(map(compute_speedup, selected)):.2f}x",
            f"{scenario.target if ranks == 2 else OVERSUBSCRIBED_TARGET}x",
            f"{compute_speedup(worst):.2f}x, {worst['collective']} {format_size(worst['bytes'])}",
            f"{sum(compute_speedup(cell) < WORST_CELL_TARGET for cell in selected)} of {len(selected)}",
        )
    console.print(summary)

    exchanges = [cell for cell in cells if cell["collective"] == "all_to_all_v" and "openmpi" in cell["us"]]
    for name in dict.fromkeys(cell["scenario"] for cell in exchanges):
        ratios = [compute_speedup(cell, "openmpi") for cell in exchanges if cell["scenario"] == name]
        mean = statistics.geometric_mean(ratios)
        console.print(
            f"all_to_all_v against Open MPI, {SCENARIOS[name].title}: {mean:.2f}x",
            f"({' '.join(f'{value:.1f}' for value in ratios)})",
        )


@click.command(help=__doc__)
@click.option("-n", "--ranks", default=2, show_default=True)
@click.option(
    "-c", "--collective", "collectives", multiple=True, type=click.Choice(COLLECTIVES), default=COLLECTIVES
)
@click.option("-b", "--size", "sizes", multiple=True, type=SIZE, default=SIZES, help="Bytes a rank.")
@click.option(
    "-s",
    "--scenario",
    "scenarios",
    multiple=True,
    type=click.Choice(list(SCENARIOS)),
    default=list(SCENARIOS),
)
@click.option(
    "-p",
    "--peer",
    "peers",
    multiple=True,
    default=PEERS,
    show_default=True,
    help="A peer, or the path of an environment with another build of this package.",
)
@click.option("--repetitions", default=11, show_default=True, help="Each time is the median of this many.")
@click.option("--save", type=click.Path(path_type=Path), help="Write every library's times as JSON.")
def main(
    ranks: int,
    collectives: list[str],
    sizes: list[int],
    scenarios: list[str],
    peers: list[str],
    repetitions: int,
    save: Path | None,
) -> None:
    with contextlib.ExitStack() as stack:
        jobs = {library: stack.enter_context(start_job(library, ranks)) for library in (OURS, *peers)}
        cells = [
            cell
            for collective in collectives
            for size in sizes
            for cell in time_cell(jobs, collective, size, list(scenarios), repetitions)
        ]
    print_tables(cells, ranks)
    if save:
        save.write_text(json.dumps(cells))


if __name__ == "__main__":
    main()
