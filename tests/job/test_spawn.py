import asyncio
import functools
import os
import random
import sys
import threading
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv


@dataclass
class Point:
    x: int


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_closure_results_are_in_rank_order():
    offset = 10
    results = aiv.spawn(lambda comm, scale: Point(comm.rank * scale + offset + fibonacci(comm.size)), 5, 100)
    assert results == [Point(rank * 100 + 15) for rank in range(5)]


def test_single_rank_job_returns_one_result():
    assert aiv.spawn(lambda comm: (comm.rank, comm.size), 1) == [(0, 1)]


def test_large_and_pooled_arrays_round_trip():
    def main(comm, data):
        data += comm.rank
        pooled = comm.empty((3, 1000), np.int32)
        pooled[:] = comm.rank
        return data, pooled

    data = np.arange(4_000_000)
    for rank, (shifted, pooled) in enumerate(aiv.spawn(main, 2, data)):
        np.testing.assert_array_equal(shifted, data + rank)
        np.testing.assert_array_equal(pooled, np.full((3, 1000), rank))
        assert shifted.flags.writeable


def test_ranks_inherit_environment_directory_and_path(monkeypatch, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "late_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE_VARIABLE", "set")

    def main(comm):
        import late_module

        return late_module.VALUE, os.getcwd(), os.environ["LATE_VARIABLE"], sys.argv

    assert aiv.spawn(main, 2) == [(7, str(tmp_path), "set", sys.argv)] * 2


def test_ranks_have_distinct_seeds():
    draw = np.random.default_rng  # Has the fork server import numpy.random before it forks.
    rows = aiv.spawn(lambda comm: (np.random.rand(), random.random(), draw().random()), 3)
    assert len({number for row in rows for number in row}) == 9


def get_blas_threads(comm):
    import threadpoolctl

    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}, os.sched_getaffinity(0)


def test_ranks_divide_cores_without_pinning(default_threads):
    cores = os.sched_getaffinity(0)
    assert aiv.spawn(get_blas_threads, 2) == [({min(max(1, len(cores) // 2), 64)}, cores)] * 2


def test_explicit_thread_count_is_kept(default_threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert aiv.spawn(lambda comm: os.environ["OMP_NUM_THREADS"], 2) == ["7", "7"]


def test_output_is_forwarded_to_replaced_stdout_in_whole_lines(capsys):
    def main(comm):
        for line in range(2000):
            print("rank", comm.rank, "→", line)
        print("unfinished", end="", file=sys.stderr)

    aiv.spawn(main, 3)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == sorted(f"rank {r} → {line}" for r in range(3) for line in range(2000))
    assert err == "unfinished" * 3


def test_concurrent_jobs_are_isolated_and_leak_nothing():
    def main(comm, job):
        return comm.all_gather(np.array([job], np.int32)).tolist()

    this = psutil.Process()
    before = this.num_fds(), this.children()
    results = {}
    threads = [
        threading.Thread(target=lambda job=job: results.update({job: aiv.spawn(main, 2, job)}))
        for job in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {job: [[job, job]] * 2 for job in range(3)}
    assert this.num_fds() <= before[0]
    assert this.children() == before[1]


def test_rank_can_spawn_nested_job():
    def main(comm):
        inner = aiv.spawn(lambda inner: (inner.rank, inner.size), 3)
        comm.barrier()
        return inner

    assert aiv.spawn(main, 2) == [[(0, 3), (1, 3), (2, 3)]] * 2


def test_script_and_module_need_no_main_guard(write_program, run_command):
    write_program(
        "def main(comm):\n    return comm.rank\nprint('module', aiv.spawn(main, 2))", "unguarded.py"
    )
    result = run_command(
        sys.executable, write_program("import unguarded\nprint(aiv.spawn(unguarded.main, 3))")
    )
    assert (result.stdout, result.stderr) == ("module [0, 1]\n[0, 1, 2]\n", "")


def test_traceback_shows_notebook_source(monkeypatch):
    import linecache

    source = "def main(comm):\n    raise KeyError(comm.size)\n"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(source), None, source.splitlines(True), "<cell-1>"))
    cell = {"__name__": "__main__"}
    exec(compile(source, "<cell-1>", "exec"), cell)
    with pytest.raises(KeyError) as caught:
        aiv.spawn(cell["main"], 1)
    assert "raise KeyError(comm.size)" in str(caught.value.__cause__)


def test_caller_may_have_used_torch_threads():
    import torch

    def main(comm, x):
        torch.set_num_threads(2)
        return (x @ x).sum(), torch.rand(1).item()

    x = torch.ones(300, 300)
    expected = (x @ x).sum()
    (first, first_draw), (second, second_draw) = aiv.spawn(main, 2, x)
    assert first == second == expected
    assert first_draw != second_draw


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "text"),
    [
        ((2, print), {}, TypeError, "fn must be callable"),
        ((print, 0), {}, ValueError, "not 0"),
        ((print, 2.0), {}, TypeError, "size must be an integer"),
        ((print, 769), {}, ValueError, "768"),
        ((print, 2), {"timeot": 1}, TypeError, "no option 'timeot'; the options are timeout, "),
        ((asyncio.sleep, 2), {}, TypeError, "plain function"),
        ((print, 2), {"timeout": -1}, ValueError, "timeout"),
        ((print, 2, threading.Lock()), {}, TypeError, "cannot send .*lock"),
    ],
)
def test_invalid_arguments_are_rejected_before_ranks_start(arguments, options, kind, text):
    with pytest.raises(kind, match=text) as caught:
        aiv.spawn(*arguments, **options)
    assert not hasattr(caught.value, "rank")


def test_ranks_inherit_ml_dtypes_names():
    import ml_dtypes  # noqa: F401

    assert aiv.spawn(lambda comm: np.dtype("bfloat16").itemsize, 2) == [2, 2]
