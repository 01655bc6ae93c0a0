"""Parameter types and options that several commands share."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import click

from .._core import dtypes

_SIZE_PATTERN = re.compile(r"([0-9][0-9_]{0,25}(?:\.[0-9]{1,12})?) *(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Parses `4096`, `64K`, `1.5 MiB` or `2GB`. Every unit is a power of 1024, as in nccl-tests."""
    match = _SIZE_PATTERN.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 64K or 1MiB")
    power = " kmgt".index((match[2] or " ").lower())
    size: Fraction = Fraction(match[1].replace("_", "")) * 1024**power
    if size.denominator != 1:
        raise ValueError(f"{text!r} is not a whole number")
    return int(size)


def parse_sizes(text: str) -> list[int]:
    """Parses `3,0,4K`, `3 0 4096` or `[3, 0, 4096]`."""
    return [parse_size(entry) for entry in re.split(r"\s*,\s*|\s+", text.strip("[]() \t\r\n,"))]


def parse_matrix(text: str) -> list[list[int]]:
    """Parses `1,2;3,4` or `[[1, 2], [3, 4]]`."""
    return [parse_sizes(row) for row in re.split(r";|\]\s*,?\s*\[", text.strip("; \t\r\n"))]


class _ParsedType(click.ParamType):  # type: ignore[type-arg] # It is generic only in recent releases.
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_op(text: str) -> str:
    from ..launcher._table import parse_collective_name

    return parse_collective_name(text)


SIZE = _ParsedType("size", parse_size)
SIZES = _ParsedType("list", parse_sizes)
MATRIX = _ParsedType("matrix", parse_matrix)
DTYPE = _ParsedType("dtype", dtypes.parse_dtype)
"""Converts to a `dtypes.DataType`."""
OP = _ParsedType("op", _parse_op)
"""Converts to the name of one of the nine collectives."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
runtime_option = click.option(
    "--runtime",
    type=click.Choice(["auto", "mock", "cann"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto is CANN where there is an NPU, else the mock.",
)


def job_options[Command: Callable[..., None]](command: Command) -> Command:
    """Adds the options of `aiv.init`, which the command receives under the same names."""
    for option in (
        click.option(
            "--deterministic/--no-deterministic", default=None, help="Reduce in the device's fixed order."
        ),
        click.option("--buffer-size", type=SIZE, help="HCCL's buffer on each rank, such as 64MiB."),
        click.option("--servers", type=int, help="Number of servers that the mock emulates."),
        click.option("--device", metavar="910B|910_93", help="The device that the mock emulates."),
        runtime_option,
        click.option(
            "--timeout", type=float, metavar="SECONDS", help="Time that a rank waits for the others."
        ),
    ):
        command = option(command)
    return command
