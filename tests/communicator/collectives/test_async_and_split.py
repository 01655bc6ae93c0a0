"""Several calls, and several communicators, at once."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.support.waiting import wait_until


def test_async_call_progresses_without_wait(spawn):
    def body(comm):
        for dtype in (np.float32, np.complex64):  # The second needs the GIL for its arithmetic.
            work = comm.all_reduce(np.full(200_000, comm.rank + 1, dtype), async_op=True)
            wait_until(work.is_completed)
            assert (work.wait() == 3).all()
            assert work.wait() is work.wait()

    spawn(body, 2)


def test_starting_a_call_does_not_wait_for_the_peers():
    def body(comm):
        with comm.split(0) as other:
            if comm.rank == 0:
                work = comm.all_gather_v(np.zeros(1), async_op=True)
                assert not work.is_completed()
                other.barrier()
                return work.wait().tolist()
            other.barrier()
            return comm.all_gather_v(np.ones(2)).tolist()

    assert aiv.spawn(body, 2, timeout=60) == [[0, 1, 1]] * 2


def test_calls_run_in_the_order_in_which_they_were_made(spawn):
    def body(comm):
        x = np.ones(3, np.int32)
        works = [comm.all_reduce(x, out=x, async_op=True) for _ in range(10)]
        assert comm.all_gather(x).tolist() == [1024] * 6
        assert all(work.is_completed() for work in works)

        works = [comm.all_gather(np.array([index]), async_op=True) for index in range(100)]
        assert [work.wait()[1] for work in reversed(works)] == list(reversed(range(100)))

        comm.all_reduce(x, out=x, async_op=True)  # The Work is dropped.
        comm.close()
        assert x.tolist() == [2048] * 3

    spawn(body, 2)


def test_a_call_sees_what_an_earlier_one_writes_to_a_strided_array(spawn):
    def body(comm):
        x = np.ones(6, np.int32)
        comm.all_reduce(x[::2], out=x[::2], async_op=True)
        comm.all_reduce(x[::2], out=x[::2], async_op=True)
        return comm.all_reduce(x[::2]).tolist()

    assert spawn(body, 2) == [[8, 8, 8]] * 2


def test_counts_are_read_after_the_async_call_that_writes_them(spawn):
    def body(comm):
        x, twos = np.full(4, comm.rank), np.full(2, 2)
        for exchange in [
            lambda matrix: comm.all_to_all_vc(x, matrix),
            lambda matrix: comm.all_to_all_vc(x, list(matrix)),
            lambda matrix: comm.all_to_all_v(x, matrix[0], matrix[:, 1], async_op=True).wait(),
        ]:
            matrix = np.ones((2, 2), np.int64)
            comm.all_gather(twos, out=matrix, async_op=True)
            assert exchange(matrix).tolist() == [0, 0, 1, 1]

    spawn(body, 2)


def test_split_groups_by_color_and_orders_by_key(spawn):
    def list_members(comm, world):
        return comm.all_gather(np.array([world.rank])).tolist()

    def body(world):
        half = world.split(world.rank % 2, key=-world.rank)
        assert list_members(half, world) == [[4, 2, 0], [3, 1]][world.rank % 2]
        assert list_members(half, world)[half.rank] == world.rank
        nested = half.split(None if half.rank == 0 else -5)
        assert (nested and list_members(nested, world)) == [[2, 0], [1], [2, 0], None, None][world.rank]
        with pytest.raises(TypeError, match="color must be an integer"):
            world.split("red")
        assert {call.operation for call in half.history()[-2:]} == {"split"}
        world.close()  # Its groups stay usable.
        assert half.all_reduce(np.ones(1, np.float32)) == half.size

    spawn(body, 5)


@pytest.mark.ranks(4, servers=2)
def test_a_group_uses_the_kernels_of_its_own_servers(comm):
    for color, servers, kernel in [
        (comm.rank // 2, 1, "aiv_all_to_all_v_float"),
        (comm.rank % 2, 2, "aiv_all_to_all_v_sp_float"),
    ]:
        with comm.split(color) as group:
            group.all_to_all_v(np.ones(2, np.float32), [1, 1], [1, 1])
            assert (group.servers, group.history()[-1].kernel) == (servers, kernel)


def test_communicators_run_concurrently_on_the_mock():
    def reduce_repeatedly(comm):
        return [int(comm.all_reduce(np.full(3000, index, np.int32))[-1]) for index in range(50)]

    def body(world):
        groups = [world, world.split(world.rank // 2), world.split(world.rank % 2)]
        order = groups[::-1] if world.rank % 2 else groups  # The ranks need not agree on it.
        works = [group.all_reduce(np.ones(1, np.float32), async_op=True) for group in order]
        assert [work.wait()[0] for work in works] == [group.size for group in order]
        with ThreadPoolExecutor(3) as threads:
            for group, sums in zip(groups, threads.map(reduce_repeatedly, groups), strict=True):
                assert sums == [index * group.size for index in range(50)]

    aiv.spawn(body, 4, timeout=60)


def test_closed_groups_leak_no_resources(spawn):
    def body(comm):
        counts = []
        for _ in range(5):
            with comm.split(0) as group:
                group.barrier()
            counts.append(aiv.mock.resources())
        assert counts[-1] == counts[0]

    spawn(body, 2)


DAEMON = """
import contextlib, threading
import numpy as np, pyhccl_aiv as aiv

def call_forever(comm, call):
    while True:
        with contextlib.suppress(aiv.HcclError):
            call(comm)
        started.set()

def capture_nothing(comm):
    with comm.capture():
        pass

x = np.ones(6, np.complex64)[::2]
for call in (
    lambda comm: comm.all_reduce(x, out=x),
    lambda comm: comm.all_gather_v(x, async_op=True).wait(),
    lambda comm: aiv.trim_cache(),
    capture_nothing,
):
    started = threading.Event()
    threading.Thread(target=call_forever, args=(aiv.init().split(0), call), daemon=True).start()
    started.wait()
"""


def test_a_process_exits_cleanly_while_daemon_threads_are_in_calls(tmp_path):
    (script := tmp_path / "daemon.py").write_text(DAEMON)
    command = [sys.executable, "-m", "pyhccl_aiv", "run", "-n", "3", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_split_on_a_python_without_memfd_create(spawn):
    def body(comm):
        vars(os).pop("memfd_create", None)
        with comm.split(0) as group:
            return int(group.all_reduce(np.int32(1)))

    assert spawn(body, 2) == [2, 2]
