"""One collective call as every rank makes it, with its result by plain NumPy."""

import functools
import itertools
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (Gives NumPy the name bfloat16.)
import numpy as np

# A name that ends in "?" omits its receive counts.
COLLECTIVES = [
    "all_to_all_v",
    "all_to_all_v?",
    "all_to_all_vc",
    "all_to_all",
    "all_reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "all_gather",
    "all_gather_v",
    "all_gather_v?",
    "broadcast",
    "barrier",
]
WITH_DATA = COLLECTIVES[:-1]
WITH_OUT = COLLECTIVES[:-2]
REDUCTIONS = ["all_reduce", "reduce_scatter", "reduce_scatter_v"]
UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

# Rows of 16 bytes for each peer: a message that is inlined in its header, and one that is read in place.
SMALL, LARGE = 2, 17_000


@dataclass(frozen=True)
class Step:
    collective: str
    rows: int = SMALL
    pooled: bool = False
    is_async: bool = False
    dtype: str = "float32"
    row_shape: tuple = (4,)
    op: str = "sum"
    root: int = 0
    passes_out: bool = True
    seed: int = 0
    counts: tuple = ()  # counts[i][j] rows go from i to j, where they may vary; by default `rows` do.

    @property
    def name(self):
        return self.collective.rstrip("?")

    def get_count_matrix(self, size):
        return np.array(self.counts) if self.counts else np.full((size, size), self.rows)

    def make_input(self, rank, size):
        matrix = self.get_count_matrix(size)
        rows = {
            "all_to_all_v": matrix[rank].sum(),
            "all_to_all_vc": matrix[rank].sum(),
            "all_to_all": self.rows * size,
            "reduce_scatter": self.rows * size,
            "reduce_scatter_v": matrix[0].sum(),
            "all_gather_v": matrix[0, rank],
        }.get(self.name, self.rows)
        return make_numbers(self.seed, rank, (rows, *self.row_shape), self.dtype, self.op == "prod")

    def make_arguments(self, rank, size):
        matrix = self.get_count_matrix(size).tolist()
        return {
            "all_to_all_v": {"send_counts": matrix[rank], "recv_counts": [row[rank] for row in matrix]},
            "all_to_all_v?": {"send_counts": matrix[rank]},
            "all_to_all_vc": {"count_matrix": matrix},
            "all_reduce": {"op": self.op},
            "reduce_scatter": {"op": self.op},
            "reduce_scatter_v": {"counts": matrix[0], "op": self.op},
            "all_gather_v": {"counts": matrix[0]},
            "broadcast": {"root": self.root},
        }.get(self.collective, {})

    def compute_expected(self, rank, size):
        matrix = self.get_count_matrix(size)
        inputs = [self.make_input(peer, size) for peer in range(size)]

        def select_rows(x, counts):
            return np.split(x, counts.cumsum())[rank]

        if self.name.startswith("all_to_all"):
            return np.concatenate([select_rows(x, counts) for x, counts in zip(inputs, matrix, strict=True)])
        if self.name.startswith("all_gather"):
            return np.concatenate(inputs)
        if self.name == "broadcast":
            return inputs[self.root]
        reduced = functools.reduce(UFUNCS[self.op], inputs)
        if self.op == "avg":
            reduced = reduced / reduced.dtype.type(size)
        return reduced if self.name == "all_reduce" else select_rows(reduced, matrix[0])


@functools.lru_cache(32)
def make_numbers(seed, rank, shape, dtype, as_factors):
    """Small enough that no sum or product rounds, so the order of a reduction does not matter."""
    low, high = (0, 2) if dtype == "bool" else (1, 3) if as_factors else (0, 16)
    numbers = np.random.default_rng([seed, rank]).integers(low, high, shape, np.uint8).astype(dtype)
    numbers.flags.writeable = False
    return numbers


class Call:
    """A step on one rank. Change `arguments` to make it invalid."""

    def __init__(self, comm, step):
        self.comm, self.step = comm, step
        self.arguments = step.make_arguments(comm.rank, comm.size)
        self.expected = None
        if step.name != "barrier":
            self.expected = step.compute_expected(comm.rank, comm.size)
            self.arguments["x"] = self.copy_array(step.make_input(comm.rank, comm.size))
        if step.passes_out and step.collective in WITH_OUT:
            self.arguments["out"] = self.copy_array(np.zeros_like(self.expected))

    def copy_array(self, array):
        """Returns a copy in the step's kind of memory."""
        copy = (self.comm.empty if self.step.pooled else np.empty)(array.shape, array.dtype)
        copy[...] = array
        return copy

    def start(self):
        """Returns a function that gives the result."""
        method = getattr(self.comm, self.step.name)
        if self.step.is_async:
            return method(**self.arguments, async_op=True).wait
        result = method(**self.arguments)
        return lambda: result

    def check(self, result):
        if self.expected is None:
            assert result is None
        else:
            assert (result.dtype, result.shape) == (self.expected.dtype, self.expected.shape), self.step
            assert np.array_equal(result, self.expected), self.step

    def run(self):
        self.check(self.start()())


def generate_variants(collectives, exhaustive=True):
    """Each collective small and large, ordinary and pooled, blocking and asynchronous.

    Unless `exhaustive`, half of them, in which each pair of those choices still occurs.
    """
    for index, collective in enumerate(collectives):
        for large, pooled, is_async in itertools.product([False, True], repeat=3):
            if collective == "barrier":
                is_included = not (large or pooled)
            else:
                is_included = exhaustive or (large + pooled + is_async + index) % 2
            if is_included:
                yield Step(collective, LARGE if large else SMALL, pooled, is_async)
