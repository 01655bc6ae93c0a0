"""Makes every collective once, and compares its result with plain NumPy."""

import functools

import ml_dtypes  # noqa: F401 (registers names such as "bfloat16" with NumPy)
import numpy as np

from pyhccl_aiv._communicator.arrays import read_array

UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def create_input(rank, shape, dtype):
    values = np.random.default_rng([rank, *shape]).integers(0, 7, shape)
    return (values % 2 if dtype == "bool" else values).astype(dtype)


def assert_result(result, expected):
    if not isinstance(result, np.ndarray):
        assert str(result.dtype) == f"torch.{expected.dtype}"
        result = read_array(result.cpu(), "result")
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(result, expected)


def copy_to_pool(comm, array):
    copy = comm.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def check_collectives(comm, rows, dtype, convert=np.array, passes_out=False, width=3, ops=("sum",)):
    """Makes each collective once. `convert` copies an ndarray to the kind of array under test."""
    me, ranks = comm.rank, range(comm.size)

    def check_call(collective, expected, x, *args):
        out = convert(np.zeros_like(expected)) if passes_out else None
        argument = convert(x)
        result = collective(argument, *args, out=out)
        assert out is None or result is out
        assert type(result) is type(argument)
        assert_result(result, expected)
        assert_result(argument, x)

    matrix = np.array([[rows * ((2 * i + j + 1) % 4) // 2 for j in ranks] for i in ranks])
    uneven = [
        np.split(create_input(i, (matrix[i].sum(), width), dtype), matrix[i].cumsum()[:-1]) for i in ranks
    ]
    received = np.concatenate([uneven[i][me] for i in ranks])
    check_call(comm.all_to_all_v, received, np.concatenate(uneven[me]), matrix[me], matrix[:, me])
    check_call(comm.all_to_all_v, received, np.concatenate(uneven[me]), matrix[me].tolist())
    check_call(comm.all_to_all_vc, received, np.concatenate(uneven[me]), matrix)
    first_blocks = [uneven[i][0] for i in ranks]
    check_call(comm.all_gather_v, np.concatenate(first_blocks), first_blocks[me], matrix[:, 0])
    check_call(comm.all_gather_v, np.concatenate(first_blocks), first_blocks[me])

    equal = [create_input(i, (rows * comm.size, width), dtype) for i in ranks]
    local_rows = slice(me * rows, (me + 1) * rows)
    check_call(comm.all_to_all, np.concatenate([x[local_rows] for x in equal]), equal[me])
    check_call(comm.all_gather, np.concatenate([x[:rows] for x in equal]), equal[me][:rows])
    assert_result(comm.broadcast(convert(equal[me]), comm.size - 1), equal[-1])

    counts = np.diff(np.linspace(0, (rows * comm.size) ** 0.5, comm.size) ** 2, prepend=0).astype(int)
    counts[-1] += rows * comm.size - counts.sum()
    for op in ops:
        reduced = functools.reduce(UFUNCS[op], equal)
        check_call(comm.all_reduce, reduced, equal[me], op)
        check_call(comm.reduce_scatter, reduced[local_rows], equal[me], op)
        check_call(comm.reduce_scatter_v, np.split(reduced, counts.cumsum())[me], equal[me], counts, op)
        x = convert(equal[me])
        assert_result(comm.all_reduce(x, op, out=x), reduced)
