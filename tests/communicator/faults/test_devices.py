"""What device kernels need and host kernels do not: HCCS links, one launch order, and safe tags."""

import os

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import expect_failure
from tests.communicator.faults.steps import Call, Step
from tests.support.processes import Job

pytestmark = pytest.mark.usefixtures("strict_mode")


def get_tags(recording):
    return [aiv.launcher.unpack(launch.args)["tag"] for launch in recording.launches]


@pytest.mark.ranks(3, timeout=60, runtime="cann")
@pytest.mark.parametrize("has_own_device_list", [False, True])
def test_devices_without_an_hccs_link_are_rejected_on_all_ranks(comm, has_own_device_list):
    comm.close()
    if has_own_device_list:
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = str(comm.rank)
    for link in ("SIO", "HCCS_SW"):
        with aiv.mock.override_link(1, 2, link):
            aiv.init().close()
    with (
        aiv.mock.override_link(1, 2, "PIX"),
        pytest.raises(
            aiv.UnsupportedError, match="ranks 1 and 2 use physical devices 1 and 2, which have no HCCS"
        ),
    ):
        aiv.init()


@pytest.mark.ranks(2, timeout=60)
def test_communicators_of_a_device_launch_on_one_stream_in_call_order(comm):
    groups = [comm.split(0) for _ in range(3)]
    lengths = range(1, 13)
    with aiv.mock.record() as recording:
        works = [groups[length % 3].all_gather(np.ones(length, np.int8), async_op=True) for length in lengths]
        for work in works[:: 1 if comm.rank else -1]:
            assert work.wait().all()
    assert [aiv.launcher.unpack(launch.args)["len"] for launch in recording.launches] == list(lengths)
    assert len({launch.stream for launch in recording.launches}) == 1


@pytest.mark.ranks(2, timeout=60)
def test_opposite_call_orders_on_a_device_raise_a_timeout_that_names_the_blocking_call(comm):
    groups = [comm.split(0), comm.split(0)]
    first, second = groups[comm.rank], groups[1 - comm.rank]
    work = first.barrier(async_op=True)
    if comm.rank == 0:
        first._set_timeout(1)
        with pytest.raises(
            aiv.CollectiveTimeout, match=f"blocked in communicator '{second.name}', in barrier"
        ):
            work.wait()
        second.barrier()
    else:
        expect_failure(Call(second, Step("barrier")), aiv.CollectiveTimeout)
        work.wait()


@pytest.mark.ranks(2, timeout=60)
def test_close_does_not_wait_for_another_communicators_call(comm):
    group = comm.split(0)
    group.barrier(async_op=True)
    if comm.rank == 0:
        work = comm.barrier(async_op=True)
        group.close()
        work.wait()
    else:
        expect_failure(Call(group, Step("barrier")), aiv.PeerLostError)
        comm.barrier()


@pytest.mark.ranks(3, timeout=60)
def test_one_server_launches_without_a_preceding_comparison_have_tag_1(comm):
    x = comm.empty(9, np.int32)
    x[:] = 1
    with aiv.mock.record() as recording, comm.capture() as graph:
        comm.all_reduce(x, out=x)
        comm.broadcast(x)
        result = comm.reduce_scatter(x)
    assert get_tags(recording) == [1, 1, 1]
    graph.replay()
    assert result.tolist() == [9] * 3

    with aiv.mock.record() as recording:
        comm.barrier()
        comm.barrier()
        Call(comm, Step("all_reduce", 20_000, dtype="int64")).run()
    assert comm.history()[-1].launches > 1
    assert get_tags(recording) == [1, 2, 3] + [1] * (comm.history()[-1].launches - 1)


@pytest.mark.ranks(2, timeout=60, device="910_93", servers=2)
def test_cross_node_tag_cycle_starts_with_two_all_gathers(comm):
    x = comm.empty(2, np.int32)
    x[:] = 1
    with aiv.mock.record() as recording:
        for _ in range(999):
            assert comm.all_to_all(x).tolist() == [1, 1]
        with comm.capture() as graph:
            comm.all_to_all(x)
            comm.all_to_all(x)
        graph.replay()
    tags = get_tags(recording)
    assert tags[:1007] == [*range(1, 1001), 1, 2, 3, 1, 2, 3, 4]
    assert ["all_gather_cn" in launch.kernel for launch in recording.launches] == [tag <= 2 for tag in tags]


@pytest.mark.ranks(2, timeout=60, device="910_93", deterministic=True)
def test_captured_cross_node_kernel_on_one_server_follows_one_server_clearing(comm):
    x = comm.empty(4, np.float32)
    x[:] = 1
    with aiv.mock.record() as recording, comm.capture() as graph:
        comm.broadcast(x)
        comm.all_reduce(x, out=x)
    assert get_tags(recording) == [1, 1, 2]
    assert [launch.kernel for launch in recording.launches[1:]] == [
        "aiv_all_gather_uint32_t",
        "aiv_all_reduce_cn_float",
    ]
    graph.replay()
    graph.replay()
    assert x.tolist() == [4] * 4


def test_ranks_with_different_releases_raise_mismatch_at_start_up():
    def body(rank):
        os.environ["ASCEND_HOME_PATH"] = os.fspath(aiv.mock.home(["9.0", "9.2"][rank]))
        with pytest.raises(aiv.MismatchError, match=r"CANN release is 9\.0 on rank 0 but 9\.2 on rank 1"):
            aiv.init(runtime="cann")

    with Job(body, 2, init=False) as job:
        job.get_results()
