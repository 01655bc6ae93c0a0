"""`pyhccl-aiv run`: a script or module on several ranks."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from .._core import trace
from .._job.preloading import find_leading_imports
from .._job.programs import run_module, run_script
from .._job.supervisor import run_job
from ..testing import enable_npu_stub
from ._params import job_options

if TYPE_CHECKING:
    from ..launcher import LaunchEvent


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "-np", "--ranks", type=click.IntRange(min=1), required=True, help="Number of ranks to start."
)
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as with `python -m`.")
@click.option(
    "--trace",
    "trace_path",
    type=click.Path(dir_okay=False),
    help="Write every rank's calls, launches and MoE tasks to a Chrome trace, which Perfetto opens.",
)
@click.option("--npu-stub", is_flag=True, help="Replace torch_npu with a stub on the strict mock.")
@job_options
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    ranks: int,
    is_module: bool,
    program: str,
    args: tuple[str, ...],
    trace_path: str | None,
    npu_stub: bool,
    **options: Any,
) -> None:
    """Run a Python PROGRAM on several ranks, which aiv.init() or torch.distributed's env:// connects.

    Whatever follows PROGRAM is passed to it. The options are the defaults of aiv.init(). If a rank fails,
    the root cause is shown and the other ranks are stopped.
    """
    if not is_module and not (os.path.isfile(program) or os.path.isdir(program)):
        raise click.UsageError(f"there is no script {program!r}. Give a Python file, or a module with -m.")

    if trace_path and trace_path.endswith(".py"):
        raise click.UsageError(f"--trace would overwrite {trace_path!r}. Give it a file such as trace.json.")
    if npu_stub:
        enable_npu_stub()
    trace_file = trace.TraceFile(trace_path) if trace_path else None

    def run_rank(rank: int) -> None:
        if trace_file:
            _start_tracing(trace_file, rank)
        (run_module if is_module else run_script)(program, args)

    try:
        result = run_job(run_rank, ranks, options, () if is_module else find_leading_imports(program))
    finally:
        if trace_file:
            trace_file.close()
    if result.stop_signal:
        click.echo(f"pyhccl-aiv: stopped by {signal.Signals(result.stop_signal).name}", err=True)
        for rank, state in sorted(result.rank_states.items()):
            click.echo(f"rank {rank} {state}", err=True)
        sys.exit(128 + result.stop_signal)
    if result.failures:
        click.echo(f"pyhccl-aiv: {result.failures[0].describe(ranks)}", err=True)
        sys.exit(result.failures[0].exit_code)


def _start_tracing(file: trace.TraceFile, rank: int) -> None:
    """Traces this process until it exits."""
    from .._native.communicator import observe_calls
    from ..launcher._observers import set_launch_tracer

    tracer = trace.active = trace.Tracer(file, rank)

    def trace_launch(event: "LaunchEvent") -> None:
        fields = {"communicator": event.communicator, "blocks": event.num_blocks, "tag": event.tag}
        tracer.span(event.kernel.name, "launch", event.begin_ns, event.end_ns, **fields, bytes=event.nbytes)

    observe_calls(tracer.call)
    set_launch_tracer(trace_launch)
