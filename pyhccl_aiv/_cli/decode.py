"""`pyhccl-aiv decode`."""

from typing import BinaryIO

import click

from .._inspection import dumps
from ..launcher import RELEASES, find_kernel
from ..launcher._arguments import to_argument_bytes
from ..launcher._table import find_layout
from ._arguments import print_members
from ._output import print_fields, print_json
from ._params import json_option


@click.command("decode")
@click.argument("dump", type=click.File("rb"))
@click.option("--kernel", help="The kernel that was launched, if it is known.")
@click.option("--release", type=click.Choice(RELEASES), help="The CANN release, if it is known.")
@json_option
def command(dump: BinaryIO, kernel: str | None, release: str | None, as_json: bool) -> None:
    """Show a kernel's dumped argument bytes member by member.

    DUMP is a file, or - for standard input. It holds the bytes themselves, plain hex, or the output of xxd,
    hexdump -C or gdb's x command.
    """
    args = to_argument_bytes(dumps.read_dump(dump.read(dumps.MAX_DUMP_BYTES + 1)))
    layout, release = find_layout(len(args), release)
    fields = layout.unpack(args)
    candidates = (
        [find_kernel(kernel, release=release)] if kernel else dumps.find_matching_kernels(args, release)
    )
    rejections = {
        candidate.name: dumps.find_rejection_reason(candidate, args, release) for candidate in candidates
    }
    matching = [name for name, rejection in rejections.items() if rejection is None]
    no_candidate = (
        f"no kernel takes dataType {fields['dataType']} with reduceOp {fields['reduceOp']} in this struct"
    )
    problem = None if matching else next(iter(rejections.values()), no_candidate)
    if fields["rankSize"] >= 1 << 24:
        problem = f"{problem}. The bytes may be swapped: if the dump shows words, start each with 0x"
    if as_json:
        print_json({"args_struct": layout.name, "kernels": matching, "problem": problem, "fields": fields})
        return
    summary = {"fits": ", ".join(matching)} if matching else {"problem": problem}
    print_fields({"arguments": f"{layout.name}, {layout.size} bytes", **summary})
    click.echo()
    print_members(layout, fields)
