"""Every call of `torch.distributed` against a reference that each rank computes alone."""

import functools
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.support.torch_ranks import run_torch_ranks
from tests.torch.backend.references import (
    BITWISE_OPS,
    CALL_MODES,
    REDUCE_OPS,
    assert_equal,
    create_input,
    reduce_inputs,
)

# One host; hosts of equal size; and unequal hosts whose ranks are not consecutive.
all_layouts = pytest.mark.parametrize("hosts", ["a", "aaa", "aabb", "aba"])
two_layouts = pytest.mark.parametrize("hosts", ["aa", "aab"])

FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGER_DTYPES = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def run_in_both_modes(body, hosts):
    run_torch_ranks(lambda rank, size: [body(call, rank, size) for call in CALL_MODES], hosts)


@all_layouts
def test_reductions_match_the_reference(hosts):
    def body(call, rank, size):
        for op, dtype in itertools.product(REDUCE_OPS, [*FLOAT_DTYPES, *INTEGER_DTYPES, torch.bool]):
            if op in BITWISE_OPS and dtype in FLOAT_DTYPES:
                continue
            x = create_input(rank, 2 * size, 3, dtype=dtype)
            expected = reduce_inputs(size, 2 * size, 3, dtype=dtype, op=op)
            call(dist.all_reduce, out := x.clone(), op)
            assert_equal(out, expected)
            if dtype not in (torch.float32, torch.int64):
                continue
            call(dist.reduce, out := x.clone(), size - 1, op)
            assert_equal(out, expected if rank == size - 1 else x)
            call(dist.reduce_scatter_single, out := x.new_empty(2, 3), x, op)
            assert_equal(out, expected.chunk(size)[rank])
            call(dist.reduce_scatter, out := x.new_empty(2, 3), list(x.chunk(size)), op)
            assert_equal(out, expected.chunk(size)[rank])
            assert_equal(x, create_input(rank, 2 * size, 3, dtype=dtype))

        call(dist.all_reduce, out := create_input(rank, 9), ReduceOp.AVG)
        torch.testing.assert_close(out, reduce_inputs(size, 9) / size)
        call(dist.all_reduce, out := create_input(rank, 9), dist._make_nccl_premul_sum(0.25))
        assert_equal(out, reduce_inputs(size, 9) / 4)
        call(dist.reduce, out := create_input(rank, 9) * 1j, 0)
        assert_equal(out, (create_input(rank, 9) if rank else reduce_inputs(size, 9)) * 1j)
        for shape in [(), (0,), (1,), (300_001,)]:  # The last is sharded between the cross-host groups.
            call(dist.all_reduce, out := create_input(rank, *shape))
            assert_equal(out, reduce_inputs(size, *shape))
        call(dist.all_reduce, torch.empty(0, dtype=torch.int32), ReduceOp.BOR)

    run_in_both_modes(body, hosts)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abab"])
