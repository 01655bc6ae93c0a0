"""`pyhccl-aiv explain`, and the parsers of its options."""

import pytest

from pyhccl_aiv._cli import _params
from tests.cli.in_process import invoke_cli, split_lines
from tests.launcher.fixtures import clear_hccl_variables  # noqa: F401


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("64", 64),
        ("64B", 64),
        ("64k", 65536),
        ("1MiB", 2**20),
        (" 1.5 GB ", 3 << 29),
        ("1_000", 1000),
    ],
)
def test_parse_size_accepts_units(text, size):
    assert _params.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,000", "1.5", "K", "1iB", "4 bits"])
def test_parse_size_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="is not a"):
        _params.parse_size(text)


def test_lists_and_matrices_are_parsed():
    assert all(_params.parse_sizes(text) == [3, 0, 1024] for text in ("3,0,1K", "[3, 0, 1024]", "3 0 1024,"))
    assert all(
        _params.parse_matrix(text) == [[1, 2], [3, 4]]
        for text in ("1,2;3,4", "[[1, 2], [3, 4]]", "[[1 2]\n [3 4]]")
    )
    with pytest.raises(ValueError):
        _params.parse_sizes("1,,2")


def test_explain_prints_launch_and_members():
    output = split_lines(invoke_cli("explain AllReduce -n 8 -d bf16 --bytes 16M -o max --timeout 1836"))
    assert output[:6] == [
        "kernel aiv_all_reduce_bfloat16_t in hccl_aiv_all_reduce_op.o",
        "stub key 0x20000b00000",
        "blocks 16",
        "buffersIn the CCL buffer, 200 MiB",
        "buffersOut each rank's flags",
        "timeout 1090921618 us: 1836 s was reduced to 254 steps of the device's timer, each 4294967 us",
    ]
    assert {"280 len 8388608", "292 reduceOp 2 max"} <= set(output)


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ("all_reduce -n 2 -c 8 -d int64", 1, "reduce only int8"),
        ("all_reduce -n 2", 1, "needs count"),
        ("all_reduce -n 2 -b 6", 2, "not a whole number of float32"),
        ("all_reduce -n 2 -b 8 -c 2", 2, "not both"),
        ("all_reduce -n 2 -c 8 -d real", 2, "they take int8"),
        ("all_reduce -n 2 -c 8 --timeout nan", 1, "timeout must be"),
        ("gather -n 2 -c 8", 2, "the collectives are"),
    ],
)
def test_explain_rejects_invalid_options(options, status, reason):
    assert reason in invoke_cli(f"explain {options}", status=status)


def test_explain_takes_a_release_and_prints_the_deviation():
    output = split_lines(invoke_cli("explain all_gather -n 2 -d int64 -c 3 --release 8.5"))
    assert output[0] == "kernel aiv_all_gather_uint32_t in hccl_aiv_op_ascend910B.o"
    assert {"280 len 6", "304 isOpBase 1 op-base mode"} <= set(output)
    assert any(line.startswith("differs from HCCL each element is sent as two uint32") for line in output)
