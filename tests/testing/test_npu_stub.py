"""The torch_npu stub. One job runs many checks, as each job imports PyTorch."""

import copy
import io
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import pyhccl_aiv as aiv


def write_in_place(x):
    y = x.clone()
    y[::2, 1:3] += 1
    y.t()[0].zero_()
    y[y > 1] = 5
    y.index_add_(0, torch.tensor([0, 0], device=x.device), x[:2])
    y[1].copy_(y[2])
    return y


def resize_tensors(x):
    y = x.flatten().clone()
    alias = y[:2]
    y.resize_(40)[0] = 7
    return y[:20], alias, torch.add(x, 1, out=x.new_empty(0)), torch.cumsum(x, 0, out=x.new_empty(5, 4).t())


def draw_numbers(x):
    torch.manual_seed(3)
    return torch.rand(3, device=x.device), torch.randint_like(x, 9), torch.randperm(5, device=x.device)


def save_and_load(x):
    torch.save(x[1:], file := io.BytesIO())
    file.seek(0)
    return torch.load(file), copy.deepcopy(x)


OPERATIONS = [
    lambda x: (x @ x.t() + 1, x.sum(), x.half() * 0.1, x.bfloat16().softmax(1), x.long() % 3, 2**x),
    lambda x: (*x.topk(2), *x.sort(0), x.argmax(), torch.cat([x, x]), torch.stack(x.unbind()), x.flip(0)),
    lambda x: (x.nonzero(), x[x > 0], x.round().unique(), x.abs().long().flatten().bincount(), x[[0, 2]]),
    lambda x: (x.view(torch.int32), x.t().contiguous(), x.unfold(1, 2, 2), x[0].expand(3, 5) + 0, x[:0] * 2),
    lambda x: (x.to(torch.complex64).mul(1j).conj().clone(), torch._neg_view(x) + 0, torch._neg_view(x)),
    lambda x: (torch.arange(4, device=x.device), x.new_full([2], 3), x * torch.tensor(2), x.new_tensor([1])),
    lambda x: (x.long().abs().flatten().repeat_interleave(2), torch.where(x > 0, x, 0), x.long() & 1),
    lambda x: (write_in_place(x), functional.one_hot(x.argmax(1), 5)),
    resize_tensors,
    draw_numbers,
    save_and_load,
]


def check_operators_match_cpu(device):
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)) * 2
    for operation in OPERATIONS:
        for result, expected in zip(operation(x.to("npu")), operation(x.clone()), strict=True):
            assert type(result) is torch.Tensor and result.device == device
            assert_close(result.cpu(), expected, rtol=0, atol=0)
    y = x.npu()
    assert (y.is_npu, y[0, 0].item(), y.tolist(), y._base) == (True, x[0, 0].item(), x.tolist(), None)
    assert f"device='{device}'" in repr(y)
    assert torch.tensor([1], device="npu").device == torch.zeros(1, device="npu").device == device
    assert y.to("npu") is y and y.to("cpu", non_blocking=True).equal(x)
    assert y.to(f"npu:{device.index + 2}").cpu().equal(x)
    with torch.inference_mode():
        assert (x.to("npu") + 1).device == device
    with pytest.raises(RuntimeError, match="same device"):
        y + x
    with pytest.raises(RuntimeError, match="same device"):
        y.index_select(0, torch.tensor([0]))
    with pytest.raises(IndexError):
        y[torch.tensor([9], device=device)]


def create_model():
    torch.manual_seed(0)
    layers = [nn.Embedding(9, 4), nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2), nn.LayerNorm(4), nn.SiLU()]
    return nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8, 0), nn.Flatten(), nn.Linear(8, 3))


