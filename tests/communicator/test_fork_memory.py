"""Pooled arrays across a fork: both processes see ordinary copy-on-write memory."""

import contextlib
import os
import resource
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv
from tests.support.processes import Process
from tests.support.waiting import has_exited, wait_until

MIB = 2**20
COUNT = 2**18 + 3


def create_filled(comm, value, count=COUNT):
    array = comm.empty(count, np.int32)
    array[:] = value
    return array


def start_child(*arrays):
    """Forks a child. A request fills the arrays, unless it is None, and returns their distinct values."""

    def handle_requests(connection):
        while True:
            if (value := connection.recv()) is not None:
                for array in arrays:
                    array[:] = value
            connection.send([np.unique(array).tolist() for array in arrays])

    return Process(handle_requests)


def is_shared(array):
    """Returns whether the array is in a shared mapping, which peers need to access it without staging."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = line.split()[:2]
        start, end = (int(each, 16) for each in addresses.split("-"))
        if start <= array.ctypes.data < end:
            return permissions.endswith("s")
    raise AssertionError("the array is not mapped")


def count_heap_bytes(comm):
    """Returns the committed bytes of all ranks' device memory."""
    comm.barrier()
    files = [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:pyhccl_aiv-" in os.path.realpath(fd)]
    total = sum(fd.stat().st_blocks * 512 for fd in files)
    comm.barrier()
    return total


@contextlib.contextmanager
def lower_limit(limit, value):
    previous = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, previous)


