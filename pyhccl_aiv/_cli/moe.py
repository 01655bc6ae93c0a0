"""`pyhccl-aiv moe`: write, verify and plot the RuntimeConfig images of the MoE-FFN kernel."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table

from .. import moe
from .._core.plotting import require_matplotlib
from .._core.validation import validate_integer
from ..moe._indexing import ceil_divide
from ..moe._schedules.files import list_image_paths, read_layout_name
from ..moe._schedules.image_layout import LAYOUT_NAMES, LayoutName, ScheduleSizes, list_exceeded_limits
from ..moe._verifier.report import CHECKS
from ..moe._views.summary import summarize_schedule

_CONFIG_HELP = {
    "tp": "Tensor-parallel size; each rank has seq_size / tp tokens, rounded up.",
    "ep": "Expert-parallel size: the number of ranks and images.",
    "seq_size": "Tokens before they are divided by tp.",
    "all_expert_num": "Experts of all ranks together.",
    "top_k": "Experts that each token selects.",
    "hidden_size": "Width of a token.",
    "intermediate_size": "Width after SwiGLU.",
    "dtype_size": "Bytes per element.",
    "num_cube_cores": "Cube cores of the device.",
    "dispatch_split": "Rows per dispatch task.",
    "swiglu_split": "Rows per SwiGLU task.",
    "combine_split": "Rows per combine task.",
    "gmm_split": "Split recorded in the matmul tasks.",
}
_COST_HELP = {
    "cube_tflops": "Assumed TFLOP/s of one cube worker.",
    "vector_gbps": "Assumed GB/s that one worker reads and writes in SwiGLU.",
    "put_gbps": "Assumed GB/s of one worker's puts.",
    "task_us": "Assumed microseconds that any task takes besides its work.",
}
_STATUS_STYLES = {"proved": "green", "refuted": "bold red", "unchecked": "yellow"}

type _Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _declare_option(name: str, **settings: Any) -> _Decorator:
    """Accepts both hyper-parallel's --seq_size and the usual --seq-size."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    return click.option(*spellings, name, show_default=True, **settings)


def _declare_field_options(defaults: Any, helps: dict[str, str]) -> _Decorator:
    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for name, default in reversed(dataclasses.asdict(defaults).items()):
            function = _declare_option(name, default=default, help=helps[name])(function)
        return function

    return decorate


_directory = click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


@click.group("moe")
def command() -> None:
    """Plan, verify and draw MoE-FFN schedules."""


@command.command()
@_declare_field_options(moe.FfnConfig(), _CONFIG_HELP)
@_declare_option("clamp_limit", type=float, help="Use the clipped SwiGLU, with this limit.")
@click.option(
    "--layout",
    type=click.Choice(LAYOUT_NAMES, case_sensitive=False),
    default="fixed",
    show_default=True,
    help="The image layout. Only the sized one holds over 16 experts a rank or 25,600 tasks.",
)
@click.option("--backward", is_flag=True, help="Plan the backward pass.")
@_declare_option(
    "output_dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to write.  [default: multicore_moe_ffn[_grad]_tp<TP>_ep<EP>_910b]",
)
@_json
def plan(output_dir: Path | None, layout: LayoutName, backward: bool, as_json: bool, **params: Any) -> None:
    """Write runtime_config_input_rank_<i>.bin for each rank."""
    planned = moe.plan(backward=backward, **params)
    tsv = planned.tsv
    directory = output_dir or Path(f"multicore_moe_ffn{'_grad' * backward}_tp{tsv.tp}_ep{tsv.ep}_910b")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", moe.OffsetWrapWarning)
        paths = planned.save(directory, layout)
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    zeroed = planned.schedule(0).zeroed_slots()
    if as_json:
        result = {"files": list(map(str, paths)), "task_counts": planned.task_counts, "warnings": notes}
        _print_json(result | {"max_received_rows": tsv.max_received_rows, "zeroed_slots": zeroed})
        return
    for note in notes:
        click.echo(f"Warning: {note}", err=True)
    click.echo(f"Wrote {len(paths)} x {paths[0].stat().st_size:,} bytes to {directory}")
    click.echo("Tasks a rank: " + ", ".join(f"{name} {count}" for name, count in planned.task_counts.items()))
    click.echo(f"Allocate the receive-side tensors for {tsv.max_received_rows:,} rows.")
    slots = f" and slots {' and '.join(map(str, zeroed))}" if zeroed else ""
    click.echo(f"Before each launch, zero the event counters{slots}, then wait for all ranks.")


