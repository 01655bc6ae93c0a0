import json
import sys

import pytest
from click.testing import CliRunner

import pyhccl_aiv as aiv
from pyhccl_aiv._cli import main
from tests.cli.in_process import invoke_cli

OPS = sorted({kernel.op for kernel in aiv.kernels()})


def test_sizes_and_bandwidths_follow_nccl_tests(run_cli):
    words = f"bench {' '.join(OPS)} -n 4 -b 1K -e 100K -f 8 -d bf16 -o max -r 3 --iters 2 --pooled --json"
    rows = json.loads(run_cli(words).stdout)["rows"]
    assert [(row["collective"], row["size"]) for row in rows] == [
        (op, size) for op in OPS for size in (1024, 8192, 65536)
    ]
    for row in rows:
        chunk_count, factor = {"all_reduce": (1, 1.5), "broadcast": (1, 1)}.get(row["collective"], (4, 0.75))
        assert (row["count"] * 2 * chunk_count, row["iters"], row["wrong"]) == (row["size"], 2, 0)
        assert row["algbw"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        assert row["busbw"] == pytest.approx(factor * row["algbw"])
        assert row["kernel"] == f"aiv_{row['collective']}_bfloat16_t"


def test_table_and_plot_are_written(run_cli, tmp_path):
    title, header, *rows = run_cli("bench AllToAllV -b 0 -e 64 -d half --plot sweep.svg").stdout.splitlines()
    assert title.startswith("all_to_all_v on 2 ranks of the mock")
    assert header.split()[-3:] == ["busbw", "(GB/s)", "#wrong"]
    assert [row.split()[:3] for row in rows] == [
        [str(size), str(size // 4), "float16"] for size in (4, 16, 64)
    ]
    assert "Bus bandwidth" in (tmp_path / "sweep.svg").read_text()


def test_plot_without_matplotlib_names_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[plot]"' in invoke_cli("bench --plot", tmp_path / "sweep.png", status=1)


def test_wrong_result_fails_bench(run_cli, faulty_cann):
    faulty_cann("SHORT_COPIES")
    result = run_cli("bench allreduce --runtime cann -b 64K -e 256K --iters 1", status=1)
    assert [row.split()[-1] for row in result.stdout.splitlines()[2:]] == ["0", "2"]
    assert "2 elements were wrong" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-b 2M -e 1M", "--minbytes (2 MiB) is above --maxbytes (1 MiB)"),
        ("-r 2", "only 2 ranks"),
        ("--plot sweep", "must end in .png"),
        ("--plot nowhere/sweep.png", "no directory 'nowhere'"),
        ("sendrecv", "the collectives are"),
        ("-b 100T", "lower --maxbytes"),
    ],
)
def test_invalid_options_are_rejected(words, message):
    result = CliRunner().invoke(main, ["bench", *words.split()], catch_exceptions=False)
    assert result.exit_code != 0 and message in result.output
