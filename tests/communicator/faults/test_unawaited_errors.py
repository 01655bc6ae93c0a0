"""Asynchronous calls that cannot be queued, or whose errors are never awaited."""

import contextlib
import resource

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv._native.diagnostics import take_unawaited_errors
from tests.support.waiting import wait_until

MESSAGE = "an asynchronous call failed and was not awaited"
FAILING_CALL = "all_gather_v(np.ones(4), out=np.zeros(3), async_op=True)"


@contextlib.contextmanager
def limit_address_space(extra_bytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + extra_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def start_mismatched_calls(comm):
    """Returns three works. They are queued before the first fails, as it waits for rank 1's barrier."""
    gate, group = comm.split(0), comm.split(0)
    if comm.rank == 1:
        gate.barrier()
        with pytest.raises(aiv.MismatchError):
            group.barrier()
        return group, []
    works = [group.all_reduce(np.ones(2), async_op=True) for _ in range(3)]
    gate.barrier()
    wait_until(works[-1].is_completed)
    return group, works


@pytest.mark.parametrize(
    ("statements", "exit_code", "message_count"),
    [
        (f"work = comm.{FAILING_CALL}", 1, 1),
        (f"comm.{FAILING_CALL}; comm.close()", 1, 1),
        (f"comm.split(0).{FAILING_CALL}; comm.barrier()", 1, 1),
        (f"work = comm.{FAILING_CALL}; sys.exit(3)", 3, 1),
        (f"work = comm.{FAILING_CALL}; comm.close()\nwith suppress(ValueError): work.wait()", 0, 0),
        (f"work = comm.{FAILING_CALL}; comm.barrier()\nif os.fork(): os._exit(os.wait()[1])", 0, 0),
    ],
    ids=["left_to_exit", "closed", "dropped", "own_status", "awaited_after_close", "forked_child"],
)
def test_unawaited_error_is_printed_and_sets_the_exit_status(
    run_python, statements, exit_code, message_count
):
    imports = "import os, sys, numpy as np, pyhccl_aiv as aiv; from contextlib import suppress"
    result = run_python(f"{imports}\ncomm = aiv.init()\n{statements}", status=exit_code)
    assert result.stderr.count(MESSAGE) == message_count, result.stderr
    assert result.stderr.count("all_gather_v (call 1)") == message_count


@pytest.mark.ranks(2, timeout=60)
def test_failure_that_breaks_the_communicator_is_recorded_once(comm):
    group, works = start_mismatched_calls(comm)
    group.close()
    errors = take_unawaited_errors()
    assert [type(error) for error in errors] == [aiv.MismatchError] * bool(works)
    assert all("all_reduce (call 1)" in str(error) for error in errors)
    assert take_unawaited_errors() == []


@pytest.mark.ranks(2, timeout=60)
def test_failure_raised_by_a_later_call_or_wait_is_not_unawaited(comm):
    for raise_failure in (lambda group, works: group.barrier(), lambda group, works: works[-1].wait()):
        group, works = start_mismatched_calls(comm)
        if works:
            with pytest.raises(aiv.MismatchError):
                raise_failure(group, works)
        assert take_unawaited_errors() == []


@pytest.mark.ranks(2, timeout=60)
def test_call_cancelled_by_abort_is_not_unawaited(comm):
    if comm.rank == 1:
        wait_until(lambda: comm.broken)
        return
    comm.barrier(async_op=True)
    comm.abort("cancelled")
    comm.close()
    assert take_unawaited_errors() == []


@pytest.mark.unsanitized
def test_failed_thread_start_runs_the_call_in_order():
    def body(comm):
        first, second = np.full(1, 1, np.float32), np.full(1, 100, np.float32)
        with limit_address_space(2**20) if comm.rank == 0 else contextlib.nullcontext():
            work = comm.all_reduce(first, async_op=True)
        return comm.all_reduce(second).item(), work.wait().item()

    assert aiv.spawn(body, 2, timeout=60) == [(200, 2)] * 2
