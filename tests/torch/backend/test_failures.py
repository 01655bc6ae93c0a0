"""Bad arguments, mismatched calls, timeouts and lost ranks."""

import itertools
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import pyhccl_aiv as aiv
from pyhccl_aiv.torch import all_to_all_v
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.backend.references import CALL_MODES

layouts = pytest.mark.parametrize("hosts", ["aa", "aabb"])


def test_mismatch_is_raised_by_wait_and_by_the_future():
    def body(rank, size):
        x = torch.ones(4, dtype=torch.int32 if rank else torch.float32)
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(aiv.MismatchError, match=r"float32.*int32"):
            work.wait()
        with pytest.raises(RuntimeError, match="MismatchError"):
            work.get_future().wait()
        assert work.get_future_result().wait() != 0
        assert dist.group.WORLD.get_backend(x.device).get_error().name == "COMM_ERROR"
        later = dist.all_reduce(x, async_op=True)
        with pytest.raises(aiv.MismatchError, match="an earlier call failed"):
            later.wait()

    run_torch_ranks(body)


def test_failure_that_was_never_awaited_warns_at_shutdown():
    def body(rank, size):
        dist.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.warns(RuntimeWarning, match="never awaited"):
            dist.destroy_process_group()

    run_torch_ranks(body)


@layouts
def test_call_that_all_ranks_reject_leaves_the_group_usable(hosts):
    def body(rank, size):
        x, group = torch.ones(size), dist.group.WORLD
        mixed = [torch.ones(1), *[torch.ones(1, dtype=torch.int64)] * (size - 1)]
        collectives = [
            (ValueError, dist.all_to_all_single, x.clone(), x, None, [1] + [0] * (size - 1)),
            (ValueError, dist.all_to_all_single, x.clone(), x, None, [size + 1, -1] + [0] * (size - 2)),
            (ValueError, dist.all_to_all_single, torch.ones(1, size), torch.ones(1, size)),
            (ValueError, dist.all_gather_single, torch.empty(size * size + 1), x),
            (ValueError, dist.reduce_scatter_single, torch.empty(2), x),
            (ValueError, dist.all_reduce, torch.ones(1).expand(3)),
            (ValueError, dist.all_reduce, x.to_sparse(), ReduceOp.MAX),
            (TypeError, dist.all_reduce, x, ReduceOp.BAND),
            (TypeError, dist.all_reduce, x.bool(), ReduceOp.AVG),
            (TypeError, dist.all_gather_single, torch.empty(size * size).int(), x),
            (TypeError, dist.reduce_scatter_single, torch.empty(1).double(), x),
        ]
        for call, (error_type, *arguments) in itertools.product(CALL_MODES, collectives):
            with pytest.raises(error_type) as raised:
                call(*arguments)
            assert isinstance(raised.value, RuntimeError)
        for method, *arguments in [
            (group.allgather, [mixed], mixed[:1]),
            (group.allgather_coalesced, [[output] for output in mixed], mixed[:1]),
            (group.allreduce_coalesced, mixed),
            (group.alltoall, mixed, mixed),
            (group.all_to_all_single, x.long(), x, [], []),
            (group.reduce_scatter, mixed[:1], [mixed]),
        ]:
            with pytest.raises(TypeError, match=r"expected dtype torch\.float32, got torch\.int64"):
                method(*arguments)
        with pytest.raises(ValueError, match=f"invalid root rank: {size}"):
            group.broadcast(x, size)
        dist.all_reduce(x)
        assert x.tolist() == [size] * size

    run_torch_ranks(body, hosts)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_rejection_is_quoted_to_the_peer(hosts):
    def body(rank, size):
        expected = aiv.MismatchError if rank else ValueError
        with pytest.raises(expected, match="add up to 1, but input has 2"):
            dist.all_to_all_single(torch.empty(2), torch.ones(2), None, [1, rank], dist.new_group())
        with pytest.raises(expected, match=r"scalar|0-d"):
            all_to_all_v(torch.ones(2) if rank else torch.ones(()), [1, 1], [1, 1])

    run_torch_ranks(body, hosts)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_calls_that_differ_raise_on_every_rank(hosts):
    def body(rank, size):
        differs, x = rank == 2, torch.ones(3)
        calls = {
            "float32.*int32": lambda group: dist.all_reduce(x.int() if differs else x, group=group),
            "3.* rank 2 .*2": lambda group: dist.broadcast(x[differs:], 0, group),
            "sum.*max": lambda group: dist.all_reduce(
                x, ReduceOp.MAX if differs else ReduceOp.SUM, group, async_op=True
            ).wait(),
            "root=0.*root=1": lambda group: dist.broadcast(x, int(differs), group),
            "all_reduce.*barrier": lambda group: (
                dist.barrier(group) if differs else dist.all_reduce(x, group=group)
            ),
            "rank [01] sends 1 .*expects [02]": lambda group: dist.all_to_all_single(
                torch.empty(3), x, [2, 0, 1] if differs else None, group=group
            ),
        }
        for message, call in calls.items():
            group = dist.new_group()
            with pytest.raises(aiv.MismatchError, match=message):
                call(group)
            with pytest.raises(aiv.MismatchError, match="an earlier call failed"):
                dist.barrier(group)

        with pytest.raises(aiv.MismatchError, match=r"op=band.*op=bor"):
            dist.all_reduce(x.int(), ReduceOp.BOR if differs else ReduceOp.BAND)
        with pytest.raises(aiv.MismatchError, match=r"shape=\(3,\).*shape=\(2,\)"):
            dist.all_reduce(x[differs:].to_sparse())

    run_torch_ranks(body, hosts)


