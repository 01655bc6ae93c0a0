"""Gradients of the collectives, and the version counters of the tensors that they write."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pyhccl_aiv as aiv
from tests.support.waiting import wait_until

SIZE = 3
MATRIX = [[1, 0, 2], [2, 2, 1], [0, 3, 1]]
COUNTS = [4, 0, 2]
REDUCTIONS = {
    "sum": lambda xs: torch.stack(xs).sum(0),
    "avg": lambda xs: torch.stack(xs).mean(0),
    "prod": lambda xs: functools.reduce(torch.mul, xs),
    "max": lambda xs: torch.stack(xs).amax(0),
    "min": lambda xs: torch.stack(xs).amin(0),
}


def exchange_rows(xs, rank):
    return torch.cat([x[sum(row[:rank]) :][: row[rank]] for x, row in zip(xs, MATRIX, strict=True)])


def exchange_with_gaps(xs, rank):
    """Every rank gets row 1 of each peer, in reverse rank order, with a gap before each."""
    return torch.stack([row for x in reversed(xs) for row in (torch.zeros_like(x[1]), x[1])])


def list_cases(comm, ops):
    """Returns pairs of a call on this rank's x, and the same result computed from every rank's x."""
    rank, column = comm.rank, [row[comm.rank] for row in MATRIX]
    gaps = {"send_displs": [1] * SIZE, "recv_displs": [5, 3, 1]}

    def bind(collective, *arguments, select=lambda x: x, **keywords):
        return lambda x, async_op: collective(select(x), *arguments, **keywords, async_op=async_op)

    def gather_uneven(xs, rank):
        return torch.cat([x[:count] for x, count in zip(xs, COUNTS, strict=True)])

    cases = [
        (bind(comm.all_to_all), lambda xs, rank: torch.cat([x.chunk(SIZE)[rank] for x in xs])),
        (bind(comm.all_to_all_v, MATRIX[rank], column), exchange_rows),
        (bind(comm.all_to_all_v, MATRIX[rank]), exchange_rows),
        (bind(comm.all_to_all_v, [1] * SIZE, **gaps), exchange_with_gaps),
        (bind(comm.all_to_all_vc, MATRIX), exchange_rows),
        (bind(comm.all_gather, select=torch.t), lambda xs, rank: torch.cat([x.T for x in xs])),
        (bind(comm.all_gather, select=torch.sum), lambda xs, rank: torch.stack([x.sum() for x in xs])),
        (bind(comm.all_gather_v, COUNTS, select=lambda x: x[: COUNTS[rank]]), gather_uneven),
        (bind(comm.all_gather_v, select=lambda x: x[: COUNTS[rank]]), gather_uneven),
        (bind(comm.broadcast, 1, select=torch.clone), lambda xs, rank: xs[1]),
    ]
    for op in ops:
        reduce = REDUCTIONS[op]
        cases += [
            (bind(comm.all_reduce, op), lambda xs, rank, f=reduce: f(xs)),
            (
                bind(comm.all_reduce, op, select=torch.sum),
                lambda xs, rank, f=reduce: f([x.sum() for x in xs]),
            ),
            (bind(comm.reduce_scatter, op), lambda xs, rank, f=reduce: f(xs).chunk(SIZE)[rank]),
            (bind(comm.reduce_scatter_v, COUNTS, op), lambda xs, rank, f=reduce: f(xs).split(COUNTS)[rank]),
        ]
    return cases


def compute_loss(result, rank):
    weights = torch.arange(result.numel()).reshape(result.shape) + rank + 1
    return (weights * result * result).real.sum()


def check_gradients(comm):
    for dtype, ops in [(torch.float64, REDUCTIONS), (torch.complex128, ["sum", "avg", "prod"])]:
        torch.manual_seed(0)
        # Small integers give ties for max and min, and zeros for prod.
        xs = [torch.randint(-2, 3, (6, 2)).to(dtype) for _ in range(SIZE)]
        xs = [(x + 1j * x.flip(0) if x.is_complex() else x).requires_grad_() for x in xs]
        x = xs[comm.rank]
        for call, compute_reference in list_cases(comm, ops):
            total_loss = sum(compute_loss(compute_reference(xs, rank), rank) for rank in range(SIZE))
            expected = torch.autograd.grad(total_loss, xs, create_graph=True, materialize_grads=True)
            (expected_second,) = torch.autograd.grad(
                sum(compute_loss(grad, 0) for grad in expected), x, materialize_grads=True
            )
            for async_op in (False, True):
                result = call(x, async_op)
                if async_op:
                    with torch.no_grad():  # The mode at the time of the call decides.
                        assert result.wait() is result.wait()
                        result = result.wait()
                assert_close(result, compute_reference(xs, comm.rank))
                (grad,) = torch.autograd.grad(compute_loss(result, comm.rank), x, create_graph=True)
                assert_close(grad, expected[comm.rank])
                assert_close(torch.autograd.grad(compute_loss(grad, 0), x)[0], expected_second)


def test_first_and_second_derivatives_match_a_single_process(spawn):
    spawn(check_gradients, SIZE)


def check_rejections(comm):
    leaf, plain = torch.ones(2, requires_grad=True), torch.ones(2)
    for text, call in [
        ("out= does not support autograd", lambda **mode: comm.all_reduce(leaf * 1, out=plain, **mode)),
        ("out= does not support autograd", lambda **mode: comm.all_to_all(plain, out=leaf * 1, **mode)),
        (
            "out= does not support autograd",
            lambda **mode: comm.all_reduce(leaf, out=np.ones(2, "f4"), **mode),
        ),
        (
            "out= does not support autograd",
            lambda **mode: comm.all_reduce(np.ones(2, "f4"), out=leaf, **mode),
        ),
        ("leaf tensor that requires grad", lambda **mode: comm.broadcast(leaf, **mode)),
        ("leaf tensor that requires grad", lambda **mode: comm.broadcast(leaf[:1], **mode)),
        (
            "no gradient for x of dtype torch.complex64",
            lambda **mode: comm.all_reduce(leaf * 1j, "max", **mode),
        ),
    ]:
        for async_op in (False, True):
            with pytest.raises(ValueError, match=text):
                call(async_op=async_op)
        with torch.no_grad():
            call()
    with torch.autograd.forward_ad.dual_level():
        with pytest.raises(ValueError, match="dual tensor"):
            comm.all_reduce(torch.autograd.forward_ad.make_dual(plain, plain))
        comm.all_reduce(plain)
    pooled = comm.empty(2, torch.float32).requires_grad_()
    with pytest.raises(aiv.UnsupportedError, match="requires grad"), comm.capture():
        comm.all_reduce(pooled)
    with torch.no_grad():
        assert not comm.all_reduce(leaf).requires_grad

    parameter = torch.nn.Parameter(torch.full((2,), float(comm.rank)))
    assert comm.broadcast(parameter, 1).is_leaf and parameter.tolist() == [1, 1]


def check_backward_errors(comm):
    x = torch.ones(2, requires_grad=True)
    results = [comm.all_reduce(x), comm.all_reduce(x)]
    with pytest.raises(aiv.MismatchError, match="Every rank must differentiate the same results"):
        results[comm.rank].sum().backward()

    intermediate = comm.broadcast(x * 1)
    comm.broadcast(intermediate, async_op=True)  # It may complete during the next call.
    assert (
        torch.autograd.grad(comm.all_reduce(intermediate).sum(), x)[0].tolist() == [4 * (comm.rank == 0)] * 2
    )

    intermediate = x * 1
    work = comm.all_reduce(intermediate, async_op=True)
    comm.barrier()
    intermediate.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified in place before wait\(\)"):
        work.wait().sum().backward()


def check_version_counters(comm, marker):
    weight = torch.ones(2, requires_grad=True)

    def assert_detected(saved, overwrite):
        loss = (weight * saved).real.sum()
        overwrite()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    for out in [torch.ones(2), torch.ones(4)[::2], torch.ones(2, dtype=torch.complex64).conj()]:
        x = torch.ones(2, dtype=out.dtype)
        assert_detected(out, functools.partial(comm.all_reduce, x, out=out))
        assert_detected(out, functools.partial(comm.all_gather_v, x[:1], out=out, async_op=True))
        comm.barrier()
        version = x._version
        comm.broadcast(x, 1)
        assert (x._version > version) == (comm.rank == 0)

    # Rank 0 saves the tensor while its call is in flight, as rank 1 has not made the call yet.
    x = torch.ones(2)
    if comm.rank == 0:
        work = comm.all_reduce(x, out=x, async_op=True)
        assert_detected(x, lambda: (marker.touch(), work.wait()))
    else:
        wait_until(marker.exists)
        comm.all_reduce(x)

    x, out = comm.empty(2, torch.float32).fill_(1), comm.empty(2, torch.float32)
    with comm.capture() as graph:
        result = comm.all_reduce(x)
        comm.all_to_all(x, out=out)
    version = x._version
    assert_detected(result, graph.replay)
    assert_detected(out, graph.replay)
    assert x._version == version

    with torch.inference_mode():
        inference_tensor = torch.ones(2)
    assert comm.all_reduce(inference_tensor, out=inference_tensor).tolist() == [2, 2]


def check_flat_collectives(comm):
    x = torch.ones(2, 3, requires_grad=True)
    version = x._version
    assert comm._flat.all_reduce(x.T if comm.rank else x, out=x) is x
    assert (x._version, x.unique().tolist()) == (version, [2])
    received = comm._flat.all_to_all_v(x, [1, 5])
    assert (received.shape, received.requires_grad) == ((10 if comm.rank else 2,), False)


def check_uncommon_gradients(comm):
    """Rank 0's gradient is sparse, or zeros that have no memory, and rank 1's is dense."""
    x = torch.ones(2, 1, requires_grad=True)
    rows = torch.nn.functional.embedding(torch.tensor([0, 3]), comm.all_gather(x), sparse=comm.rank == 0)
    assert torch.autograd.grad(rows.sum(), x)[0].tolist() == [[[2], [0]], [[0], [2]]][comm.rank]
    total = comm.all_reduce(x)
    assert torch.autograd.grad((total if comm.rank else total.sgn()).sum(), x)[0].tolist() == [[1], [1]]

    with torch.inference_mode():
        parameter = torch.nn.Parameter(torch.ones(1))
    assert comm.all_reduce(parameter).tolist() == [2]


def check_moved_graph_tensors(comm):
    for move in (torch.Tensor.share_memory_, lambda tensor: tensor.set_(torch.ones(2))):
        for index in range(2):
            tensors = [comm.empty(2, torch.float32).fill_(1) for _ in range(2)]
            with comm.capture() as graph:
                comm.all_reduce(tensors[0], out=tensors[1])
            graph.replay()
            move(tensors[index])
            with pytest.raises(ValueError, match="has moved to other memory"):
                graph.replay()


def test_gradient_is_never_silently_wrong(spawn, tmp_path):
    def body(comm):
        check_rejections(comm)
        check_backward_errors(comm)
        check_version_counters(comm, tmp_path / "marker")
        check_flat_collectives(comm)
        check_uncommon_gradients(comm)
        check_moved_graph_tensors(comm)

    spawn(body, 2)
