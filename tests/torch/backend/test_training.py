"""PyTorch's parallel training, run on Gloo and on the backend."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.torch_ranks import run_torch_ranks
from tests.torch.backend.references import assert_equal


def create_network():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))


def train_model(model, seed, create_batch=lambda generator: torch.randn(4, 6, generator=generator)):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(create_batch(generator)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor().detach() if isinstance(p, DTensor) else p.detach() for p in model.parameters()]


def train_ddp(rank, size):
    torch.manual_seed(rank)
    model = nn.Sequential(create_network(), nn.BatchNorm1d(5))
    return train_model(
        DistributedDataParallel(model, bucket_cap_mb=0.0001, gradient_as_bucket_view=True), rank
    )


def train_ddp_with_unused_parameters(rank, size):
    model = create_network()
    model.unused = nn.Parameter(torch.ones(3))
    return train_model(DistributedDataParallel(model, find_unused_parameters=True), rank)


def train_ddp_with_sparse_gradients(rank, size):
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(9, 6, sparse=True), create_network()))
    return train_model(model, rank, lambda generator: torch.randint(9, [4], generator=generator))


def train_ddp_with_hooks(rank, size):
    compressing, factoring = (
        DistributedDataParallel(create_network()),
        DistributedDataParallel(create_network()),
    )
    compressing.register_comm_hook(None, default_hooks.fp16_compress_hook)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    factoring.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train_model(compressing, rank), train_model(factoring, rank)


def train_fsdp(rank, size):
    model, mesh = create_network(), init_device_mesh("cpu", [size])
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train_model(model, rank)


def train_tensor_parallel(rank, size):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train_model(parallelize_module(create_network(), init_device_mesh("cpu", [size]), plan), 0)


def train_fsdp_over_tensor_parallel(rank, size):
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(
        create_network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    return train_model(fully_shard(model, mesh=mesh["data"]), mesh["data"].get_local_rank())


def redistribute_dtensors(rank, size):
    mesh = init_device_mesh("cpu", [size])
    tensors = [distribute_tensor(torch.randn(7, 5), mesh, [Shard(0)])]
    tensors.append(DTensor.from_local(torch.randn(7, 5) + rank, mesh, [Partial()]))
    return [x.redistribute(mesh, [to]).to_local() + 0 for x in tensors for to in (Shard(1), Replicate())]


def run_functional_collectives(rank, size):
    group = dist.group.WORLD
    x = (torch.randn(2 * size, 3) + rank).requires_grad_()

    def call_collectives(x):
        return [
            functional.all_reduce(x, "sum", group),
            functional.all_gather_single(x, 0, group),
            functional.reduce_scatter_single(x, "max", 0, group),
            functional.all_to_all_single(x, None, None, group),
            functional.broadcast(x, 1, group),
        ]

    results = call_collectives(x.detach())
    results += torch.compile(call_collectives, backend="aot_eager", fullgraph=True)(x.detach())
    results += functional.all_reduce_coalesced([x.detach(), x.detach()[0]], "min", group)
    operators = vars(torch)["ops"]._c10d_functional  # As `torch.ops`, cloudpickle would try to pickle it.
    out = torch.empty(2 * size * size, 3)
    operators.wait_tensor(operators.all_gather_into_tensor_out(x.detach(), size, group.group_name, out=out))
    (functional.all_to_all_single_autograd(x, None, None, group) * x).sum().backward()
    return [result + 0 for result in [*results, out, x.grad]]


PROGRAMS = [
    train_ddp,
    train_ddp_with_unused_parameters,
    train_ddp_with_sparse_gradients,
    train_ddp_with_hooks,
    train_fsdp,
    train_tensor_parallel,
    redistribute_dtensors,
    run_functional_collectives,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_two_ranks_match_gloo_bitwise(program):
    torch.testing.assert_close(
        run_torch_ranks(program), run_torch_ranks(program, backend="gloo"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "program", [train_ddp, train_fsdp, train_fsdp_over_tensor_parallel, redistribute_dtensors]
)
def test_two_hosts_match_gloo(program):
    torch.testing.assert_close(
        run_torch_ranks(program, "aabb"), run_torch_ranks(program, "aabb", backend="gloo")
    )


def test_asynchronous_checkpoint_loads_with_another_sharding(tmp_path):
    def body(rank, size):
        mesh, full = init_device_mesh("cpu", [size]), torch.randn(5, 4)
        checkpoint.async_save(
            {"x": distribute_tensor(full, mesh, [Shard(0)])}, checkpoint_id=tmp_path
        ).result()
        state = {"x": distribute_tensor(torch.zeros(5, 4), mesh, [Shard(1)])}
        checkpoint.load(state, checkpoint_id=tmp_path)
        assert torch.equal(state["x"].full_tensor(), full)

    run_torch_ranks(body)


def test_ddp_and_fsdp_train_alike_with_buffers_from_the_shared_pool(monkeypatch):
    monkeypatch.setenv("DDP_DISABLE_COMM_MEM", "0")

    def body(rank, size):
        backend_type = type(dist.group.WORLD.get_backend(torch.device("cpu")))
        with mock.patch.object(
            backend_type, "allocate_tensor", autospec=True, side_effect=backend_type.allocate_tensor
        ) as allocate_tensor:
            ddp_parameters = train_model(DistributedDataParallel(create_network()), rank)
            assert allocate_tensor.called
            allocate_tensor.reset_mock()
            torch.manual_seed(0)
            model = fully_shard(create_network(), mesh=init_device_mesh("cpu", [size]))
            model.set_allocate_memory_from_process_group_for_comm(True)
            assert_equal(train_model(model, rank), ddp_parameters)
            assert allocate_tensor.called

    run_torch_ranks(body)
