"""Threads, asynchronous calls, and exits with either under way."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import expect_failure, generate_variants, label_case
from tests.communicator.faults.steps import COLLECTIVES, LARGE, WITH_OUT, Call, Step
from tests.support.processes import Job
from tests.support.waiting import wait_until


def run_on_threads(function, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.parametrize("length", [4, 70_000])
def test_threads_that_share_a_communicator_are_serialised(comm, length):
    def gather(thread):
        received = []
        for label in range(100 * thread, 100 * thread + 50):
            x = np.full((1, length), label, np.int32)
            result = comm.all_gather(x, async_op=True).wait() if label % 3 else comm.all_gather(x)
            assert (result[comm.rank] == label).all()
            assert (result == result[:, :1]).all()
            received.append(int(result[1 - comm.rank, 0]))
            assert comm.history()
        return received

    received = sorted(label for labels in run_on_threads(gather, 3) for label in labels)
    assert received == [100 * thread + index for thread in range(3) for index in range(50)]


@pytest.mark.ranks(2, timeout=60)
def test_threads_with_separate_communicators_run_concurrently(comm):
    groups = [comm.split(0) for _ in range(3)]

    def run(thread):
        with groups[thread] as group:
            for step in list(generate_variants(COLLECTIVES))[thread::3]:
                Call(group, step).run()
                if step.name == "all_reduce":
                    aiv.trim_cache()

    run_on_threads(run, 3)


@pytest.mark.ranks(2, timeout=60)
def test_arrays_that_are_dropped_live_until_their_call_ends(comm):
    gate = comm.split(0)
    for step in (step for step in generate_variants(WITH_OUT) if step.is_async):
        with label_case(step):
            call = Call(comm, step)
            arrays = [weakref.ref(call.arguments[name]) for name in ("x", "out")]
            if comm.rank == 0:
                call.start()  # Its Work is dropped too.
                call.arguments.clear()
                assert all(array() is not None for array in arrays)
                kept = arrays[1]()
            gate.barrier()
            if comm.rank == 1:
                call.run()
            comm.barrier()
            if comm.rank == 0:
                call.check(kept)
                del kept
                wait_until(lambda arrays=arrays: all(array() is None for array in arrays))


@pytest.mark.ranks(2, timeout=60)
def test_unawaited_calls_run_in_order_and_close_finishes_them(comm):
    x = np.ones(LARGE)
    works = [comm.all_reduce(x, out=x, async_op=True) for _ in range(10)]
    wait_until(works[-1].is_completed)
    works += [comm.all_reduce(x, out=x, async_op=True) for _ in range(10)]
    comm.close()
    assert all(work.is_completed() for work in works)
    assert (x == 2**20).all()


@pytest.mark.ranks(2, timeout=60)
def test_every_call_queued_behind_a_failure_gives_its_cause(comm):
    gate = comm.split(0)
    if comm.rank == 1:
        gate.barrier()
        expect_failure(Call(comm, Step("all_gather")), aiv.MismatchError)
        return
    waits = [Call(comm, Step("all_reduce", is_async=True)).start() for _ in range(5)]
    gate.barrier()
    for wait_for_result in reversed(waits):
        with pytest.raises(aiv.MismatchError, match="rank 0 called all_reduce, but rank 1 called all_gather"):
            wait_for_result()


@pytest.mark.ranks(2, timeout=60)
def test_another_thread_may_abort_and_close(comm):
    if comm.rank == 1:
        wait_until(lambda: comm.broken)
        return
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(expect_failure, Call(comm, Step("all_reduce")), aiv.PeerLostError)
        wait_until(comm.history)
        comm.abort("the watchdog fired")
        comm.close()
    assert "rank 0 aborted: the watchdog fired" in str(outcome.result())


@pytest.mark.ranks(2, timeout=60)
def test_communicator_that_is_dropped_finishes_its_calls_and_frees_its_buffers(comm):
    before = aiv.mock.resources()
    x = np.ones(4)
    comm.split(0).all_reduce(x, out=x, async_op=True)
    gc.collect()
    assert (x == 2).all()
    comm.barrier()
    aiv.trim_cache()
    assert aiv.mock.resources() == before


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("is_async", [False, True])
def test_call_from_another_thread_waits_for_the_capture_and_is_not_recorded(comm, is_async):
    x, y, out = (comm.empty(1, np.float32) for _ in range(3))
    x[:], y[:], out[:] = 1, 5, -1

    def reduce_y():
        result = comm.all_reduce(y, out=out, async_op=is_async)
        return (result.wait() if is_async else result).item()

    with ThreadPoolExecutor(1) as thread:
        with comm.capture() as graph:
            future = thread.submit(reduce_y)
            wait_until(future.running)
            assert not wait([future], 0.05).done
            total = comm.all_reduce(x)
        assert future.result() == 10
    out[:] = -1
    graph.replay()
    assert (total.item(), out.item()) == (2, -1)


def test_wait_for_another_threads_capture_ends_at_the_timeout():
    def body(comm):
        with ThreadPoolExecutor(1) as thread, comm.capture():
            error = thread.submit(comm.barrier).exception()
        assert isinstance(error, aiv.CollectiveTimeout)
        assert "waited 0.5 s for another thread's capture" in str(error)
        assert comm.broken

    with Job(body, 1, timeout=0.5) as job:
        job.get_results()
