"""Asynchronous calls never block before they are awaited, and complete even if they never are."""

import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pyhccl_aiv as aiv
from tests.support.torch_ranks import run_torch_ranks
from tests.support.waiting import wait_until

layouts = pytest.mark.parametrize("hosts", ["aa", "aabb"])


@layouts
def test_two_groups_called_in_opposite_orders_complete(hosts):
    def body(rank, size):
        groups = [dist.new_group(), dist.new_group()]
        tensors = [torch.ones(3), torch.full([5], 2.0)]
        order = [1, 0] if rank % 2 else [0, 1]
        futures = [dist.all_reduce(tensors[i], group=groups[i], async_op=True).get_future() for i in order]
        assert [future.wait()[0].tolist() for future in futures] == [
            [size * (i + 1)] * len(tensors[i]) for i in order
        ]
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
        assert all(work.wait() for work in works)
        assert tensors[0].tolist() == [size**2] * 3

    run_torch_ranks(body, hosts)


@layouts
def test_message_is_delivered_while_a_collective_is_pending(hosts):
    def body(rank, size):
        x, message = torch.ones(3), torch.zeros(1)
        if rank == 1:
            dist.recv(message, 0)
        work = dist.all_reduce(x, async_op=True)
        future = work.get_future()
        if rank == 0:
            assert not work.is_completed() and not future.done()
            with pytest.raises(aiv.CollectiveTimeout):
                work.wait(timedelta(milliseconds=20))
            dist.send(message, 1)
        assert future.wait()[0].tolist() == [size] * 3

    run_torch_ranks(body, hosts)


@layouts
def test_unawaited_calls_complete_and_release_their_tensors(hosts):
    def body(rank, size):
        for synchronize in (dist.barrier, lambda: dist.barrier(async_op=True).wait()):
            x, gathered = torch.ones(3), [torch.zeros(1) for _ in range(size)]
            dist.all_reduce(x, async_op=True)
            dist.all_gather(gathered, torch.tensor([rank + 1.0]), async_op=True)
            synchronize()
            assert x.tolist() == [size] * 3
            assert torch.cat(gathered).tolist() == list(range(1, size + 1))

        assert dist.all_gather(gathered, torch.zeros(1), async_op=True).get_future_result().wait() == 0
        assert not any(gathered)
        reference = weakref.ref(gathered[0])
        del gathered
        wait_until(lambda: reference() is None)

    run_torch_ranks(body, hosts)


@layouts
def test_callback_can_await_another_future(hosts):
    def body(rank, size):
        def reduce_again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        time.sleep(0.05 * rank)
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        assert future.then(reduce_again).wait()[0] == size**2

    run_torch_ranks(body, hosts)
