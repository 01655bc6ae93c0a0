"""Jobs under limits on open files, address space and memory."""

import resource
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv
from tests.support.waiting import wait_until

pytestmark = pytest.mark.unsanitized
MIB = 2**20

COLLECTIVES_SCRIPT = """
    import numpy as np, pyhccl_aiv as aiv

    comm = aiv.init()
    size, total = comm.size, sum(range(comm.size))
    for count in (8, 2**16, 2**23):
        rows = count // size
        for allocate in (np.empty, comm.empty):
            x = allocate(rows * size, np.float32)
            x[:] = comm.rank
            assert (comm.all_reduce(x) == total).all()
            assert (comm.reduce_scatter(x) == total).all()
            for received in (comm.all_gather(x[:rows]), comm.all_to_all_v(x, [rows] * size, [rows] * size)):
                assert (received.reshape(size, rows) == np.arange(size)[:, None]).all()
            assert (comm.broadcast(x, root=1) == 1).all()
    del x, received

    # Freed arrays return their address space, to the pool's later requests and to NumPy.
    for megabytes in (200, 300, 250, 100, 280):
        comm.empty(megabytes << 20, np.uint8)
        np.empty(megabytes << 20, np.uint8)
    try:
        comm.empty(1 << 30, np.uint8)
    except MemoryError as error:
        print(error)
    assert comm.all_reduce(np.ones(1))[0] == size
"""


def count_mappings():
    return Path("/proc/self/maps").read_text().count("\n")


@pytest.mark.ranks(2, timeout=120)
def test_1000_open_communicators_use_few_resources(comm):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    process, x = psutil.Process(), np.ones(4096, np.int32)
    comm.all_reduce(x)
    rss_before, mappings_before = process.memory_info().rss, count_mappings()
    threads_before, descriptors_before = process.num_threads(), process.num_fds()

    groups = [comm.split(0) for _ in range(1000)]
    for index, group in enumerate(groups):
        assert (group.all_reduce(x * index) == 2 * index).all()
    works = [group.all_reduce(x, async_op=True) for group in groups]
    assert all((work.wait() == 2).all() for work in works)
    wait_until(lambda: process.num_threads() <= threads_before + 2)
    assert process.num_fds() < descriptors_before + 10
    assert process.memory_info().rss - rss_before < 256 * MIB
    assert count_mappings() - mappings_before < 5000
    assert (comm.all_gather(np.ones(8 * MIB, np.int8)) == 1).all()

    for group in groups:
        group.close()
    assert aiv.mock.resources().exports == 1


@pytest.mark.parametrize(("size", "strict"), [(2, 0), (2, 1), (8, 0)])
def test_collectives_run_under_a_1_gib_address_space_limit(write_script, run_command, size, strict):
    job = (sys.executable, "-m", "pyhccl_aiv", "run", "-n", size, write_script(COLLECTIVES_SCRIPT))
    environment = {"PYHCCL_AIV_MOCK_STRICT": str(strict), "OMP_NUM_THREADS": "1"}
    result = run_command("bash", "-c", 'ulimit -v 1048576 && exec "$@"', "bash", *job, env=environment)
    assert result.stdout.count("ulimit -v limits this process to 1024 MiB") == size


@pytest.mark.ranks(2, timeout=60)
def test_arrays_beyond_physical_memory_are_rejected_before_they_are_touched(comm):
    arrays = []
    with pytest.raises(MemoryError, match="device memory is limited to"):
        for _ in range(9):
            arrays.append(comm.empty(psutil.virtual_memory().total // 8, np.uint8))
    arrays.clear()
    assert comm.all_reduce(np.ones(1))[0] == 2