def test_errors_name_the_members_of_a_subgroup():
    def body(rank, size):
        group = dist.new_group([1, 2])
        if rank:
            with pytest.raises(aiv.MismatchError, match="global ranks 1, 2"):
                dist.all_reduce(torch.ones(rank), group=group)

    run_torch_ranks(body, "aaa")


@layouts
def test_each_kind_of_timeout_ends_a_call(hosts):
    def body(rank, size):
        short, options = timedelta(seconds=0.1), dist.AllreduceOptions()
        options.timeout = short
        barrier_group, options_group, changed_group = (dist.new_group() for _ in range(3))
        short_group = dist.new_group(timeout=short)
        dist.set_timeout(short, changed_group)
        dist.barrier()
        if rank == 0:
            for call in (
                lambda: dist.barrier(barrier_group, timeout=short),
                lambda: options_group.allreduce([torch.ones(1)], options).wait(),
                lambda: dist.all_reduce(torch.ones(1), group=changed_group),
                lambda: dist.all_reduce(torch.ones(1), group=short_group, async_op=True).wait(),
            ):
                with pytest.raises(aiv.CollectiveTimeout, match="Timed out waiting 100ms"):
                    call()
        dist.barrier()
        if rank:
            with pytest.raises((aiv.PeerLostError, aiv.CollectiveTimeout)):
                dist.barrier(options_group)

    run_torch_ranks(body, hosts)


@layouts
def test_longer_timeout_replaces_that_of_the_group(hosts):
    def body(rank, size):
        group = dist.new_group(timeout=timedelta(seconds=0.05))
        time.sleep(0.3 * (rank == 1))
        dist.barrier(group, timeout=timedelta(seconds=60))
        dist.set_timeout(timedelta(seconds=60), group)
        time.sleep(0.3 * (rank == 1))
        dist.all_reduce(x := torch.ones(1), group=group)
        assert x.item() == size

    run_torch_ranks(body, hosts)


@layouts
def test_abort_ends_the_pending_calls_of_all_ranks(hosts):
    def body(rank, size):
        group = dist.new_group()
        if rank == 0:
            threading.Timer(0.1, group.abort).start()
        if rank == size - 1:
            with pytest.raises(aiv.PeerLostError):
                dist.recv(torch.ones(1), 0, group)
        with pytest.raises(aiv.PeerLostError):
            dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized()

    run_torch_ranks(body, hosts)


@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
def test_killed_rank_raises_on_every_survivor(hosts):
    def body(rank, size):
        survivors, reduce_group, gather_group = (
            dist.new_group(range(size - 1)),
            dist.new_group(),
            dist.new_group(),
        )
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == size - 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="PeerLostError"):
            loss.backward()
        with pytest.raises(aiv.PeerLostError):
            dist.all_reduce(torch.ones(4), group=reduce_group)
        with pytest.raises(aiv.PeerLostError):
            dist.all_gather_single(torch.ones(size), torch.ones(1), gather_group)
        dist.barrier(survivors)  # No rank learns of the failure through another's exit.

    run_torch_ranks(body, hosts, killed=[len(hosts) - 1])
