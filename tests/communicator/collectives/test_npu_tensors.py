"""Collectives on NPU tensors, against the torch_npu stub: values, checks, stream order and graphs."""

import functools
import gc
import weakref

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv._communicator.tensors import wrap_as_tensor
from tests.communicator.collectives.reference import UFUNCS, check_collectives
from tests.support.waiting import wait_until


def copy_to_npu(array, step=1):
    import torch

    dtype = getattr(torch, array.dtype.name)
    interleaved = torch.empty((*array.shape, step), dtype=dtype, device="npu")
    return interleaved[..., 0].copy_(wrap_as_tensor(array.copy(), dtype))


def check_values(comm):
    import torch

    for dtype, step, passes_out in [
        ("bfloat16", 1, False),
        ("int64", 2, True),
        ("bool", 1, True),
        ("complex64", 2, False),
    ]:
        check_collectives(comm, 3, dtype, functools.partial(copy_to_npu, step=step), passes_out, ops=UFUNCS)
    for rows, dtype in [(0, "float32"), (30_000, "float32"), (30_000, "float64")]:
        check_collectives(comm, rows, dtype, copy_to_npu)

    x = torch.full((comm.size,), float(comm.rank), device="npu")
    assert comm.all_reduce(x, "avg").tolist() == [(comm.size - 1) / 2] * comm.size
    assert comm.all_to_all(x, out=x).tolist() == list(range(comm.size))
    assert comm.empty_like(x).device == x.device


def check_tensor_rules(comm):
    import torch
    import torch_npu

    x = torch.full((2,), 1 + 2j, device="npu")
    assert comm.all_reduce(x.conj()).tolist() == [2 - 4j] * 2
    assert comm.all_reduce(torch._neg_view(x)).tolist() == [-2 - 4j] * 2
    comm.all_reduce(x, out=x.conj())
    assert x.tolist() == [2 - 4j] * 2

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    x = torch.ones(2, device="npu")
    for error, text, argument, out in [
        (ValueError, "out is an expanded view", x, x[:1].expand(2)),
        (
            TypeError,
            "keeps its data elsewhere",
            torch.Tensor._make_wrapper_subclass(Wrapper, (2,), device=x.device),
            None,
        ),
        (ValueError, "both be on the NPU", x, np.ones(2, np.float32)),
        (
            ValueError,
            f"x is on NPU 5, but this rank uses NPU {comm.rank}",
            torch.ones(2, device="npu:5"),
            None,
        ),
        (ValueError, "private format 29", torch_npu.npu_format_cast(x, 29), None),
        (ValueError, "out= does not support autograd", x.clone().requires_grad_(), x),
    ]:
        with pytest.raises(error, match=text):
            comm.all_reduce(argument, out=out)

    weight = torch.ones(3, device="npu", requires_grad=True)
    (comm.all_to_all_v(weight, [1, 1]) * (comm.rank + 1)).sum().backward()
    assert weight.grad.tolist() == [1, 2, 0]
    version = x._version
    comm.all_reduce(x, out=x)
    assert x._version > version


def check_stream_order(comm):
    import torch

    npu = torch.npu
    x, first, second = torch.zeros(4, device="npu"), npu.Stream(), npu.Stream()
    for value, stream in enumerate([npu.current_stream(), first, second]):
        npu.synchronize()
        with npu.stream(stream), aiv.mock.record() as recording:
            total = comm.all_reduce(x.fill_(value))  # The fill is still in torch_npu's task queue.
            assert total.tolist() == [2 * value] * 4
        fields = aiv.launcher.unpack(recording.launches[-1].args)
        assert (fields["input"], fields["output"]) == (x.data_ptr(), total.data_ptr())

    x.fill_(3)
    with npu.device(7):  # Reading a stream drains the queue of the current device only.
        total = comm.all_reduce(x)
    assert total.tolist() == [6] * 4

    # The worker thread creates and zeroes this result, on the stream of the call.
    with npu.stream(first):
        work = comm.all_to_all_v(x, [1, 1], recv_displs=[0, 2], async_op=True)
    wait_until(work.is_completed)
    assert work.wait().tolist() == [3, 0, 3]

    with npu.stream(first):
        strided = torch.ones(8, device="npu")[::2]
        work = comm.all_reduce(strided, out=strided, async_op=True)
    with npu.stream(second):
        assert work.wait().tolist() == [2] * 4
        strided.fill_(1)
        assert work.wait().tolist() == [1] * 4  # Only the first wait copies back.

    # Each call reads what the previous one wrote, through a staging buffer or directly.
    x = torch.ones(4, device="npu")
    for view in (x, x[::2], x[::2], x):
        comm.all_reduce(view, out=view, async_op=True)
    assert comm.all_reduce(x[:2]).tolist() == [32, 8]
    with comm.split(0) as group:
        group.all_reduce(x[::2], out=x[::2], async_op=True)
    assert x.tolist() == [32, 4, 32, 4]


