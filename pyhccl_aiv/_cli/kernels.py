"""`pyhccl-aiv kernels`."""

import functools
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import click

from .. import launcher
from .._core.dtypes import DataType
from .._runtime import select_runtime
from ._output import print_fields, print_json, print_table
from ._params import DTYPE, OP, json_option, runtime_option

type _Selector = Callable[..., list[launcher.Kernel]]
"""Returns the kernels of a `release` that match the command's filters."""


@click.command("kernels")
@click.option("--op", type=OP, help="Only this collective, such as all_to_all_v.")
@click.option("-d", "--dtype", type=DTYPE, help="Only this data type, such as bf16.")
@click.option(
    "--args-type",
    type=click.Choice([family.name.lower() for family in launcher.ArgsType], case_sensitive=False),
    help="Only this family of argument structs.",
)
@click.option(
    "--cann",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Name this install's release and check its kernel files, with no device. Exits 1 on a problem.",
)
@runtime_option
@json_option
def command(
    op: str | None,
    dtype: DataType | None,
    args_type: str | None,
    cann: Path | None,
    runtime: str,
    as_json: bool,
) -> None:
    """Register the AIV kernels and list them."""
    select_kernels = functools.partial(launcher.kernels, op, dtype, args_type)
    if cann is None:
        _list_registered(select_kernels, runtime, as_json)
    else:
        _compare_install(select_kernels, cann, as_json)


def _list_registered(select_kernels: _Selector, runtime: str, as_json: bool) -> None:
    launcher.register(runtime=runtime)
    release = launcher.detect_release(runtime=runtime)
    selected = select_kernels(release=release)
    if as_json:
        print_json([_to_json(kernel) for kernel in selected])
        return
    rows = (
        (kernel.name, kernel.data_type.name, kernel.args_type.name, f"{kernel.stub_key:#x}", kernel.binary)
        for kernel in selected
    )
    print_table(("kernel", "dtype", "args type", "stub key", "binary"), rows, right=("stub key",))
    chosen = select_runtime(runtime)
    total = len(launcher.kernels(release=release))
    click.echo(
        f"\n{len(selected)} of the {total} kernels registered with the {chosen.name} runtime in {chosen.home}"
        f" (release {release})"
    )


def _to_json(kernel: launcher.Kernel) -> dict[str, object]:
    return {
        "name": kernel.name,
        "binary": kernel.binary,
        "op": kernel.op,
        "dtype": kernel.data_type.name,
        "args_type": kernel.args_type.name,
        "args_struct": kernel.layout.name,
        "stub_key": kernel.stub_key,
        "registered": kernel.registered,
    }


def _compare_install(select_kernels: _Selector, directory: Path, as_json: bool) -> None:
    from .._inspection.install import inspect_install

    install = inspect_install(directory)
    selected = select_kernels(release=install.release)
    names = {kernel.name for kernel in selected}
    excluded = {kernel.binary for kernel in launcher.kernels(release=install.release)} - {
        kernel.binary for kernel in selected
    }
    files = [
        replace(
            file,
            found=[name for name in file.found if name in names],
            missing=[name for name in file.missing if name in names or name.startswith("hccl_aiv_sync")],
        )
        for file in install.files
        if file.path.name not in excluded
    ]
    if as_json:
        print_json([asdict(file) | {"release": install.release} for file in files])
    else:
        rows = (
            (file.path.name, file.machine, len(file.found), len(file.missing), len(file.extra))
            for file in files
        )
        print_table(
            ("file", "machine", "found", "missing", "extra"), rows, right=("found", "missing", "extra")
        )
        findings = {
            "unreadable": [file.problem for file in files if file.problem],
            "missing": [name for file in files if not file.problem for name in file.missing],
            "extra": [name for file in files for name in file.extra],
        }
        click.echo(f"\n{sum(len(file.found) for file in files)} of {len(names)} kernels are in {directory}")
        version = f" (hcomm {install.version})" if install.version else ""
        summary = {"release": install.release + version, "argument layout": install.argument_layout}
        print_fields(summary | {kind: "\n".join(lines) for kind, lines in findings.items() if lines})
    if install.has_layout_mismatch or any(file.missing for file in files):
        raise click.exceptions.Exit(1)
