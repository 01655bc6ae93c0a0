"""Peers that die, exit or close early."""

import os
import random
import signal
import sys

import psutil
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import (
    assert_broken,
    expect_failure,
    generate_variants,
    label_case,
    recreate_communicator,
)
from tests.communicator.faults.steps import COLLECTIVES, Call
from tests.support.processes import Job, create_shared_array, schedule_kill
from tests.support.waiting import wait_until


def lose_last_rank(step, exit_mode, size=2):
    """The lost rank is not reaped until the others have raised."""
    ready = create_shared_array(size)
    cause = f"rank {size - 1} has died or exited"

    def body(comm):
        call = Call(comm, step)
        ready[comm.rank] = 1
        if comm.rank == size - 1:
            if exit_mode == "killed with a living child" and os.fork() == 0:
                wait_until(lambda: not ready[0])
                os._exit(0)
            wait_until(ready.all)
            os._exit(0) if exit_mode == "exits" else os.kill(os.getpid(), signal.SIGKILL)
        error = expect_failure(call, aiv.PeerLostError)
        assert f"{step.name} (call 1): {cause}" in str(error)
        assert comm.failure_origin == size - 1
        assert_broken(comm, aiv.PeerLostError, cause)
        comm.close()

    with Job(body, size) as job:
        try:
            job.get_results(killed=[size - 1])
        finally:
            ready[0] = 0


@pytest.mark.ranks(1)
@pytest.mark.usefixtures("either_mode")
def test_killed_or_exited_peer_raises_peer_lost():
    for index, step in enumerate(generate_variants(COLLECTIVES)):
        exit_mode = ["killed", "killed with a living child", "exits"][index % 3]
        with label_case((step, exit_mode)):
            lose_last_rank(step, exit_mode, size=3 if index % 5 == 0 else 2)


@pytest.mark.ranks(2, timeout=60)
def test_peer_that_closes_early_raises_peer_lost():
    for step in generate_variants(COLLECTIVES):
        comm = recreate_communicator()
        if comm.rank == 1:
            comm.close()
            with pytest.raises(aiv.HcclError, match="the communicator is closed"):
                Call(comm, step).run()
            continue
        with label_case(step):
            error = expect_failure(Call(comm, step), aiv.PeerLostError)
            assert f"{step.name} (call 2): rank 1 closed the communicator" in str(error)
            assert "rank 1: last finished all_reduce (call 1), then closed or exited" in str(error)
            assert_broken(comm, aiv.PeerLostError, "rank 1 closed")


@pytest.mark.ranks(1)
@pytest.mark.usefixtures("either_mode")
def test_peer_killed_after_its_call_does_not_fail_that_call():
    def body(comm, step):
        Call(comm, step).run()
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    for step in generate_variants(["all_to_all_v", "all_reduce", "broadcast", "barrier"]):
        with label_case(step), Job(lambda comm, step=step: body(comm, step), 3) as job:
            job.get_result(1)
            job.get_result(2)


@pytest.mark.ranks(1)
def test_peer_killed_during_start_up_or_close_raises_peer_lost():
    def body(comm, seed):
        rng = random.Random(seed)
        victim, seconds = rng.randrange(comm.size), rng.uniform(0.0001, 0.01)
        with pytest.raises(aiv.PeerLostError, match=f"rank {victim} (has died|exited|ended)"):
            comm.barrier()
            if comm.rank == victim:
                schedule_kill(seconds)
            while True:
                if seed % 2:
                    comm.split(0).close()
                else:
                    aiv.init().close()

    for seed in range(30):
        with label_case(f"seed {seed}"), Job(lambda comm, seed=seed: body(comm, seed), 2) as job:
            job.get_result(1 - random.Random(seed).randrange(2))


@pytest.mark.ranks(1)
def test_peer_killed_before_split_opens_its_memory_raises_peer_lost():
    open_file = os.open

    def open_late(path, *arguments):
        os.kill(int(path.split("/")[2]), signal.SIGKILL)
        wait_until(lambda: not os.path.exists(path))
        return open_file(path, *arguments)

    def body(comm):
        os.open = open_late
        with pytest.raises(aiv.PeerLostError, match="rank 1 of 2: split: rank 0 has died"):
            comm.split(0)
        assert comm.broken

    with Job(body, 2) as job:
        job.get_result(1)


def test_peer_that_calls_sys_exit_raises_peer_lost():
    def main(comm):
        if comm.rank == 1:
            sys.exit(0)
        comm.barrier()

    with pytest.raises(aiv.PeerLostError, match=r"rank 1 .*exited"):
        aiv.spawn(main, 2, timeout=60)


def test_every_rank_reports_the_first_cause(tmp_path):
    def main(comm):
        comm.barrier()
        if comm.rank == 2:
            raise KeyError("expert 7")
        try:
            comm.barrier()
        except aiv.PeerLostError as error:
            (tmp_path / str(comm.rank)).write_text(str(error))
            raise

    with pytest.raises(KeyError, match="expert 7"):
        aiv.spawn(main, 3, timeout=60)
    assert all("rank 2 aborted: KeyError: 'expert 7'" in file.read_text() for file in tmp_path.iterdir())
    assert list(tmp_path.iterdir())


@pytest.mark.unsanitized
def test_idle_communicators_hold_no_thread_or_file_descriptor():
    def body(comm):
        process = psutil.Process()
        comm.split(0).barrier()
        aiv.trim_cache()
        descriptor_count, thread_count = process.num_fds(), process.num_threads()
        groups = [comm.split(0) for _ in range(40)]
        for group in groups:
            group.barrier(async_op=True).wait()
        assert process.num_fds() < descriptor_count + len(groups) // 2
        wait_until(lambda: process.num_threads() <= thread_count + 1)  # The mock has one worker.
        work = groups[0].barrier(async_op=True)
        wait_until(work.is_completed)

        comm.close()  # The groups still detect an exit through its file.
        groups[0].barrier()
        if comm.rank == 0:
            with pytest.raises(aiv.PeerLostError, match="rank 1 has died or exited"):
                groups[1].barrier()
        else:
            os._exit(0)

    with Job(body, 2) as job:
        job.get_result(0)
