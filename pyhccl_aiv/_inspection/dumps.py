"""Reads a dumped argument struct, and says which kernels it could be for."""

import re

from .._native import launcher as _native
from ..launcher import Kernel, unpack
from ..launcher._arguments import STRUCT_SIZES
from ..launcher._table import get_release_kernels
from .call import NO_REDUCE_OP

MAX_DUMP_BYTES = 1 << 20
_MAX_STRUCT_BYTES = max(STRUCT_SIZES)

# Rows that begin with their address. The first two end with the same bytes as text.
_ROWS = (
    re.compile(r"(?P<address>[0-9a-f]{8}): (?P<data>(?:[0-9a-f]{2,} )+) .*", re.IGNORECASE),  # xxd
    re.compile(r"(?P<address>[0-9a-f]{8})  (?P<data>[0-9a-f ]+)\|.*\|", re.IGNORECASE),  # hexdump -C
    re.compile(r"(?P<address>(?:0x)?[0-9a-f]+)(?: <.*>)?:(?P<data>.*)", re.IGNORECASE),  # gdb's x
)


def read_dump(dump: bytes) -> bytes:
    """Takes the bytes themselves, or as text: plain hex, or the output of xxd, `hexdump -C` or gdb's `x/`."""
    if len(dump) > MAX_DUMP_BYTES:
        raise ValueError(
            f"the dump is over 1 MiB, but a kernel's arguments are at most {_MAX_STRUCT_BYTES} bytes"
        )
    if dump.startswith((b"\xff\xfe", b"\xfe\xff")) and len(dump) not in STRUCT_SIZES:
        raise ValueError("the dump is UTF-16 text; save it as UTF-8")
    if b"\0" in dump:  # Every struct has zero bytes, and no text has.
        return dump
    return _read_text(dump.decode("utf-8-sig", errors="replace"))


def find_matching_kernels(args: bytes, release: str) -> list[Kernel]:
    """The struct does not name its kernel, but its size, data type and reduce op narrow the choice."""
    fields = unpack(args, release=release)
    reduces = fields["reduceOp"] != NO_REDUCE_OP
    return [
        kernel
        for kernel in get_release_kernels(release).values()
        if (kernel.layout.size, kernel.data_type.code) == (len(args), fields["dataType"])
        and ("reduce" in kernel.op) == reduces
    ]


def find_rejection_reason(kernel: Kernel, args: bytes, release: str) -> str | None:
    """Returns the launcher's reason to reject `args` for `kernel`, or None."""
    try:
        _native.validate_arguments(kernel.name, release, args)
    except ValueError as error:
        return str(error)
    return None


def _read_text(text: str) -> bytes:
    args = bytearray()
    row = b""
    start = None  # The address of the first byte, in a dump that has addresses.
    repeats = False
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line == "*" and start is None:
            raise ValueError(f"line {number} of the dump leaves out repeated rows; dump them all, with -v")
        if line in ("", "*"):
            repeats = repeats or line == "*"
            continue
        address, data = _split_row(line, has_addresses=start is not None)
        if address is not None:
            start = address if start is None else start
            gap = address - start - len(args)
            if repeats and row and 0 < gap <= _MAX_STRUCT_BYTES - len(args):
                args += row * (gap // len(row))
            if address - start != len(args):
                raise ValueError(
                    f"line {number} of the dump starts at byte {address - start}, not {len(args)}"
                )
        row, repeats = _read_hex(data, number), False
        args += row
    return bytes(args)


def _split_row(line: str, *, has_addresses: bool) -> tuple[int | None, str]:
    for pattern in _ROWS:
        if match := pattern.fullmatch(line):
            return int(match["address"], 16), match["data"]
    if has_addresses and re.fullmatch(r"[0-9a-fA-F]{8}", line):  # hexdump ends with the size.
        return int(line, 16), ""
    return None, line


def _read_hex(data: str, line_number: int) -> bytes:
    """A word with `0x` is a little-endian number, as gdb prints it. Other digits are bytes in order."""
    row = bytearray()
    for word in data.replace(",", " ").lower().split():
        try:
            row += bytes.fromhex(word[2:])[::-1] if word.startswith("0x") else bytes.fromhex(word)
        except ValueError:
            raise ValueError(
                f"line {line_number} of the dump has {word[:40]!r}, which is not whole bytes in hex"
            ) from None
    return bytes(row)
