"""Children that a rank forks."""

import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import generate_variants
from tests.communicator.faults.steps import COLLECTIVES, LARGE, Call, Step
from tests.support.processes import Job, create_shared_array
from tests.support.waiting import wait_until


def run_in_child(action):
    """Starts it in a fork that ends as programs do, exit handlers and all. Returns a function that joins."""
    if (pid := os.fork()) == 0:
        action()
        sys.exit(0)

    def join():
        assert os.waitpid(pid, 0)[1] == 0

    return join


@pytest.mark.ranks(2, timeout=60)
def test_forked_child_cannot_call_and_its_exit_does_not_affect_the_job(comm):
    calls = [Call(comm, step) for step in generate_variants(COLLECTIVES)]
    pending = Call(comm, Step("all_reduce", LARGE, is_async=True))
    wait = pending.start()

    def child():
        for action in [*(call.start for call in calls), aiv.barrier, lambda: comm.empty(1)]:
            with pytest.raises(aiv.HcclError, match="this process is a fork of the rank"):
                action()
        comm.abort("aborted by a child")
        comm.close()
        aiv.trim_cache()

    run_in_child(child)()
    pending.check(wait())
    for call in calls:
        call.run()


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_pooled_arrays_are_private_after_a_fork(comm):
    arrays = [comm.empty(LARGE), comm.empty(3), comm.all_gather(np.ones(LARGE))]
    for array in arrays:
        array[:] = 1
    parent_wrote = create_shared_array(1)

    def all_equal(value):
        return all((array == value).all() for array in arrays)

    def grandchild():
        assert all_equal(3)

    def child():
        wait_until(parent_wrote.all)
        assert all_equal(1)
        for array in arrays:
            array[:] = 3
        run_in_child(grandchild)()
        arrays.clear()

    join = run_in_child(child)
    for array in arrays:
        array[:] = 2
    parent_wrote[0] = 1
    join()
    assert all_equal(2)
    assert (comm.all_reduce(arrays[0]) == 4).all()


@pytest.mark.ranks(2, timeout=60)
def test_forked_child_can_create_its_own_communicator(comm):
    inherited = comm.all_gather(np.ones(LARGE))

    def run_alone():
        own = aiv.init()
        assert (own.rank, own.size) == (0, 1)
        Call(own, Step("all_reduce", LARGE, pooled=True)).run()

    def run_together(own):
        for step in generate_variants(["all_to_all_v", "all_reduce"]):
            Call(own, step).run()
        assert (own.all_reduce(inherited) == 2).all()

    run_in_child(run_alone)()
    with Job(run_together, 2) as job:
        job.get_results()
    Call(comm, Step("all_reduce", LARGE)).run()


@pytest.mark.ranks(2, timeout=60)
def test_fork_during_another_threads_calls_succeeds(comm):
    def make_calls():
        for step in generate_variants(COLLECTIVES):
            Call(comm, step).run()
        finished.set()

    def child():
        Call(aiv.init(), Step("all_reduce", LARGE, pooled=True)).run()

    Call(comm, Step("all_reduce", is_async=True)).run()  # No module is then half imported at a fork.
    finished = threading.Event()
    thread = threading.Thread(target=make_calls)
    thread.start()
    for _ in range(5):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        subprocess.run(["true"], check=True)
        process.join(60)
        assert process.exitcode == 0
    thread.join()
    assert finished.is_set()