@command.command()
@_directory
@_declare_option(
    "seq_size", type=click.IntRange(1), help="Tokens before they are divided by tp; for coverage."
)
@_declare_option("tp", type=click.IntRange(1), help="Tensor-parallel size; for coverage.")
@_declare_option("top_k", type=click.IntRange(1), help="Experts that each token selects; for coverage.")
@_json
def verify(directory: Path, seq_size: int | None, tp: int | None, top_k: int | None, as_json: bool) -> None:
    """Prove the images in DIRECTORY correct, or name their defects and exit with status 1.

    Images do not hold the token count, so coverage is checked only with --seq_size, --tp and --top_k.
    """
    if any((seq_size, tp, top_k)) and not all((seq_size, tp, top_k)):
        raise click.UsageError("coverage needs all of --seq_size, --tp and --top_k")
    paths, tokens = list_image_paths(directory), ceil_divide(seq_size, tp) if seq_size and tp else None
    report = moe.audit(map(moe.load_image, paths), tokens=tokens, top_k=top_k)
    report.record_check("device", _find_device_defects(paths))
    if as_json:
        _print_json({"ranks": len(paths), **dataclasses.asdict(report)})
    else:
        properties = CHECKS | {"device": "the schedule is within the device's limits"}
        table = Table("Check", "Result", "Property", box=box.SIMPLE_HEAD, show_edge=False)
        for check, status in report.checks.items():
            table.add_row(check, f"[{_STATUS_STYLES[status]}]{status}", properties[check])
        Console().print(table)
        for finding in report.findings:
            click.echo(finding)
        if not report.findings and report.checks["coverage"] == "unchecked":
            click.echo(
                "The built-in operators cover every row; an image does not show what a custom one covers."
                if top_k
                else "To check coverage, give --seq_size, --tp and --top_k."
            )
    if report.findings:
        raise SystemExit(1)


@command.command()
@_directory
@click.option("--rank", default=0, show_default=True, help="The rank to show.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The plot: .png, .svg or .pdf.  [default: DIRECTORY/schedule_rank_<RANK>.png]",
)
@_declare_field_options(moe.CostModel(), _COST_HELP)
@_json
def show(directory: Path, rank: int, output: Path | None, as_json: bool, **rates: float) -> None:
    """Summarise the images in DIRECTORY, and draw their operator graph and a simulated timeline."""
    require_matplotlib()
    from ..moe._views.plot import plot_schedule  # Matplotlib is slow to import.

    costs, paths = moe.CostModel(**rates), list_image_paths(directory)
    summary: dict[str, Any] = {
        "rank": validate_integer("--rank", rank, 0, len(paths) - 1),
        "ranks": len(paths),
    }
    summary["layout"] = read_layout_name(paths[rank])
    summary |= summarize_schedule(moe.load_image(paths[rank]))
    if not as_json:
        _print_summary(summary)
    timeline = moe.Timeline(map(moe.load_image, paths), costs)
    output = output or directory / f"schedule_rank_{rank}.png"
    output = output if output.suffix else output.with_suffix(".png")
    plot_schedule(timeline, rank).savefig(output)
    cube, vector = timeline.compute_utilization(rank)
    if as_json:
        times = {"total_us": timeline.total_us, "cube_busy": cube, "vector_busy": vector}
        _print_json({**summary, "simulated": times | {"assumes": str(costs)}, "picture": str(output)})
    else:
        click.echo(
            f"Simulated: {timeline.total_us:,.0f} µs; cube workers {cube:.0%} busy, vector {vector:.0%}."
        )
        click.echo(f"Assumes {costs}.")
        click.echo(f"Drew {output}")


def _find_device_defects(paths: list[Path]) -> Iterator[moe.Finding]:
    layouts = list(map(read_layout_name, paths))
    for limit in list_exceeded_limits(layouts[0], ScheduleSizes.from_schedule(moe.load_image(paths[0]))):
        yield moe.Finding("device", f"it has {limit}", rank=0)
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            yield moe.Finding("device", f"its layout is {layout}, but that of rank 0 is {layouts[0]}", rank)


def _print_summary(summary: dict[str, Any]) -> None:
    heading = "Rank {rank} of {ranks}: {local_experts} local experts, {cube_cores} cube cores, {tasks} tasks"
    heading += ", {layout} layout"
    click.echo(heading.format_map(summary))
    table = Table("Operator", box=box.SIMPLE_HEAD, show_edge=False)
    for title in ("Tasks", "Split", "Slots", "Awaits", "Signals"):
        table.add_column(title, justify="right")
    for op in summary["operators"]:
        slots = " -> ".join(",".join(map(str, op[side])) for side in ("inputs", "outputs") if op[side])
        name = f"{op['name']} (clamp {op['clamp_limit']:g})" if op["clamp_limit"] else op["name"]
        table.add_row(name, str(op["tasks"]), str(op["split"] or ""), slots, op["awaits"], op["signals"])
    Console().print(table)


def _print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