def check_storage_lifetime(comm, marker):
    import torch

    # Rank 1 calls late, so rank 0 allocates again before its kernel can have read `x`.
    if comm.rank == 1:
        wait_until(marker.exists)
    x = torch.ones(1000, device="npu")
    storage = weakref.ref(x.untyped_storage())
    work = comm.all_reduce(x, async_op=True)
    del x
    gc.collect()
    torch.full((1000,), 7.0, device="npu")
    torch.npu.current_stream().synchronize()
    marker.touch()
    assert work.wait().unique().tolist() == [2]
    del work
    comm.barrier()
    comm.all_reduce(torch.ones(1, device="npu"))
    wait_until(lambda: storage() is None)

    # A blocking call returns with its kernel queued. The communicator then holds the only reference.
    side = torch.npu.Stream()
    for _ in range(10):
        with torch.npu.stream(side):
            x = torch.ones(1000, device="npu")
        torch.npu.current_stream().wait_stream(side)
        total = comm.all_reduce(x)
        del x
        with torch.npu.stream(side):
            torch.full((1000,), 7.0, device="npu")
            side.synchronize()
        assert total.unique().tolist() == [2]


def check_graphs(comm):
    import torch

    x = torch.zeros(4, device="npu")
    with comm.capture() as own_graph:
        own_total = comm.all_reduce(x)

    torch_graph, host_array = torch.npu.NPUGraph(), comm.empty(2, np.float32)
    with torch.npu.graph(torch_graph):
        total = comm.all_reduce(x + 1)
        gathered = comm.all_gather(total[::2], async_op=True).wait()
        comm.all_to_all(total[1:3], out=gathered[::2])
        for text, call in [
            ("an average", lambda: comm.all_reduce(x, "avg")),
            ("omits its receive counts", lambda: comm.all_gather_v(x)),
            ("no single kernel", lambda: comm.all_reduce(x, "prod")),
            ("torch.npu.graph", comm.barrier),
            ("torch.npu.graph", lambda: comm.all_reduce(host_array)),
            ("replay", own_graph.replay),
        ]:
            with pytest.raises(aiv.UnsupportedError, match=text):
                call()
    for value in range(3):
        x.copy_(torch.arange(4.0) * value)
        torch_graph.replay()
        expected = (2 * (np.arange(4) * value + 1)).tolist()
        assert total.tolist() == expected
        assert gathered.tolist() == [expected[1 + comm.rank], expected[2]] * 2
        own_graph.replay()
        assert own_total.tolist() == [0, 2 * value, 4 * value, 6 * value]

    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has moved to other memory"):
        own_graph.replay()


def run_checks(comm, checks):
    import torch

    torch.set_num_threads(1)
    torch.npu.set_device(comm.rank)
    for check in checks:
        check(comm)


@pytest.mark.parametrize("size", [1, 3])
def test_collectives_on_npu_tensors_match_numpy(npu_stub, size):
    aiv.spawn(run_checks, size, [check_values], runtime="cann", timeout=60)


def test_npu_tensors_follow_the_rules_of_streams_and_graphs(npu_stub, tmp_path):
    checks = [
        check_tensor_rules,
        check_stream_order,
        functools.partial(check_storage_lifetime, marker=tmp_path / "marker"),
        check_graphs,
    ]
    aiv.spawn(run_checks, 2, checks, runtime="cann", timeout=60)
