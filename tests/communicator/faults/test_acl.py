"""The runtime fails each call of start-up, launch and close in turn, on one rank."""

import collections
import contextlib

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import label_case
from tests.communicator.faults.steps import LARGE, Call, Step
from tests.support.processes import Job

pytestmark = pytest.mark.usefixtures("either_mode")
CODE = "ACL_ERROR_RT_INTERNAL_ERROR"
TEXT = f"failed with {CODE} (507000): "


def enumerate_acl_calls(names, max_count=4):
    """Yields each function name with its number of earlier calls. Of a long series, only both ends."""
    for name, count in collections.Counter(names).items():
        if name == "aclrtStreamQuery":  # How often it is polled differs from run to run.
            yield name, 0
        elif name != "aclGetRecentErrMsg":
            yield from ((name, after) for after in sorted({*range(min(count, max_count)), count - 1}))


def inject_failure(rank, name, after):
    return (
        aiv.mock.fail(name, CODE, after=after, message="injected failure")
        if rank == 0
        else contextlib.nullcontext()
    )


def assert_names_failure(error, name):
    assert type(error) is aiv.HcclError
    assert f"{name} failed with" in str(error)
    assert "injected failure" in str(error)
    assert TEXT in str(error) or name == "aclrtGetSocName"  # Which returns no code.


def count_resources():
    """Counts what is allocated once the ranks have used and closed a new communicator."""
    with aiv.init() as comm:
        Call(comm, Step("all_reduce")).run()
    with aiv.init() as comm:
        aiv.trim_cache()
        return aiv.mock.resources(), psutil.Process().num_fds()


def run_job(body, **options):
    with Job(body, 2, init=False, **options) as job:
        return job.get_results()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("options", [{}, {"servers": 2}], ids=["910B", "910_93"])
def test_acl_failure_in_start_up_raises_on_all_ranks_and_leaks_nothing(options):
    def record_start_up(rank):
        with aiv.mock.record() as recording:
            aiv.init()
        return recording.names, count_resources()

    def fail_start_up(rank, name, after):
        with inject_failure(rank, name, after), pytest.raises(aiv.HcclError) as caught:
            aiv.init()
        assert str(caught.value).startswith(f"rank {rank} of 2: start-up: on rank 0, ")
        assert_names_failure(caught.value, name)
        return count_resources()

    (names, *expected), (_, peers) = run_job(record_start_up, **options)
    for name, after in enumerate_acl_calls(names):
        with label_case((name, after)):
            assert run_job(lambda rank: fail_start_up(rank, name, after), **options) == [*expected, peers]  # noqa: B023


@pytest.mark.ranks(2, timeout=60)
def test_acl_failure_in_a_call_breaks_the_communicator_and_leaks_nothing(comm):
    comm.close()
    for step in [
        Step("all_reduce"),
        Step("all_to_all_v?", LARGE, is_async=True),
        Step("all_reduce", LARGE, dtype="float64"),
    ]:
        with label_case(step):
            fail_each_call_of(step, comm.rank)


def fail_each_call_of(step, rank):
    expected = count_resources()
    comm = aiv.init()
    with aiv.mock.record() as recording:
        Call(comm, step).run()
    # A wait that expired, on a busy machine, need not recur.
    names = [call.name for call in recording.calls if call.result == 0 and rank == 0]
    names = comm.all_gather_v(np.array(names, "U64")).tolist()
    comm.close()
    assert "aclrtLaunchKernelWithHostArgs" in names
    for name, after in enumerate_acl_calls(names):
        call = Call(comm := aiv.init(), step)
        aiv.trim_cache()
        with label_case((name, after)):
            with inject_failure(rank, name, after), pytest.raises(aiv.HcclError) as caught:
                call.run()
                assert rank == 1
                comm.barrier()
            assert_names_failure(caught.value, name)
            assert (comm.broken, comm.failure_origin) == (True, 0)
    del caught
    assert count_resources() == expected


@pytest.mark.ranks(1)
def test_acl_failure_in_close_raises_and_leaks_nothing():
    def close(rank, failure=None):
        comm = aiv.init()
        Call(comm, Step("all_to_all", LARGE, pooled=True)).run()
        if rank == 1:
            comm.close()
        elif failure is None:
            with aiv.mock.record() as recording:
                comm.close()
            return recording.names, count_resources()
        else:
            with inject_failure(rank, *failure) as injected, pytest.raises(aiv.HcclError) as caught:
                comm.close()
                if not injected.count:  # The peer was late, so the rest has been deferred.
                    count_resources()
            assert_names_failure(caught.value, failure[0])
        assert comm.closed
        return None, count_resources()

    (names, expected), peers = run_job(close)
    for failure in enumerate_acl_calls(names):
        with label_case(failure):
            assert run_job(lambda rank, failure=failure: close(rank, failure)) == [(None, expected), peers]


@pytest.mark.ranks(3, timeout=60)
def test_buffers_are_exported_and_released_in_the_order_that_an_npu_needs(comm):
    comm.close()
    with aiv.mock.record() as recording:
        comm = aiv.init()
        started = len(recording.calls)
        comm.close()
        aiv.init()  # Every rank has now closed.
        aiv.trim_cache()
    assert all(call.result == 0 for call in recording.calls if "Ipc" in call.name)

    def filter_memory_calls(calls):
        return [call for call in calls if "Ipc" in call.name or call.name in ("aclrtMalloc", "aclrtFree")]

    allocate, export, *grants, first, second = filter_memory_calls(recording.calls[:started])
    assert (allocate.name, export.name) == ("aclrtMalloc", "aclrtIpcMemGetExportKey")
    assert [call.name for call in grants] == ["aclrtIpcMemSetImportPid"] * 2
    assert first.name == second.name == "aclrtIpcMemImportByKey"
    zeroing = [index for index, name in enumerate(recording.names[:started]) if name == "aclrtMemset"]
    assert zeroing and max(zeroing) < recording.names.index(export.name)

    released = [
        call.args.get("key") or call.args["devPtr"]
        for call in recording.calls[started:]
        if call.name == "aclrtIpcMemClose" or call.name == "aclrtFree"
    ]
    keys = [call.args["key"] for call in (first, second, export)]
    assert [entry for entry in released if entry in (*keys, allocate.args["devPtr"])][-4:] == [
        *keys,
        allocate.args["devPtr"],
    ]


@pytest.mark.ranks(2, timeout=60)
def test_buffers_are_not_freed_while_a_peer_maps_them(comm):
    before = aiv.mock.resources()
    group = comm.split(0)
    if comm.rank == 0:
        group.close()
        aiv.trim_cache()
        assert aiv.mock.resources() == before._replace(allocations=before.allocations + 1, exports=2)
    comm.barrier()
    group.close()
    comm.barrier()
    aiv.trim_cache()
    assert aiv.mock.resources() == before