@pytest.mark.ranks(2, timeout=60)
def test_parent_and_children_never_see_each_others_writes(comm):
    x, out = create_filled(comm, 1), create_filled(comm, 0)
    with comm.capture() as graph:
        comm.all_reduce(x, out=out)
    with start_child(x, out) as first:
        x[:] = 2
        graph.replay()
        assert (out == 4).all()
        with start_child(x, out) as second:
            assert first.request(None) == [[1], [0]]
            assert first.request(7) == [[7], [7]]
            x[:] = 3 + comm.rank
            assert (comm.all_reduce(x, out=out, async_op=True).wait() == 7).all()
            first.close()
            comm.all_to_all(x[: COUNT - 1], out=out[: COUNT - 1])
            assert np.array_equal(out[: COUNT - 1], np.repeat([3, 4], COUNT // 2))
            assert (comm.all_reduce(x, out=x) == 7).all()
            assert second.request(None) == [[2], [4]]
    graph.replay()
    assert (out == 14).all()


@pytest.mark.ranks(2, timeout=60)
def test_only_one_rank_forking_keeps_results_right(comm):
    x, out = create_filled(comm, 0), create_filled(comm, 0, 2 * COUNT)
    with start_child() if comm.rank == 0 else contextlib.nullcontext():
        x[:] = comm.rank + 1
        assert np.array_equal(comm.all_gather(x, out=out), np.repeat([1, 2], COUNT))
        assert (comm.all_reduce(x) == 3).all()
        assert (comm.broadcast(x) == 1).all()


@pytest.mark.ranks(2, timeout=60)
def test_freed_block_is_not_reused_until_the_last_descendant_exits(comm):
    arrays = [create_filled(comm, 1, 4 * MIB)]
    bytes_before = count_heap_bytes(comm)

    def run_daemon(connection):
        if os.fork() != 0:
            return
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, 1024)
        connection.send(os.getpid())
        connection.recv()
        connection.send(np.unique(arrays[0]).tolist())
        os._exit(0)

    with Process(run_daemon) as child:
        grandchild_pid = child.receive()
        child.wait_for_exit()
        arrays.clear()
        for _ in range(2):
            assert (comm.all_gather(create_filled(comm, 2, 2 * MIB)) == 2).all()
            aiv.trim_cache()
        assert child.request(None) == [1]
    wait_until(lambda: has_exited(grandchild_pid))
    aiv.trim_cache()
    assert count_heap_bytes(comm) < bytes_before - 24 * MIB


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.parametrize("collective", ["all_reduce", "all_to_all"])
def test_fork_during_a_collective_keeps_the_result_and_the_childs_view(comm, collective, tmp_path):
    x, out, forked = create_filled(comm, 5, 2**18), create_filled(comm, 0, 2**18), tmp_path / "forked"
    expected = 10 if collective == "all_reduce" else 5
    comm.barrier()
    if comm.rank == 1:
        wait_until(forked.exists)
        assert (getattr(comm, collective)(x, out=out) == expected).all()
        return
    work = getattr(comm, collective)(x, out=out, async_op=True)
    time.sleep(0.1)  # Lets the kernel publish both arrays. The assertions hold if it has not.
    with start_child(x, out) as child:
        view = child.request(None)
        forked.touch()
        assert (work.wait() == expected).all()
        x[:] = 6
        assert child.request(None) == view
        assert view[0] == [5]
        assert child.request(9) == [[9], [9]]
        assert (x == 6).all() and (out == expected).all()


@pytest.mark.unsanitized
@pytest.mark.ranks(2, timeout=60)
def test_fork_needs_no_memory_for_live_arrays(comm):
    def read_pss_bytes(pid):
        return psutil.Process(pid).memory_full_info().pss

    result = comm.all_gather(np.ones(32 * MIB, np.int8))
    assert result.min() == 1
    heap_bytes, pss_bytes = count_heap_bytes(comm), read_pss_bytes(os.getpid())
    with Process(lambda connection: (connection.send(result.min()), connection.recv())) as child:
        assert child.receive() == result.min() == 1
        assert read_pss_bytes(os.getpid()) + read_pss_bytes(child.pid) - pss_bytes < result.nbytes // 2
        assert count_heap_bytes(comm) - heap_bytes < MIB


@pytest.mark.unsanitized
@pytest.mark.ranks(2, timeout=60)
@pytest.mark.parametrize("limit", ["little address space", "address space exceeded", "no descriptors"])
def test_child_keeps_its_view_when_the_fork_runs_at_a_limit(comm, limit):
    result = comm.all_gather(np.ones(16 * MIB, np.int8))
    reader, writer = os.pipe()
    used_bytes = psutil.Process().memory_info().vms
    with lower_limit(
        *{
            "little address space": (resource.RLIMIT_AS, used_bytes + 4 * MIB),
            "address space exceeded": (resource.RLIMIT_AS, used_bytes // 2),
            "no descriptors": (resource.RLIMIT_NOFILE, 0),
        }[limit]
    ):
        pid = os.fork()
    if pid == 0:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0 if result.min() == result.max() == 1 else 1)
    result[:] = 2
    del result
    aiv.trim_cache()
    assert (comm.all_gather(np.full(16 * MIB, 3, np.int8)) == 3).all()
    os.close(writer)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.unsanitized
@pytest.mark.ranks(1, timeout=120)
def test_fork_with_many_scattered_arrays_stays_below_the_mapping_limit(comm):
    arrays = [create_filled(comm, index, 1) for index in range(80_000)][::2]

    def is_intact(values):
        return np.array_equal(np.concatenate(values), np.arange(0, 80_000, 2))

    with Process(lambda connection: connection.recv() and is_intact(arrays)) as child:
        assert is_intact(arrays)
        del arrays[::2]
        replacements = [create_filled(comm, -1, 1) for _ in range(1000)]
        assert Path("/proc/self/maps").read_text().count("\n") < 5000
        child.connection.send(True)
        assert child.get_result()
    arrays.clear()
    replacements.clear()
    aiv.trim_cache()
    assert count_heap_bytes(comm) < MIB


@pytest.mark.ranks(2, timeout=60)
def test_array_is_shared_again_by_a_whole_array_call_after_the_child_exits(comm):
    x, out, padded = create_filled(comm, 1), create_filled(comm, 0), create_filled(comm, 1)
    with start_child():
        x[::2] = 2
        comm.all_reduce(x, out=out)
        assert not is_shared(x) and not is_shared(out)
        assert is_shared(create_filled(comm, 0))
    x[1::2] = 2
    assert (comm.all_reduce(x, out=out) == 4).all()
    assert is_shared(x) and is_shared(out) and (x == 2).all()

    # Another thread may be writing the rows that a call does not cover.
    comm.all_reduce(padded[:-1])
    comm.all_to_all_v(padded, [8, 8], [8, 8], send_displs=[0, COUNT - 8])
    assert not is_shared(padded)


@pytest.mark.ranks(1, timeout=60)
def test_fork_covers_the_arrays_of_a_runtime_that_was_loaded_later(comm, tmp_path):
    first = create_filled(comm, 1)
    os.environ["ASCEND_HOME_PATH"] = str(shutil.copytree(aiv.mock.home(), tmp_path / "cann"))
    comm.close()
    second = create_filled(aiv.init(runtime="cann"), 2)
    assert aiv.mock.resources().allocations == 1
    with start_child(first, second) as child:
        first[:] = second[:] = 3
        assert child.request(None) == [[1], [2]]
