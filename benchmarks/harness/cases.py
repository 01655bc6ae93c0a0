"""One rank's arguments to a collective, and its expected result."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLLECTIVES = (
    "all_to_all_v",
    "all_to_all_vc",
    "all_to_all",
    "all_reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "all_gather",
    "all_gather_v",
    "broadcast",
)


class Mode(NamedTuple):
    """How a call is made. The peers use only `rewrites`, `reads` and `allocates`."""

    pooled: bool = False
    rewrites: bool = False
    reads: bool = False
    allocates: bool = False
    dtype: str = "float32"
    op: str = "sum"
    interface: str = "method"


@dataclass(frozen=True)
class Case:
    """`x` is filled with `rank + 1`; `expected` lists the result as runs of (value, length)."""

    x_length: int
    expected: list[tuple[float, int]]
    matrix: list[list[int]]
    counts: list[int]

    @property
    def out_length(self) -> int:
        return sum(length for _, length in self.expected)

    def validate_result(self, result: NDArray[Any]) -> None:
        values, lengths = zip(*self.expected, strict=True)
        if not np.array_equal(result, np.repeat(np.array(values).astype(result.dtype), lengths)):
            raise AssertionError("the result is wrong")


def make_case(collective: str, op: str, elements: int, rank: int, size: int) -> Case:
    """`elements` is the length of the larger of a rank's input and output."""
    ranks = range(size)
    # Uneven shares, from three quarters to five quarters of an equal one.
    ends = np.cumsum(np.linspace(0.75, 1.25, size)) * elements / size
    counts: list[int] = np.diff(np.round(ends), prepend=0).astype(int).tolist()
    matrix = [[counts[(i + j) % size] for j in ranks] for i in ranks]
    share = max(elements // size, 1)
    totals = {"sum": size * (size + 1) // 2, "avg": (size + 1) / 2, "prod": math.factorial(size), "max": size}
    total = totals[op]
    x_length, expected = {
        "all_to_all_v": (elements, [(i + 1, matrix[i][rank]) for i in ranks]),
        "all_to_all_vc": (elements, [(i + 1, matrix[i][rank]) for i in ranks]),
        "all_to_all": (share * size, [(i + 1, share) for i in ranks]),
        "all_reduce": (elements, [(total, elements)]),
        "reduce_scatter": (share * size, [(total, share)]),
        "reduce_scatter_v": (elements, [(total, counts[rank])]),
        "all_gather": (share, [(i + 1, share) for i in ranks]),
        "all_gather_v": (counts[rank], [(i + 1, counts[i]) for i in ranks]),
        "broadcast": (elements, [(1, elements)]),
    }[collective]
    return Case(x_length, expected, matrix, counts)
