"""`pyhccl-aiv doctor`."""

from dataclasses import asdict
from typing import Any

import click

from ._output import print_fields, print_json, print_table
from ._params import job_options, json_option

_DEFAULT_TIMEOUT = 30.0
_DEFAULT_MOCK_RANKS = 4
_COLUMNS = ("collective", "calls", "kernels", "result")


@click.command("doctor", short_help="Describe this installation, and check every collective.")
@click.option(
    "-n", "--ranks", type=click.IntRange(min=1), help="Number of ranks.  [default: one per NPU, or 4]"
)
@job_options
@json_option
def command(ranks: int | None, as_json: bool, **option_values: Any) -> None:
    """Describe this installation, then run every collective and check its results.

    The output is meant to be pasted into a bug report. The exit status is 1 on any problem. The default of
    --timeout is 30 s.
    """
    from .._communicator import Options
    from ._environment import count_npus, describe_environment
    from ._self_test import run_self_test

    options = Options(**option_values)
    is_cann = options.chosen_runtime.name == "cann"
    timeout = option_values["timeout"] or _DEFAULT_TIMEOUT
    ranks = ranks or (is_cann and count_npus()) or _DEFAULT_MOCK_RANKS
    options.validate_size(ranks)
    sections = describe_environment(options, timeout)
    if not as_json:  # Before the self-test, which may hang on untested hardware.
        for title, fields in sections.items():
            click.echo(title.capitalize())
            print_fields(
                {f"  {name}": "not found" if value is None else value for name, value in fields.items()}
            )
            click.echo()
        click.echo(f"Checking every collective on {ranks} rank{'s' * (ranks > 1)}")

    result = run_self_test(ranks, option_values | {"timeout": timeout}, is_cann=is_cann)
    if as_json:
        print_json({**sections, "ranks": ranks, **asdict(result), "ok": result.ok})
    else:
        if result.checks:
            rows = (
                (check.collective, check.calls, len(check.kernels), "\n".join(check.problems) or "ok")
                for check in result.checks
            )
            print_table(_COLUMNS, rows, right=("calls", "kernels"))
        if result.error:
            click.echo(f"\nThe job failed: {result.error}")
        click.echo(f"\nEvery result is correct on {result.machine}." if result.ok else "\nThe check failed.")
    if not result.ok:
        raise click.exceptions.Exit(1)