def test_edge_values_reduce_alike_on_one_host_and_several(hosts):
    def body(rank, size):
        for dtype, op in itertools.product(FLOAT_DTYPES, [ReduceOp.MAX, ReduceOp.MIN]):
            x = torch.full([size + 1], rank, dtype=dtype)
            x[rank] = torch.nan
            dist.all_reduce(x, op)
            assert_equal(x, torch.tensor([torch.nan] * size + [3 if op == ReduceOp.MAX else 0], dtype=dtype))

        for dtype in [*INTEGER_DTYPES, torch.uint16, torch.uint32, torch.uint64]:
            limits = torch.iinfo(dtype)
            columns = [
                [limits.max - 2 * peer for peer in range(size)],
                [limits.min + peer for peer in range(size)],
                [limits.max if peer % 2 else limits.min for peer in range(size)],
            ]
            for op, reduce in [
                (ReduceOp.AVG, lambda values: sum(values) // size),
                (ReduceOp.MAX, max),
                (ReduceOp.MIN, min),
            ]:
                x = torch.tensor([column[rank] for column in columns], dtype=dtype)
                dist.all_reduce(x, op)
                assert x.tolist() == [reduce(column) for column in columns], (dtype, op)

        x, out = torch.arange(size) + 2**62 + 2 * rank, torch.empty(1, dtype=torch.int64)
        dist.reduce_scatter_single(out, x, ReduceOp.AVG)
        assert out.item() == 2**62 + 3 + rank
        for op, expected in [(ReduceOp.SUM, 6), (ReduceOp.AVG, 1.5), (ReduceOp.MAX, 3)]:
            dist.all_reduce(x := torch.tensor([rank]).to(torch.float8_e4m3fn), op)
            assert x.item() == expected

    run_torch_ranks(body, hosts)


@two_layouts
def test_sparse_all_reduce_returns_the_coalesced_sum(hosts):
    def body(call, rank, size):
        for dtype, sparse_dim in [(torch.float32, 2), (torch.bfloat16, 1), (torch.int8, 2)]:
            dense = [create_input(peer, 5, 3, dtype=dtype) * (peer != 1) for peer in range(size)]
            call(dist.all_reduce, x := dense[rank].to_sparse(sparse_dim))
            assert x.is_coalesced()
            assert_equal(x.to_dense(), sum(dense))

    run_in_both_modes(body, hosts)


@all_layouts
def test_data_movement_matches_the_reference(hosts):
    def body(call, rank, size):
        peers, root = range(size), size - 1
        for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64):
            create = functools.partial(create_input, dtype=dtype)
            allocate = functools.partial(torch.empty, dtype=dtype)
            inputs = [create(peer, 2, 3) for peer in peers]
            for peer in peers:
                call(dist.broadcast, out := create(rank, 2, 3), peer)
                assert_equal(out, inputs[peer])
            call(dist.all_gather_single, out := allocate(size, 2, 3), inputs[rank])
            assert_equal(out, torch.stack(inputs))
            call(dist.all_gather, out := [allocate(2, 3) for _ in peers], inputs[rank])
            assert_equal(out, inputs)
            call(dist.all_gather, out := [allocate(peer, 3) for peer in peers], create(rank, rank, 3))
            assert_equal(out, [create(peer, peer, 3) for peer in peers])
            out = [allocate(2, 3) for _ in peers] if rank == root else None
            call(dist.gather, inputs[rank], out, root)
            assert_equal(out, inputs if rank == root else None)
            call(
                dist.gather_single, inputs[rank], out := allocate(size, 2, 3) if rank == root else None, root
            )
            assert_equal(out, torch.stack(inputs) if rank == root else None)
            call(dist.scatter, out := allocate(2, 3), inputs if rank == root else None, root)
            assert_equal(out, inputs[rank])
            # Explicit split sizes on one rank match omitted ones on the others.
            sizes = None if rank else [1] * size
            call(dist.all_to_all_single, out := allocate(size, 3), create(rank, size, 3), sizes, sizes)
            assert_equal(out, torch.stack([create(peer, size, 3)[rank] for peer in peers]))

            sent = [create(10 * rank + peer, (rank + 2 * peer) % 3, 2) for peer in peers]
            expected = [create(10 * peer + rank, (peer + 2 * rank) % 3, 2) for peer in peers]
            call(dist.all_to_all, out := [torch.empty_like(chunk) for chunk in expected], sent)
            assert_equal(out, expected)
            splits = [[len(chunk) for chunk in chunks] for chunks in (expected, sent)]
            call(dist.all_to_all_single, out := allocate(sum(splits[0]), 2), torch.cat(sent), *splits)
            assert_equal(out, torch.cat(expected))
        call(dist.barrier)

    run_in_both_modes(body, hosts)


@two_layouts
def test_strided_and_overlapping_tensors_get_the_reference_values(hosts):
    def body(call, rank, size):
        for op in (ReduceOp.SUM, ReduceOp.BOR):
            call(dist.all_reduce, (out := create_input(rank, 8, dtype=torch.int32))[::2], op)
            assert_equal(out[::2], reduce_inputs(size, 8, dtype=torch.int32, op=op)[::2])
            assert_equal(out[1::2], create_input(rank, 8, dtype=torch.int32)[1::2])
        call(dist.broadcast, (out := create_input(rank, 2, 3)).T, 0)
        assert_equal(out, create_input(0, 2, 3))
        call(dist.broadcast, out := create_input(rank, 6).view((2, 3) if rank else (6,)), 0)
        assert_equal(out.flatten(), create_input(0, 6))
        call(dist.all_gather_single, (out := torch.empty(2, size)).T, create_input(rank, 4)[::2])
        assert_equal(out.T, torch.stack([create_input(peer, 4)[::2] for peer in range(size)]))

        call(dist.all_gather_single, out := create_input(rank, size, 4), out[rank])
        assert_equal(out, torch.stack([create_input(peer, size, 4)[peer] for peer in range(size)]))
        call(dist.reduce_scatter_single, (out := create_input(rank, size, 4))[rank], out)
        assert_equal(out[rank], reduce_inputs(size, size, 4)[rank])
        call(dist.all_to_all_single, out := create_input(rank, size, 4), out)
        assert_equal(out, torch.stack([create_input(peer, size, 4)[rank] for peer in range(size)]))

        negated_view = (create_input(rank, 1) * 1j + 1j).conj().imag
        call(dist.all_gather_single, out := torch.empty(size), negated_view)
        assert_equal(out, -1 - torch.cat([create_input(peer, 1) for peer in range(size)]))

    run_in_both_modes(body, hosts)


