import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from pyhccl_aiv import moe
from pyhccl_aiv.torch import swiglu
from tests.support.torch_ranks import run_torch_ranks


def compute_reference(x, dim):
    """Returns the result, and the gradient of the sum of its squares."""
    x = x.clone().requires_grad_()
    gate, up = x.chunk(2, dim)
    y = gate / (1 + torch.exp(-gate)) * up
    y.square().sum().backward()
    return y.detach(), x.grad


def run_forward_and_backward(x, dim, **options):
    y = swiglu(x.requires_grad_(), dim, **options)
    y.full_tensor().square().sum().backward()
    return y, x.grad


def test_plain_tensor_matches_formula():
    x = torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(swiglu(x, -2), compute_reference(x, 1)[0])
    assert swiglu(torch.empty(3, 0)).shape == (3, 0)
    with pytest.raises(ValueError, match="even size"):
        swiglu(x)


def test_every_placement_matches_the_unsharded_result():
    def body(rank, size):
        mesh = init_device_mesh("cpu", (2, 2))
        for placements, (shape, dim) in itertools.product(
            itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2), [((5, 8), -1), ((6, 3), 0)]
        ):
            full = torch.randn(shape)
            y, gradient = run_forward_and_backward(distribute_tensor(full, mesh, placements), dim)
            assert y.placements == placements
            torch.testing.assert_close(
                (y.full_tensor(), gradient.full_tensor()), compute_reference(full, dim)
            )

        full = torch.randn(3, 8)
        partial = (full * (0.25 if rank < 2 else 0.75)).chunk(2, 1)[rank % 2]
        y, gradient = run_forward_and_backward(DTensor.from_local(partial, mesh, [Partial(), Shard(1)]), 1)
        torch.testing.assert_close((y.full_tensor(), gradient.full_tensor()), compute_reference(full, 1))

    run_torch_ranks(body, "aaaa")


def test_paired_shards_need_no_exchange():
    def body(rank, size):
        mesh, full = init_device_mesh("cpu", [size]), torch.randn(3, 8)
        x = distribute_tensor(moe.interleave_gate_up(full, size), mesh, [Shard(1)])
        get_history = dist.group.WORLD.communicator.history
        before = get_history()
        swiglu(x, paired=True)
        assert get_history() == before
        swiglu(x).to_local()
        assert get_history() != before

        y, gradient = run_forward_and_backward(x, -1, paired=True)
        gradient = moe.deinterleave_gate_up(gradient.full_tensor(), size)
        torch.testing.assert_close((y.full_tensor(), gradient), compute_reference(full, 1))
        with pytest.raises(ValueError, match="multiple of 4"):
            swiglu(distribute_tensor(torch.ones(6), mesh, [Shard(0)]), paired=True)

    run_torch_ranks(body)
