"""`pyhccl-aiv decode`."""

import json
import random
import struct

import pytest
from click.testing import CliRunner

import pyhccl_aiv as aiv
from pyhccl_aiv._cli import main
from tests.cli.in_process import invoke_cli, split_lines
from tests.launcher.fixtures import clear_hccl_variables  # noqa: F401

PLAN = aiv.explain("all_to_all_v", dtype="bf16", size=2, send_counts=[3, 0x4142], recv_counts=[3, 0x7C20])


def test_decode_reverses_explain(tmp_path):
    dump = tmp_path / "args.bin"
    explained = json.loads(
        invoke_cli("explain all_to_all_vc -n 2 --send-count-matrix 1,2;3,4 --json --dump", dump)
    )
    decoded = json.loads(invoke_cli("decode --json", dump))
    assert (
        decoded["fields"]
        == explained["fields"]
        == json.loads(invoke_cli("decode --json -", input=explained["args"]))["fields"]
    )
    assert explained["kernel"] in decoded["kernels"]
    assert "384 sendCountMatrix [1, 2, 3, 4]" in split_lines(invoke_cli("decode", dump))
    assert "needs dataType 3, not 4" in invoke_cli("decode --kernel aiv_all_to_all_vc_half", dump)


def split_rows(args, width=16):
    return [(offset, args[offset : offset + width]) for offset in range(0, len(args), width)]


def as_text(row):
    return "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)


def format_xxd(args):
    return "".join(
        f"{offset:08x}: {row.hex(' ', 2):<39}  {as_text(row)}\n" for offset, row in split_rows(args)
    )


def format_hexdump(args):
    output, previous = [], None
    for offset, row in split_rows(args):
        if row != previous:
            output.append(f"{offset:08x}  {row[:8].hex(' ')}  {row[8:].hex(' '):<23}  |{as_text(row)}|")
        elif output[-1] != "*":
            output.append("*")
        previous = row
    return "\n".join([*output, f"{len(args):08x}\n"])


def format_gdb(args):
    def words(row):
        return "\t".join(f"0x{word:016x}" for (word,) in struct.iter_unpack("<Q", row))

    return "".join(
        f"{0x7FFC1000 + offset:#x} <args+{offset}>:\t{words(row)}\n" for offset, row in split_rows(args)
    )


FORMS = {
    "xxd": format_xxd,
    "hexdump": format_hexdump,
    "gdb": format_gdb,
    "wrapped": lambda args: args.hex("\n", -30).upper(),
    "c array": lambda args: ", ".join(f"0x{byte:02x}" for byte in args),
    "windows": lambda args: "\ufeff" + format_xxd(args).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_decode_accepts_each_dump_format(form):
    assert json.loads(invoke_cli("decode --json -", input=FORMS[form](PLAN.args)))["fields"] == PLAN.fields


@pytest.mark.parametrize(
    ("dump", "reason"),
    [
        (b"", "0 bytes are not"),
        (PLAN.args[:-1], "2951 bytes are not"),
        (b"00 00\n*\n01", "line 2 of the dump leaves out repeated rows"),
        (b"00 0g", "line 1 of the dump has '0g'"),
        (
            format_xxd(PLAN.args).replace("00000010", "00000020").encode(),
            "line 2 of the dump starts at byte 32",
        ),
        (PLAN.args.hex().encode("utf-16"), "UTF-16"),
        (bytes(2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_rejects_invalid_dumps(dump, reason):
    assert reason in invoke_cli("decode -", input=dump, status=1)


def test_decode_reports_swapped_bytes():
    words = " ".join(row[::-1].hex() for _, row in split_rows(PLAN.args, 4))
    assert "may be swapped" in invoke_cli("decode -", input=words)


def test_decode_does_not_crash_on_fuzzed_dumps():
    rng = random.Random(0)
    small = aiv.explain("all_gather", dtype="half", size=2, count=1, device="910_93", servers=2).args
    statuses = set()
    for _ in range(300):
        args = rng.choice([small, rng.randbytes(rng.choice([136, 384]))])
        dump = bytearray(rng.choice([args, *(form(args).encode() for form in FORMS.values())]))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(dump))
            dump[at : at + rng.randrange(3)] = rng.choice([b"", b"*\n", b"\nffffffff:", rng.randbytes(2)])
        statuses.add(
            CliRunner().invoke(main, ["decode", "-"], input=bytes(dump), catch_exceptions=False).exit_code
        )
    assert statuses == {0, 1}


@pytest.mark.parametrize(("servers", "options"), [(1, ""), (2, "--release 8.5")])
def test_decode_reads_the_structs_of_8_5(servers, options):
    plan = aiv.explain(
        "all_gather", dtype="half", size=2, count=1, device="910_93", servers=servers, release="8.5"
    )
    decoded = json.loads(invoke_cli(f"decode --json {options} -", input=plan.args))
    assert decoded["fields"] == plan.fields and plan.kernel.name in decoded["kernels"]
