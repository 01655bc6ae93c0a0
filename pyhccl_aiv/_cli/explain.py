"""`pyhccl-aiv explain`."""

from pathlib import Path
from typing import Any

import click

from .._core.dtypes import DataType
from .._inspection import PlannedLaunch, explain
from .._inspection.planning import DEFAULT_STEP_US
from ..launcher._table import DEFAULT_RELEASE, RELEASES
from ._arguments import print_members
from ._output import format_size, print_fields, print_json
from ._params import DTYPE, MATRIX, OP, SIZE, SIZES, json_option

_BUFFERS = {
    "ccl": "the CCL buffer",
    "data": "the AIV data buffer",
    "input": "the user's input",
    "scratch": "scratch memory",
}


@click.command("explain", context_settings={"show_default": True})
@click.argument("op", type=OP)
@click.option("-n", "--size", type=click.IntRange(min=1), required=True, help="Number of ranks.")
@click.option("-d", "--dtype", type=DTYPE, default="float32", help="Data type, such as bf16 or half.")
@click.option(
    "-c", "--count", type=SIZE, help="Elements: all of them for all_reduce and broadcast, else one share."
)
@click.option("-b", "--bytes", "nbytes", type=SIZE, help="The same in bytes, such as 64K or 1MiB.")
@click.option("-o", "--reduce-op", help="sum (the default), max or min.")
@click.option("--root", type=int, help="For broadcast; 0 by default.")
@click.option("--counts", type=SIZES, help="For reduce_scatter_v and all_gather_v, such as 3,0,5.")
@click.option("--displs", type=SIZES, help="Their displacements; packed by default.")
@click.option("--send-counts", type=SIZES, help="For all_to_all_v.")
@click.option("--send-displs", type=SIZES, help="Packed by default.")
@click.option("--recv-counts", type=SIZES, help="For all_to_all_v.")
@click.option("--recv-displs", type=SIZES, help="Packed by default.")
@click.option("--send-count-matrix", type=MATRIX, help="For all_to_all_vc, row by row, such as '1,2;3,4'.")
@click.option("--rank", type=int, default=0, help="The rank whose launch to show.")
@click.option("--device", default="910B", help="910B, 910_93 or a SoC name.")
@click.option("--servers", type=int, default=1, help="Servers in the superpod.")
@click.option("--cores", type=int, default=48, help="Vector cores available.")
@click.option("--buffer-size", type=SIZE, default="200MiB", help="Size of the CCL buffer.")
@click.option("--deterministic", is_flag=True, help="Reduce in a fixed order.")
@click.option("--graph-mode", is_flag=True, help="Graph mode instead of op-base mode.")
@click.option("--release", type=click.Choice(RELEASES), default=DEFAULT_RELEASE, help="The CANN release.")
@click.option(
    "--timeout", type=float, help="Seconds, 0 for the maximum. By default HCCL_EXEC_TIMEOUT, or 600."
)
@click.option("--step-us", type=int, default=DEFAULT_STEP_US, help="Step of the device's timer.")
@click.option(
    "--dump", type=click.Path(dir_okay=False, path_type=Path), help="Write the argument bytes here."
)
@json_option
def command(
    op: str, dtype: DataType, nbytes: int | None, dump: Path | None, as_json: bool, **call: Any
) -> None:
    """Show the launch for a call of the collective OP.

    No rank is started and no device is needed, so every address is zero.
    """
    if nbytes is not None:
        if call["count"] is not None:
            raise click.UsageError("give --count or --bytes, not both")
        if nbytes % dtype.itemsize:
            raise click.UsageError(f"{nbytes} bytes are not a whole number of {dtype.name} elements")
        call["count"] = nbytes // dtype.itemsize
    launch = explain(op, dtype=dtype, **call)
    if dump:
        dump.write_bytes(launch.args)
    if as_json:
        print_json(_to_json(launch))
        return
    print_fields(_describe_launch(launch))
    click.echo()
    print_members(launch.kernel.layout, launch.fields)


def _describe_launch(launch: PlannedLaunch) -> dict[str, object]:
    kernel = launch.kernel
    return {
        "kernel": f"{kernel.name} in {kernel.binary}",
        "stub key": f"{kernel.stub_key:#x}",
        "blocks": launch.num_blocks,
        "buffersIn": f"{_BUFFERS[launch.data_buffer]}, {format_size(launch.buffer_size)}",
        "buffersOut": "this rank's flags, then the INFO table" if launch.cross_node else "each rank's flags",
        "timeout": f"{launch.timeout_us} us: {launch.timeout_reason}",
        "arguments": f"{kernel.layout.name}, {kernel.layout.size} bytes, ARGS_TYPE_{kernel.args_type.name}",
    } | ({"differs from HCCL": launch.deviation} if launch.deviation else {})


def _to_json(launch: PlannedLaunch) -> dict[str, object]:
    return {
        "kernel": launch.kernel.name,
        "binary": launch.kernel.binary,
        "stub_key": launch.kernel.stub_key,
        "num_blocks": launch.num_blocks,
        "data_buffer": launch.data_buffer,
        "buffer_size": launch.buffer_size,
        "cross_node": launch.cross_node,
        "deviation": launch.deviation,
        "timeout_us": launch.timeout_us,
        "timeout_reason": launch.timeout_reason,
        "args_type": launch.kernel.args_type.name,
        "args_struct": launch.kernel.layout.name,
        "fields": launch.fields,
        "args": launch.args.hex(),
    }
