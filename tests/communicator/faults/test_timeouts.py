"""Waits end at `timeout`, sleep meanwhile, and report the state of every rank."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import assert_broken, expect_failure, generate_variants, label_case
from tests.communicator.faults.steps import COLLECTIVES, LARGE, Call, Step
from tests.support.processes import Job
from tests.support.waiting import wait_until

TIMEOUT = 2  # It also bounds start-up, which a busy machine slows.


@pytest.mark.ranks(2, timeout=60, buffer_size=2**20)
@pytest.mark.usefixtures("either_mode")
def test_peer_that_never_calls_raises_timeout(comm):
    """Each case has a communicator and a thread, so that they share one wait. A device runs them in turn."""
    steps = list(generate_variants(COLLECTIVES))[:: 5 if aiv.mock.is_strict() else 1]
    groups = {step: comm.split(0) for step in steps}

    def check(step):
        group = groups[step]
        group._set_timeout(0.25)
        call = Call(group, step)
        start = time.monotonic()
        error = expect_failure(call, aiv.CollectiveTimeout)
        assert comm.rank == 1 or time.monotonic() - start >= 0.25
        assert isinstance(error, TimeoutError)
        assert (
            f"rank 0 waited 0.25 s for rank 1, which has made no call on communicator '{group.name}'"
            in str(error)
        )
        assert f"rank 0: in {step.name} (call 1), waiting for rank 1" in str(error)
        assert_broken(group, aiv.CollectiveTimeout, "rank 0 waited")

    if comm.rank == 1:
        wait_until(lambda: all(group.broken for group in groups.values()))
    with ThreadPoolExecutor(1 if comm.rank else len(groups)) as threads:
        for step, outcome in [(step, threads.submit(check, step)) for step in groups]:
            with label_case(step):
                outcome.result()


@pytest.mark.ranks(1)
def test_stopped_peer_is_named_with_its_last_call_and_waiting_for_it_sleeps():
    def body(comm):
        Call(comm, Step("broadcast")).run()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        call = Call(comm, Step("all_to_all", LARGE, is_async=comm.rank == 2))
        before = time.process_time()
        error = expect_failure(call, aiv.CollectiveTimeout)
        assert time.process_time() - before < TIMEOUT / 4
        assert "for rank 1, which last finished broadcast (call 1)" in str(error)
        assert "ranks 0, 2: in all_to_all (call 2), waiting for rank 1" in str(error)
        comm.close()

    with Job(body, 3, timeout=TIMEOUT) as job:
        job.get_result(0)
        job.get_result(2)
        assert psutil.Process(job.pids[1]).status() == psutil.STATUS_STOPPED


@pytest.mark.ranks(1)
def test_communicators_used_in_opposite_order_name_each_other_in_the_timeout():
    def body(comm):
        groups = [comm.split(0), comm.split(0)]
        first = groups[comm.rank]
        error = expect_failure(Call(first, Step("all_reduce")), aiv.CollectiveTimeout)
        assert f"for rank {1 - comm.rank}, which has made no call on communicator '{first.name}'" in str(
            error
        )
        wait_until(lambda: groups[1 - comm.rank].broken)
        return f"blocked in communicator '{groups[1 - comm.rank].name}', in all_reduce" in str(error)

    with Job(body, 2, timeout=TIMEOUT) as job:
        assert any(job.get_results())


@pytest.mark.ranks(1)
def test_timeout_leads_through_another_communicator_to_the_rank_at_fault():
    def body(comm):
        pair = comm.split(comm.rank > 0)
        if comm.rank == 0:
            return str(expect_failure(Call(comm, Step("all_gather")), aiv.CollectiveTimeout))
        error = None
        if comm.rank == 1:
            time.sleep(TIMEOUT / 4)
            error = expect_failure(Call(pair, Step("all_reduce")), aiv.CollectiveTimeout)
        wait_until(lambda: pair.broken and comm.broken)
        return str(error)

    with Job(body, 3, timeout=TIMEOUT) as job:
        in_world, in_pair, _ = job.get_results()
    assert (
        "rank 1: last finished split (call 2); blocked in communicator 'world/1:1', "
        "in all_reduce (call 1), waiting for rank 1 (world rank 2)\n"
        "  rank 2: last finished split (call 2)\n"
    ) in in_world
    assert "waited 2 s for rank 1 (world rank 2), which has made no call" in in_pair


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_device_timeout_is_a_collective_timeout(comm):
    call = Call(comm, Step("all_to_all", LARGE))
    if comm.rank == 0:
        with aiv.mock.fail("aclrtSynchronizeStreamWithTimeout", 507034):
            error = expect_failure(call, aiv.CollectiveTimeout)
    else:
        error = expect_failure(call, aiv.CollectiveTimeout, may_finish=True)
    assert "ACL_ERROR_RT_VECTOR_CORE_TIMEOUT (507034)" in str(error)
