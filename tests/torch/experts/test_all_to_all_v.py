import pytest
import torch
import torch.distributed as dist

from pyhccl_aiv.torch import all_to_all_v
from tests.support.torch_ranks import run_torch_ranks


def assert_differentiable(group, rank, size):
    counts = torch.tensor([[(2 * source + target) % 3 for target in range(size)] for source in range(size)])
    destination = torch.arange(size).repeat_interleave(counts[rank])
    for recv_counts in (None, counts[:, rank]):
        x = torch.full((len(destination), 3), rank + 1.0, requires_grad=True)
        rows = all_to_all_v(x, counts[rank], recv_counts, group=group)
        assert rows[:, 0].tolist() == torch.arange(1, size + 1).repeat_interleave(counts[:, rank]).tolist()
        (dx,) = torch.autograd.grad((rows**2).sum() * (rank + 1), x, create_graph=True)
        assert torch.equal(dx, 2 * x * (destination[:, None] + 1))
        (second,) = torch.autograd.grad(dx.sum(), x)
        assert second[:, 0].tolist() == (2 * (destination + 1)).tolist()

    x = torch.ones(size + 1, 2, requires_grad=True)
    all_to_all_v(x, [1] * size, group=group).sum().backward()
    assert x.grad[:, 0].tolist() == [1] * size + [0]


def test_all_to_all_v_is_differentiable_and_validates_counts_on_each_kind_of_group():
    def body(rank, size):
        one_host, gloo = dist.new_subgroups(2)[0], dist.new_group(backend="gloo")
        for group in (None, gloo, dist.init_device_mesh("cpu", [size])):
            assert_differentiable(group, rank, size)
        for group in (one_host, one_host.communicator):
            assert_differentiable(group, rank % 2, 2)
            with pytest.raises(TypeError, match="x must be a tensor"):
                all_to_all_v([1, 2], [1, 1], group=group)
        for message, counts in [
            ("send_counts has 3 entries", [[1, 1, 1]]),
            ("recv_counts has 0 entries", [[1, 1, 1, 1], []]),
            (r"send_counts\[0\] must be from 0", [[-1, 1, 1, 1]]),
            ("need 5 rows, but x has only 4", [[2, 1, 1, 1]]),
        ]:
            with pytest.raises(ValueError, match=message):
                all_to_all_v(torch.ones(4), *counts, group=gloo)
        for group in (None, gloo):
            rows = all_to_all_v(torch.ones(4) * rank, [torch.tensor(1)] * 4, map(int, "1111"), group=group)
            assert rows.tolist() == [0, 1, 2, 3]
        with pytest.raises(ValueError, match="scalar"):
            all_to_all_v(torch.ones(()), [1, 0, 0, 0])

    run_torch_ranks(body, "aabb")
