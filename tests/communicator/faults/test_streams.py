"""Calls on NPU tensors are ordered with the user's streams by events, and never poll or abort those."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv._native.diagnostics import take_unawaited_errors
from tests.support.waiting import wait_until

STREAM_FUNCTIONS = ("aclrtStreamQuery", "aclrtSynchronizeStreamWithTimeout", "aclrtStreamAbort")


def get_stream(torch):
    return torch.npu.current_stream().npu_stream


def check_blocking_call_returns_while_the_users_stream_is_stalled(torch, comm):
    x = torch.zeros(4, device="npu")
    with aiv.mock.block_stream(get_stream(torch)):
        x.fill_(comm.rank + 1)
        stream = get_stream(torch)  # The stub itself queries the stream when it submits an operator.
        with aiv.mock.record() as recording:
            total = comm.all_gather(x)
            wait_until(lambda: "aclrtStreamQuery" in recording.names)
        doubled = total * 2
        assert comm.history()[-1].status == "running"
    used_streams = {call.args["stream"] for call in recording.calls if call.name in STREAM_FUNCTIONS}
    assert stream not in used_streams | {launch.stream for launch in recording.launches}
    assert doubled.tolist() == [2] * 4 + [4] * 4
    wait_until(lambda: comm.history()[-1].status == "done")


def check_wait_orders_the_waiting_stream_after_the_kernel(torch, comm):
    x, waiting_stream = torch.zeros(4, device="npu"), torch.npu.Stream()
    with aiv.mock.block_stream(get_stream(torch)):
        work = comm.all_gather(x.fill_(3), async_op=True)
        with torch.npu.stream(waiting_stream):
            total = work.wait().sum()
        assert not work.is_completed() and not waiting_stream.query()
    waiting_stream.synchronize()
    assert total.item() == 24
    wait_until(work.is_completed)


def check_tensors_are_held_until_the_kernel_ends(torch, comm):
    comm.barrier()
    gc.collect()
    allocated_bytes = torch.npu.memory_allocated()
    with aiv.mock.block_stream(get_stream(torch)):
        x = torch.full([1024], 1.0, device="npu")
        addresses = {x.data_ptr(), comm.all_to_all(x).data_ptr()}
        del x
        assert not addresses & {torch.empty(1024, device="npu").data_ptr() for _ in range(2)}
        assert torch.npu.memory_allocated() >= allocated_bytes + 2 * 4096
    wait_until(lambda: torch.npu.memory_allocated() == allocated_bytes)


def check_calls_are_captured_by_torch_npu_graph(torch, comm):
    x, graph = torch.zeros(4, dtype=torch.int32, device="npu"), torch.npu.NPUGraph()
    earlier = comm.all_gather(x, async_op=True)
    with aiv.mock.record() as recording, torch.npu.graph(graph):
        gathered = comm.all_gather(x + comm.rank)
        with pytest.raises(aiv.UnsupportedError, match="a graph cannot capture"):
            comm.all_to_all_v(x, [2, 2])
        with ThreadPoolExecutor(1) as thread:  # Its synchronous copies must not fail in global capture mode.
            assert thread.submit(comm.all_reduce, np.ones(1, np.int32)).result() == 2
        result = comm.all_reduce(gathered, async_op=True).wait() * 10
    assert [aiv.launcher.unpack(launch.args)["tag"] for launch in recording.launches if launch.captured] == [
        1,
        1,
    ]
    earlier.wait()
    for value in range(3):
        x.fill_(value)
        graph.replay()
        assert result.tolist() == [20 * value] * 4 + [20 * (value + 1)] * 4
        assert comm.all_reduce(x).tolist() == [2 * value] * 4


def check_failure_aborts_the_side_stream_only_if_no_stream_waits(torch, comm):
    for has_waiter in (False, True):
        group, x = comm.split(0), torch.ones(4, device="npu")
        group._set_timeout(3)
        with aiv.mock.record() as recording:
            with aiv.mock.block_stream(stream := get_stream(torch)):
                work = group.all_gather(x, async_op=True)
                if has_waiter:
                    work.wait()
                wait_until(lambda: recording.launches)
                with pytest.raises(aiv.CollectiveTimeout, match="an earlier call failed"):
                    group.barrier()
                with pytest.raises(aiv.CollectiveTimeout):
                    work.wait()
                group.close()
            assert comm.all_gather(x).tolist() == [1] * 8
        aborted = {call.args["stream"] for call in recording.calls if call.name == "aclrtStreamAbort"}
        assert len(aborted) == (not has_waiter) and stream not in aborted
        assert take_unawaited_errors() == []


def check_failure_after_a_blocking_call_returned_is_reported(torch, comm):
    group, x = comm.split(0), torch.ones(4, device="npu")
    with aiv.mock.block_stream(get_stream(torch)):
        group.all_gather(x)
        group._set_timeout(0.5)
        wait_until(lambda: group.history()[-1].status == "failed")
        group.close()
    (error,) = take_unawaited_errors()
    assert isinstance(error, aiv.CollectiveTimeout) and "all_gather (call 1)" in str(error)


@pytest.mark.ranks(2, timeout=60, runtime="cann")
def test_calls_on_npu_tensors_are_ordered_by_events(comm, npu_stub):
    """One job runs all checks, as importing PyTorch takes seconds."""
    import torch

    torch.npu.set_device(comm.rank)
    for check in [
        check_blocking_call_returns_while_the_users_stream_is_stalled,
        check_wait_orders_the_waiting_stream_after_the_kernel,
        check_tensors_are_held_until_the_kernel_ends,
        check_calls_are_captured_by_torch_npu_graph,
        check_failure_aborts_the_side_stream_only_if_no_stream_waits,
        check_failure_after_a_blocking_call_returned_is_reported,
    ]:
        check(torch, comm)
        comm.barrier()
