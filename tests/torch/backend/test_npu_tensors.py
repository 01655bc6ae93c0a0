"""NPU tensors, on the strict mock with the torch_npu stub."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import pyhccl_aiv as aiv
from pyhccl_aiv.torch._backend import get_communicator
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.backend.references import CALL_MODES, assert_equal, create_input, reduce_inputs

layouts = pytest.mark.parametrize("hosts", ["aa", "aab"])


def run_on_npus(body, hosts="aa"):
    """Calls `body(rank, size, device)`. The devices are in reverse order, so no index equals its rank."""

    def run_rank(rank, size):
        torch.npu.set_device(device := torch.device("npu", 7 - rank))
        body(rank, size, device)

    run_torch_ranks(run_rank, hosts, npu_stub=True)


@layouts
def test_every_collective_matches_the_reference(hosts):
    def check_collectives(call, rank, size, device):
        peers, root = range(size), size - 1
        inputs = [create_input(peer, size, 2) for peer in peers]
        x, total = inputs[rank], sum(inputs)

        def allocate(*shape):
            return torch.empty(shape, device=device)

        def assert_result(actual, expected):
            assert_equal(
                [tensor.cpu() for tensor in actual] if type(actual) is list else actual.cpu(), expected
            )

        for op, dtype in [
            (ReduceOp.SUM, torch.bfloat16),
            (ReduceOp.PRODUCT, torch.int64),
            (ReduceOp.BOR, torch.int32),
        ]:
            call(dist.all_reduce, out := x.to(device, dtype), op)
            assert_result(out, reduce_inputs(size, size, 2, dtype=dtype, op=op))
        call(dist.all_reduce, (out := x.to(device))[:, 0], ReduceOp.AVG)
        torch.testing.assert_close(out.cpu(), torch.stack([total[:, 0] / size, x[:, 1]], 1))
        call(dist.reduce, out := x.to(device), root)
        assert_result(out, total if rank == root else x)
        call(dist.broadcast, out := x.to(device), root)
        assert_result(out, inputs[root])
        call(dist.all_gather_single, out := allocate(size, size, 2), x.to(device))
        assert_result(out, torch.stack(inputs))
        call(dist.all_gather, out := [allocate(peer, 2) for peer in peers], x[:rank].to(device))
        assert_result(out, [inputs[peer][:peer] for peer in peers])
        call(dist.reduce_scatter_single, out := allocate(2), x.to(device))
        assert_result(out, total[rank])
        call(dist.reduce_scatter, out := allocate(2), list(x.to(device)))
        assert_result(out, total[rank])
        call(dist.all_to_all_single, out := allocate(size, 2), x.to(device))
        assert_result(out, torch.stack(inputs)[:, rank])
        call(dist.all_to_all, out := [allocate(2) for _ in peers], list(x.to(device)))
        assert_result(out, [inputs[peer][rank] for peer in peers])
        call(dist.gather, x.to(device), out := [allocate(size, 2) for _ in peers if rank == root], root)
        assert_result(out, inputs if rank == root else [])
        call(dist.scatter, out := allocate(2), list(x.to(device)) if rank == root else None, root)
        assert_result(out, inputs[root][rank])
        call(dist.barrier)

    def body(rank, size, device):
        for call in CALL_MODES:
            check_collectives(call, rank, size, device)

        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for tensor in (tensors := [create_input(rank, length).to(device) for length in (2, 3)]):
                dist.all_reduce(tensor)
        manager.wait()
        assert_equal([tensor.cpu() for tensor in tensors], [reduce_inputs(size, length) for length in (2, 3)])

        ring = [
            dist.P2POp(dist.isend, create_input(rank, 5).to(device), (rank + 1) % size),
            dist.P2POp(dist.irecv, out := torch.empty(5, device=device), (rank - 1) % size),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(ring))
        assert_equal(out.cpu(), create_input((rank - 1) % size, 5))

        # torch_npu's `gather` calls the backend directly, and without options.
        out = [torch.empty(1, device=device) for _ in range(size)]
        dist.group.WORLD.get_backend(device).allgather(
            [out], [torch.full([1], rank + 0.0, device=device)]
        ).wait()
        assert torch.cat(out).tolist() == list(range(size))

        dist.all_reduce(x := torch.ones(1))
        assert x.item() == size
        if communicator := get_communicator(dist.group.WORLD, device):
            assert (communicator.runtime, dist.group.WORLD.communicator.runtime) == ("cann", "mock")
            assert any("aiv_all_gather" in (call.kernel or "") for call in communicator.history())
        assert (communicator is None) == (len(set(hosts)) > 1)

    run_on_npus(body, hosts)


@layouts
def test_result_is_ordered_between_the_calling_and_the_waiting_stream(hosts):
    def body(rank, size, device):
        calling_stream, waiting_stream = torch.npu.Stream(), torch.npu.Stream()
        waits = [lambda work: work.wait(), lambda work: work.get_future().wait(), lambda work: dist.barrier()]
        for (index, wait), is_list in itertools.product(enumerate(waits), [False, True]):
            with torch.npu.stream(calling_stream):
                out = torch.zeros(size, 4, device=device)
                x = torch.full([4], 10.0 * index + rank, device=device)
                collective, outputs = (
                    (dist.all_gather, list(out)) if is_list else (dist.all_gather_single, out)
                )
                work = collective(outputs, x, async_op=True)
                del x
                torch.full([4], -1.0, device=device)  # It takes the input's memory if that has been freed.
            with torch.npu.stream(waiting_stream):
                wait(work)
                assert out[:, 0].tolist() == [10 * index + peer for peer in range(size)]

    run_on_npus(body, hosts)


@layouts
def test_ddp_matches_training_on_the_cpu(hosts):
    def train_model(model, device):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(create_input(10 * step + dist.get_rank(), 4, 3).to(device)).square().mean().backward()
            optimizer.step()
        return [value.cpu() for value in model.state_dict().values()]

    def body(rank, size, device):
        torch.manual_seed(rank)
        network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        for hook in (None, default_hooks.fp16_compress_hook):
            states = []
            for model_device in (device, torch.device("cpu")):
                model = DistributedDataParallel(copy.deepcopy(network).to(model_device), bucket_cap_mb=1e-5)
                if hook:
                    model.register_comm_hook(None, hook)
                states.append(train_model(model, model_device))
            torch.testing.assert_close(*states, rtol=0, atol=2e-3 if hook else 1e-5)

    run_on_npus(body, hosts)


def test_calls_in_a_captured_graph_run_at_each_replay():
    def body(rank, size, device):
        x, gathered = torch.zeros(4, device=device), torch.zeros(size, 4, device=device)
        dist.all_reduce(x)  # As with HCCL, the group's first call on NPU tensors must precede the capture.
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            dist.all_reduce(x)
            dist.all_gather_single(gathered, x, async_op=True).wait()
        for value in (1.0, 2.0):
            x.fill_(value + rank)
            graph.replay()
            assert gathered.tolist() == [[2 * value + 1] * 4] * size

    run_on_npus(body)


def test_wrong_device_raises_on_every_rank():
    def body(rank, size, device):
        with pytest.raises(aiv.MismatchError):
            dist.all_reduce(torch.ones(1, device=device if rank else "cpu"), group=dist.new_group())

        x = torch.ones(size, device=device)
        dist.all_reduce(x)
        for call in CALL_MODES:
            for output, input in [(x.cpu(), x[:1]), (x, x[:1].cpu())]:
                with pytest.raises(ValueError, match=r"cpu|host"):
                    call(dist.all_gather_single, output, input)
        with pytest.raises(
            aiv.MismatchError if rank else ValueError, match="is on npu:0, but this rank uses npu:7"
        ):
            dist.all_reduce(x if rank else x.to("npu:0"))

    run_on_npus(body)


def test_ranks_that_share_an_npu_raise():
    def body(rank, size, device):
        with pytest.raises(aiv.HcclError, match="share a device"):
            dist.all_reduce(torch.ones(1, device="npu:0"))

    run_on_npus(body)