@two_layouts
def test_collectives_leave_autograd_and_storage_state_unchanged(hosts):
    def body(call, rank, size):
        parameter = torch.nn.Parameter(create_input(rank, 2, 3))
        for x in (parameter, parameter * 1, parameter.detach().clone().T):
            version, grad_fn = x._version, x.grad_fn
            call(dist.all_reduce, x)
            call(dist.broadcast, x, 0)
            assert (x._version, x.grad_fn) == (version, grad_fn)
        assert_equal(parameter.detach(), reduce_inputs(size, 2, 3))

        with torch.inference_mode():
            call(dist.all_gather, out := [torch.empty(2) for _ in range(size)], create_input(rank, 2))
            call(dist.all_reduce, total := create_input(rank, 2))
        assert_equal([*out, total], [*(create_input(peer, 2) for peer in range(size)), sum(out)])

        pending = dist._functional_collectives.all_reduce(create_input(rank, 4), "sum", dist.group.WORLD)
        call(dist.all_reduce, pending)
        assert_equal(pending.wait(), size * reduce_inputs(size, 4))

        for dtype, op in [
            (torch.float32, "SUM"),
            (torch.bool, "SUM"),
            (torch.int8, "AVG"),
            (torch.int8, "BOR"),
        ]:
            call(dist.all_reduce, x := torch.ones(4, dtype=dtype), getattr(ReduceOp, op))
            assert x.untyped_storage().resizable()  # FSDP frees memory by resizing.

    run_in_both_modes(body, hosts)


@two_layouts
def test_object_coalesced_and_list_forms_match_the_reference(hosts):
    def body(rank, size):
        objects = [{"rank": peer, "text": "x" * 100 * peer} for peer in range(size)]
        dist.all_gather_object(out := [None] * size, objects[rank])
        assert out == objects
        dist.broadcast_object_list(out := [objects[rank]], 1)
        assert out == [objects[1]]
        dist.gather_object(objects[rank], out := [None] * size if rank == 1 else None, 1)
        assert out == (objects if rank == 1 else None)
        dist.scatter_object_list(out := [None], objects, 1)
        assert out == [objects[rank]]

        for device, async_ops in itertools.product([None, torch.device("cpu")], [False, True]):
            with dist._coalescing_manager(device=device, async_ops=async_ops) as manager:
                dist.all_reduce(first := create_input(rank, 2))
                dist.all_reduce(second := create_input(rank, 3))
            manager.wait()
            assert_equal([first, second], [reduce_inputs(size, 2), reduce_inputs(size, 3)])
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            dist.all_gather(gathered := [torch.empty(2) for _ in range(size)], first, async_op=True)
        manager.wait()
        assert_equal(gathered, [first] * size)

        dist.all_reduce_coalesced([tied := create_input(rank, 4), tied, tied[1:]])
        assert_equal(tied, reduce_inputs(size, 4))
        inputs = [[create_input(peer, 2), create_input(peer, 3)] for peer in range(size)]
        dist.all_gather_coalesced(out := [list(map(torch.empty_like, row)) for row in inputs], inputs[rank])
        assert_equal(out, inputs)

        group = dist.group.WORLD
        pair = [create_input(2 * rank + index, 4) for index in range(2)]
        out = [[torch.empty(4) for _ in range(2 * size)] for _ in pair]
        assert_equal(group.allgather(out, pair).get_future().wait(), out)
        assert_equal(out, [[create_input(index, 4) for index in range(2 * size)]] * 2)
        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 1
        group.broadcast(out := [x.clone() for x in pair], options).wait()
        assert_equal(out, [create_input(3, 4)] * 2)
        group.allreduce(pair, ReduceOp.MAX).wait()
        assert_equal(pair, [reduce_inputs(2 * size, 4, op=ReduceOp.MAX)] * 2)
        group.barrier(timeout=timedelta(seconds=30)).wait()

    run_torch_ranks(body, hosts)
