import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

import pyhccl_aiv as aiv

PRINT_RANK = "import pyhccl_aiv as aiv; comm = aiv.init(); print(comm.rank, comm.size)"


def test_init_without_launcher_creates_single_rank_job(run_command):
    assert run_command(sys.executable, "-c", PRINT_RANK).stdout == "0 1\n"


@pytest.mark.ranks(2, timeout=50)
def test_init_returns_open_communicator_unless_options_differ(comm):
    assert aiv.init() is comm
    assert aiv.init(timeout=50.0, runtime="auto", device="910B", buffer_size=200 << 20) is comm
    with pytest.raises(ValueError, match=r"init\(timeout=7\).*already open with timeout=50"):
        aiv.init(timeout=7)
    comm.barrier()


@pytest.mark.ranks(3)
def test_init_after_close_or_failure_creates_new_communicator(comm):
    comm.close()
    second = aiv.init(timeout=40)
    assert second is not comm
    with pytest.raises(aiv.MismatchError):
        second.all_reduce(np.ones(4, np.float32), "max" if comm.rank else "sum")
        second.barrier()
    third = aiv.init()
    assert third is not second
    assert aiv.all_gather(np.array([third.rank], np.int32)).tolist() == [0, 1, 2]


@pytest.mark.ranks(2)
def test_init_in_child_of_rank_creates_single_rank_job(comm):
    assert subprocess.check_output([sys.executable, "-c", PRINT_RANK], text=True) == "0 1\n"
    forked = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(10 + aiv.init().size))
    forked.start()
    forked.join()
    assert forked.exitcode == 11
    comm.barrier()


@pytest.mark.parametrize("absent", [0, 2])
def test_init_detects_exited_rank(absent):
    def main(comm):
        comm.close()
        if comm.rank != absent:
            with pytest.raises(aiv.PeerLostError) as caught:
                aiv.init()
            return str(caught.value)

    messages = aiv.spawn(main, 3)
    assert f"rank {absent} exited without joining" in messages[1] or "ranks 0, 2 exited" in messages[1]
