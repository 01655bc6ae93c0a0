"""Assertions that apply to every failure."""

import contextlib
import time

import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults import steps

# Far below the jobs' timeout of 60 s. benchmarks/failure_latency.py measures the actual latencies.
MAX_DETECTION_SECONDS = 15


def generate_variants(collectives):
    """Strict mode stages every array alike, so half of the variants cover it."""
    return steps.generate_variants(collectives, exhaustive=not aiv.mock.is_strict())


@contextlib.contextmanager
def label_case(case):
    """Names the case in a failure, since many share one test."""
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"{case}: {error!r}") from error


def recreate_communicator():
    """Returns a working default communicator, after one call on it."""
    comm = aiv.init()
    steps.Call(comm, steps.Step("all_reduce")).run()
    return comm


def expect_failure(call, error_type, may_finish=False):
    """Returns the error of a call or, where a rank may finish it correctly, of the next."""
    start = time.monotonic()
    with pytest.raises(error_type) as caught:
        call.run()
        assert may_finish, "the call returned"
        call.comm.barrier()
    assert time.monotonic() - start < MAX_DETECTION_SECONDS
    assert str(caught.value).startswith(f"rank {call.comm.rank} of {call.comm.size}")
    return caught.value


def assert_broken(comm, error_type, cause):
    """Later calls raise the first cause, and do not wait for peers."""
    assert comm.broken
    start = time.monotonic()
    for is_async in (False, True):
        with pytest.raises(error_type, match=cause):
            comm.barrier(async_op=is_async)
    assert time.monotonic() - start < MAX_DETECTION_SECONDS