def train_model(model, device, seed=0):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    tokens = torch.randint(9, (4, 3), generator=torch.Generator().manual_seed(seed)).to(device)
    for _ in range(2):
        optimizer.zero_grad()
        functional.cross_entropy(model(tokens), tokens[:, 0] % 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [value.cpu() for value in model.state_dict().values()]


def check_training_matches_cpu(device):
    assert_close(train_model(create_model().to("npu"), device), train_model(create_model(), "cpu"))
    x = torch.ones(2, requires_grad=True)
    x.to(device).square().sum().backward()
    assert x.grad.tolist() == [2, 2]


def check_task_queue_is_drained_for_current_device(device):
    stream = torch.npu.current_stream()
    x = torch.empty(4, device=device)
    torch.npu.synchronize()
    with aiv.mock.record() as recording:
        x.fill_(1)
        with torch.npu.device(device.index + 2):
            handle = stream.npu_stream
        assert "aclrtMemcpyAsync" not in recording.names
        assert stream.npu_stream == handle
        assert recording.names.count("aclrtMemcpyAsync") == 1


def check_streams_are_ordered_only_by_events(device):
    x, side = torch.zeros(4, device=device), torch.npu.Stream()
    torch.npu.synchronize()
    with aiv.mock.block_stream(side.npu_stream):
        with torch.npu.stream(side):
            x.add_(1).mul_(3)
            doubled = x * 2
        assert not side.query()
        assert x.tolist() == [0] * 4
        torch.npu.current_stream().wait_stream(side)
        total = doubled.sum()
        assert not torch.npu.current_stream().record_event().query()
    assert (total.item(), x.tolist()) == (24, [3] * 4)

    with aiv.mock.block_stream(torch.npu.current_stream().npu_stream):
        x[torch.full([1], 9, device=device)]
    with pytest.raises(RuntimeError, match=r"earlier operator.*out of bounds"):
        torch.npu.synchronize()

    streams = []
    with torch.npu.stream(side):
        thread = threading.Thread(target=lambda: streams.append(torch.npu.current_stream(device)))
        thread.start()
        thread.join()
    assert streams == [torch.npu.default_stream()]


def check_allocator_reuses_freed_memory(device):
    before = torch.npu.memory_allocated()
    x = torch.empty(12345, device=device)
    assert x.isnan().all() and torch.npu.memory_allocated() >= before + x.nbytes
    address, side = x.data_ptr(), torch.npu.Stream()
    del x
    with torch.npu.stream(side):
        assert torch.empty(12345, device=device).data_ptr() != address
    x = torch.empty(12345, device=device)
    assert x.data_ptr() == address
    with aiv.mock.block_stream(side.npu_stream):
        x.record_stream(side)
        del x
        other = torch.empty(12345, device=device)
        assert other.data_ptr() != address
    side.synchronize()
    assert torch.empty(12345, device=device).data_ptr() == address
    del other
    assert torch.npu.memory_allocated() == before
    allocation_count = aiv.mock.resources().allocations
    torch.npu.empty_cache()
    assert aiv.mock.resources().allocations < allocation_count


def check_graph_replays_operators(device):
    x, graph, side = torch.ones(3, device=device), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        x.add_(1)
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = torch.cat([x * 2, torch.ones(1, device=device)]).sum()
        torch.npu.current_stream().wait_stream(side)
        noise = torch.rand(4, device=device)
        normalized = functional.batch_norm(x[None], x, torch.ones_like(x))
    assert x.tolist() == [1] * 3 and not torch.npu.is_current_stream_capturing()
    draws = []
    for expected in (13, 19):
        graph.replay()
        assert y.item() == expected
        draws.append(noise.tolist())
    assert draws[0] != draws[1] and normalized.tolist() == [[0] * 3]
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.npu.NPUGraph().capture_begin()
    with pytest.raises(RuntimeError, match="NPU function error"), torch.npu.graph(torch.npu.NPUGraph()):
        x[0].item()


def check_formats_are_recorded(device):
    import torch_npu

    x = torch.ones(2, 2, device=device)
    tiled = torch_npu.npu_format_cast(x, 29)
    assert [
        torch_npu.get_npu_format(each) for each in (x, tiled[0], torch_npu.npu_format_cast(tiled, 2))
    ] == [2, 29, 2]
    assert torch_npu.npu is torch.npu


def all_reduce_bucket(comm, bucket):
    future = torch.futures.Future(devices=[bucket.buffer().device])
    averaged = future.then(lambda total: total.value() / comm.size)
    future.set_result(comm.all_reduce(bucket.buffer()))
    return averaged


def check_distributed_wrappers_train(device):
    """PyTorch's fake backend moves no data, so this does not depend on ours."""
    dist.init_process_group("cpu:fake,npu:fake", store=FakeStore(), rank=device.index, world_size=2)
    x = torch.full([1, 2], device.index + 1.0)
    replicated = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).npu(), [device], init_sync=False)
    replicated.register_comm_hook(aiv.init(), all_reduce_bucket)
    replicated(x).sum().backward()
    assert replicated.module.weight.grad.tolist() == [[1.5, 1.5]]
    torch.optim.AdamW(replicated.parameters()).step()

    sharded = fully_shard(nn.Linear(2, 4).npu())
    sharded(x.pin_memory()).sum().backward()
    gradient = sharded.weight.grad.to_local()
    assert (gradient.device, gradient.shape) == (device, (2, 2))
    dist.destroy_process_group()


@pytest.mark.ranks(2)
def test_stub_behaves_like_a_device(comm, npu_stub):
    torch.npu.set_device(comm.rank)
    device = torch.device("npu", comm.rank)
    check_operators_match_cpu(device)
    check_training_matches_cpu(device)
    check_task_queue_is_drained_for_current_device(device)
    check_allocator_reuses_freed_memory(device)
    check_formats_are_recorded(device)
    check_distributed_wrappers_train(device)
    check_streams_are_ordered_only_by_events(device)
    check_graph_replays_operators(device)

    x = torch.full([3], comm.rank + 1.0, device="npu")
    total = comm.all_reduce(x * 2)
    assert total.device == device and total.tolist() == [6] * 3


NPU_PROGRAM = """
    import torch, torch_npu
    import pyhccl_aiv as aiv

    def test_sum():
        comm = aiv.init()
        torch.npu.set_device(comm.rank)
        assert comm.all_reduce(torch.ones(1).npu()).item() == comm.size

    if __name__ == "__main__":
        test_sum()
"""


@pytest.mark.parametrize(
    "command", [("pyhccl-aiv", "run", "-n", 2), (sys.executable, "-m", "pytest")], ids=["run", "pytest"]
)
def test_option_enables_stub(write_script, run_command, command):
    run_command(*command, "--npu-stub", write_script(NPU_PROGRAM, "test_npu.py"))


def test_function_enables_stub_for_later_ranks_only_if_mock_was_used(run_python):
    source = """
        import sys
        import pyhccl_aiv as aiv
        from pyhccl_aiv.testing import enable_npu_stub

        aiv.mock.is_strict()
        enable_npu_stub()
        assert "torch" not in sys.modules
        import torch

        print(aiv.spawn(lambda comm: torch.ones(2, device="npu").sum().item(), 1))
        torch.ones(1, device="npu")
    """
    result = run_python(source, status=1)
    assert result.stdout == "[2.0]\n"
    assert "used the mock before enable_npu_stub()" in result.stderr
