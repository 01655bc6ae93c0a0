"""`pyhccl-aiv bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._core.dtypes import DataType
from .._core.plotting import require_matplotlib
from ._output import format_size, print_json, print_table
from ._params import DTYPE, OP, SIZE, job_options, json_option

if TYPE_CHECKING:
    from ._sweep import Row

_COLUMNS = (
    "size (B)",
    "count",
    "type",
    "redop",
    "root",
    "time (us)",
    "algbw (GB/s)",
    "busbw (GB/s)",
    "#wrong",
)


@click.command("bench", short_help="Time collectives over a range of sizes, and check them.")
@click.argument("collectives", nargs=-1, type=OP)
@click.option(
    "-n", "--ranks", type=click.IntRange(min=1), default=2, show_default=True, help="Number of ranks."
)
@click.option("-b", "--minbytes", type=SIZE, default="64", show_default=True, help="The first size.")
@click.option("-e", "--maxbytes", type=SIZE, help="The largest size.  [default: 16M, or the first if larger]")
@click.option(
    "-f",
    "--stepfactor",
    type=click.IntRange(min=2),
    default=4,
    show_default=True,
    help="The factor between sizes.",
)
@click.option(
    "-d",
    "--datatype",
    "--dtype",
    type=DTYPE,
    default="float32",
    show_default=True,
    help="The data type, such as bf16.",
)
@click.option(
    "-o",
    "--op",
    "reduction",
    type=click.Choice(["sum", "prod", "max", "min", "avg"], case_sensitive=False),
    default="sum",
    show_default=True,
    help="The reduction.",
)
@click.option(
    "-r", "--root", type=click.IntRange(min=0), default=0, show_default=True, help="The root of broadcast."
)
@click.option("--iters", type=click.IntRange(min=1), help="Timed calls of each size.  [default: about 0.1 s]")
@click.option(
    "-w",
    "--warmup-iters",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="Untimed calls before those.",
)
@click.option("--pooled", is_flag=True, help="Allocate the arrays with comm.empty.")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Plot to a .png, .svg or .pdf file."
)
@job_options
@json_option
def command(
    collectives: tuple[str, ...],
    ranks: int,
    minbytes: int,
    maxbytes: int | None,
    stepfactor: int,
    datatype: DataType,
    reduction: str,
    root: int,
    iters: int | None,
    warmup_iters: int,
    pooled: bool,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time COLLECTIVES (all_to_all_v by default) over a range of sizes, and check their results.

    Sizes and bandwidths are defined as in nccl-tests. The exit status is 1 if a result is wrong.
    """
    from .._job.spawning import spawn
    from ._sweep import Sweep

    if root >= ranks:
        raise click.UsageError(f"--root is {root}, but there are only {ranks} ranks")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError(f"--plot must end in .png, .svg or .pdf, not {plot.name!r}")
    if plot and not plot.parent.is_dir():
        raise click.UsageError(f"--plot: there is no directory {str(plot.parent)!r}")
    if plot:
        require_matplotlib()
    sizes = _list_sizes(minbytes, max(minbytes, 16 << 20) if maxbytes is None else maxbytes, stepfactor)
    ops = list(dict.fromkeys(collectives or ["all_to_all_v"]))
    sweep = Sweep(ops, sizes, datatype, reduction, root, iters, warmup_iters, pooled)
    report = spawn(sweep.run, ranks, **options)[0]

    if as_json:
        print_json(asdict(report))
    else:
        for op in ops:
            click.echo(f"{op} on {report.describe()}")
            rows = (_format_row(row, report.dtype) for row in report.rows if row.collective == op)
            print_table(_COLUMNS, rows, right=_COLUMNS)
            if op != ops[-1]:
                click.echo()
    if plot:
        from ._plot import plot_report

        plot_report(report).savefig(plot)
    if wrong := sum(row.wrong for row in report.rows):
        raise click.ClickException(f"{wrong} elements were wrong")


def _format_row(row: "Row", dtype: str) -> tuple[object, ...]:
    root = "" if row.root is None else row.root
    measurements = (f"{value:.2f}" for value in (row.time_us, row.algbw, row.busbw))
    return row.size, row.count, dtype, row.redop or "none", root, *measurements, row.wrong


def _list_sizes(first: int, last: int, factor: int) -> list[int]:
    if first > last:
        raise click.UsageError(f"--minbytes ({format_size(first)}) is above --maxbytes ({format_size(last)})")
    sizes = [first]
    while (size := max(sizes[-1] * factor, 1)) <= last:
        sizes.append(size)
    return sizes
