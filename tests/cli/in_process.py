"""Runs a command that starts no ranks in the test's own process."""

from click.testing import CliRunner

from pyhccl_aiv._cli import main


def invoke_cli(command, *words, input=None, status=0):
    result = CliRunner().invoke(
        main, [*command.split(), *map(str, words)], input=input, catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def split_lines(output):
    return [" ".join(line.split()) for line in output.splitlines()]
