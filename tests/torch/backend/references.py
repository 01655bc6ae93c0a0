"""Inputs that every rank can compute for every other rank, and their expected reductions."""

import functools

import torch
from torch.distributed import ReduceOp

from tests.support.waiting import wait_until

BITWISE_OPS = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
REDUCE_OPS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
} | BITWISE_OPS


def create_input(rank, *shape, dtype=torch.float32):
    """Returns small integers, so that no order of reduction rounds."""
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def reduce_inputs(size, *shape, dtype=torch.float32, op=ReduceOp.SUM):
    return functools.reduce(REDUCE_OPS[op], [create_input(rank, *shape, dtype=dtype) for rank in range(size)])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def call_blocking(collective, *arguments, **options):
    collective(*arguments, **options)


def call_asynchronously(collective, *arguments, **options):
    work = collective(*arguments, **options, async_op=True)
    assert work.wait()
    wait_until(work.is_completed)  # On an NPU, `wait` returns once the kernels are queued.


CALL_MODES = (call_blocking, call_asynchronously)
