"""The `pyhccl-aiv` command. Each subcommand is the `command` of the module with its name."""

import importlib

import click

from ..errors import HcclError

_COMMANDS = ("run", "doctor", "bench", "kernels", "explain", "decode", "moe")


class _LazyGroup(click.Group):
    """Imports only the requested subcommand, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits silently when the pipe's reader has closed it.
        except (HcclError, ValueError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pyhccl_aiv")
def main() -> None:
    """Run, inspect and measure HCCL's AIV collectives."""
