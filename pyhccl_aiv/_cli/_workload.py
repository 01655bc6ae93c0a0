"""One collective with inputs whose result is known, for `doctor` and `bench`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from .._core.dtypes import DataType

REDUCING_COLLECTIVES = ("all_reduce", "reduce_scatter", "reduce_scatter_v")

# Each rank's input repeats a random pattern. Its length is prime, so that a wrong offset is detected.
_PATTERN_LENGTH = 4093
_MAX_EXACT_INTEGER = 127  # Every dtype represents the integers up to this exactly.


def count_chunks(op: str, size: int) -> int:
    """Returns the number of per-rank chunks in the larger of a call's input and output."""
    return 1 if op in ("all_reduce", "broadcast") else size


class Workload:
    """`count` is the elements in a chunk. With `uneven`, per-rank counts range from 0 to twice that."""

    def __init__(
        self,
        comm: Communicator,
        op: str,
        dtype: DataType,
        count: int,
        *,
        reduction: str = "sum",
        root: int = 0,
        uneven: bool = False,
        pooled: bool = False,
    ) -> None:
        rank, ranks = comm.rank, range(comm.size)
        patterns = _create_patterns(comm.size, reduction if op in REDUCING_COLLECTIVES else None)
        matrix = np.full((comm.size, comm.size), count)
        if uneven and op.endswith(("_v", "_vc")):
            matrix *= np.add.outer(ranks, 2 * np.array(ranks) + 1) % 3
        counts, starts = matrix[0].tolist(), matrix.cumsum(axis=1) - matrix
        reduced = _reduce_patterns(patterns, reduction, dtype)

        # The result is a list of runs: a pattern, a start index in it, and a length.
        arguments: tuple[object, ...]
        if op.startswith("all_to_all"):
            length = matrix[rank].sum()
            runs = [(patterns[peer], starts[peer, rank], matrix[peer, rank]) for peer in ranks]
            v_arguments = (matrix[rank].tolist(), matrix[:, rank].tolist())
            arguments = {"all_to_all": (), "all_to_all_v": v_arguments, "all_to_all_vc": (matrix,)}[op]
        elif op.startswith("all_gather"):
            length, runs = counts[rank], [(patterns[peer], 0, counts[peer]) for peer in ranks]
            arguments = (counts,) if op == "all_gather_v" else ()
        elif op.startswith("reduce_scatter"):
            length, runs = sum(counts), [(reduced, starts[0, rank], counts[rank])]
            arguments = (counts, reduction) if op == "reduce_scatter_v" else (reduction,)
        elif op == "all_reduce":
            length, runs, arguments = count, [(reduced, 0, count)], (reduction,)
        else:
            length, runs, arguments = count, [(patterns[root], 0, count)], (root,)

        def repeat_pattern(pattern: NDArray[Any], start: int, run_length: int) -> NDArray[Any]:
            return np.resize(np.roll(pattern.astype(dtype.numpy), -start), run_length)

        allocate: Callable[..., NDArray[Any]] = comm.empty if pooled else np.empty
        self._expected = np.concatenate([repeat_pattern(*run) for run in runs])
        x = allocate(length, dtype.numpy)
        x[:] = repeat_pattern(patterns[rank], 0, length)
        self._is_broadcast_root = op == "broadcast" and rank == root
        self.call: Callable[[], object]
        if op == "broadcast":
            self._out, self.call = x, partial(comm.broadcast, x, root)
        else:
            self._out = allocate(len(self._expected), dtype.numpy)
            self.call = partial(getattr(comm, op), x, *arguments, out=self._out)
        self.poison_output()

    def poison_output(self) -> None:
        if not self._is_broadcast_root:
            self._out.view(np.uint8).fill(0xFF)

    def count_wrong_elements(self) -> int:
        bits = f"u{self._out.itemsize}"
        return int(np.count_nonzero(self._out.view(bits) != self._expected.view(bits)))


@cache
def _create_patterns(size: int, reduction: str | None) -> NDArray[np.int64]:
    """Returns values whose reduction is exact in any order and type, as an NPU's order is not fixed."""
    random = np.random.default_rng(0)
    if reduction not in ("sum", "avg", "prod"):
        return random.integers(0, _MAX_EXACT_INTEGER + 1, (size, _PATTERN_LENGTH))
    patterns = np.full((size, _PATTERN_LENGTH), int(reduction == "prod"))
    for _ in range(2 if reduction == "prod" else _MAX_EXACT_INTEGER // 5):
        chosen_ranks = random.integers(0, size, _PATTERN_LENGTH)
        patterns[chosen_ranks, np.arange(_PATTERN_LENGTH)] += random.integers(1, 6, _PATTERN_LENGTH)
    return patterns


def _reduce_patterns(patterns: NDArray[np.int64], reduction: str, dtype: DataType) -> Any:
    if reduction == "avg" and "int" in dtype.name:
        return patterns.sum(axis=0) // len(patterns)
    return getattr(patterns, "mean" if reduction == "avg" else reduction)(axis=0)
