"""The steps of an executor. A step runs a set of one operator's tasks, and merges adjacent ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..._native.moe import compute_swiglu, compute_swiglu_gradient
from .._dispatch.operands import Array
from .._dispatch.transport import Ranges, Transport
from .._records import Integers
from .._schedules.schedule import Operator
from .matmul import multiply_matrices
from .tables import Tables

type Tensors = Mapping[int, Array]
type Kernel = Callable[[int, Tensors, list[int]], object]
"""Runs one custom task, given its `task_index`, the tensors by slot and the bounds of the local experts."""


class Launch(NamedTuple):
    """The arguments of one run of a schedule."""

    transport: Transport
    tables: Tables
    tensors: Tensors


class Step(ABC):
    """`indices` are the `task_index` of each of this rank's tasks that the step runs."""

    def __init__(self, op: Operator, indices: Integers) -> None:
        self.op, self.indices = op, indices

    @abstractmethod
    def run(self, launch: Launch) -> None: ...


class PutStep(Step):
    """The puts of all ranks. On the device they are one-sided; here the receiver makes a matching call.

    A call transfers consecutive tiles of one local expert between each pair of ranks.
    """

    def __init__(self, op: Operator, senders: Integers, indices: Integers, rank: int, shape: tuple[int, int]):
        """`senders[i]` runs the put `indices[i]`. `shape` is (rank count, local expert count)."""
        super().__init__(op, indices[senders == rank])
        ranks, local_experts = shape
        tiles = op.split_num // (ranks * local_experts)
        entry, first, stop = _find_runs(senders * op.split_num + indices, tiles)
        ordinal = np.arange(len(entry)) - np.searchsorted(entry, entry)
        sender, destination, expert = np.unravel_index(entry, (ranks, ranks, local_experts))
        calls, call = np.unique(ordinal * local_experts + expert, return_inverse=True)

        columns = np.stack([entry, first * op.split_value, (stop - first) * op.split_value])
        runs = np.zeros((len(columns), 2, len(calls), ranks), np.int64)  # What is sent, then received.
        for side, (local, peer) in enumerate([(sender, destination), (destination, sender)]):
            runs[:, side, call[local == rank], peer[local == rank]] = columns[:, local == rank]
        self._entries, self._first_rows, self._max_rows = runs

    def run(self, launch: Launch) -> None:
        tables, entries, first = launch.tables.puts[self.op.kind], self._entries, self._first_rows
        counts = np.minimum(np.maximum(tables.size.take(entries) - first, 0), self._max_rows)
        launch.transport.exchange_ranges(
            launch.tensors[self.op.inputs[1]],
            Ranges(counts[0], tables.source_offset.take(entries[0]) + first[0]),
            launch.tensors[self.op.outputs[0]],
            Ranges(counts[1], tables.target_offset.take(entries[1]) + first[1]),
        )


class MatmulStep(Step):
    """Tasks of one local expert. As on the device, a task's core selects its share of the product's rows."""

    def __init__(self, op: Operator, indices: Integers, cores: Integers, num_cores: int) -> None:
        super().__init__(op, indices)
        self._expert, self._num_cores = int(indices[0]) // num_cores, num_cores
        _, first, stop = _find_runs(cores, num_cores)
        self._shares = list(zip(first.tolist(), stop.tolist(), strict=True))

    def run(self, launch: Launch) -> None:
        op, tensors, expert = self.op, launch.tensors, self._expert
        rows = slice(*launch.tables.bounds[expert : expert + 2])
        left, right, out = tensors[op.inputs[0]][rows], tensors[op.inputs[1]], tensors[op.outputs[0]]
        if op.kind == "weight_grad":
            left, right, out = left.T, right[rows], out[expert]
        else:
            right, out = right[expert].T if op.transposed[1] else right[expert], out[rows]
        for first, stop in self._shares:
            share = slice(len(out) * first // self._num_cores, len(out) * stop // self._num_cores)
            multiply_matrices(left[share], right, out[share])


class SwigluStep(Step):
    """Consecutive tiles are consecutive rows, even across experts, because received rows are dense."""

    def __init__(self, op: Operator, indices: Integers, local_experts: int) -> None:
        super().__init__(op, indices)
        tiles = op.split_num // local_experts
        _, first, stop = _find_runs(indices, op.split_num)
        self._runs = [
            ((a // tiles, a % tiles * op.split_value), (b // tiles, (b % tiles + 1) * op.split_value))
            for a, b in zip(first.tolist(), (stop - 1).tolist(), strict=True)
        ]
        self._function: Callable[..., None] = (
            compute_swiglu if op.kind == "swiglu" else compute_swiglu_gradient
        )

    def run(self, launch: Launch) -> None:
        op, bounds = self.op, launch.tables.bounds
        for ends in self._runs:
            rows = slice(*(min(bounds[expert] + row, bounds[expert + 1]) for expert, row in ends))
            self._function(*(launch.tensors[slot][rows] for slot in op.inputs + op.outputs), op.clamp_limit)


class CustomStep(Step):
    def __init__(self, op: Operator, indices: Integers, kernel: Kernel) -> None:
        super().__init__(op, indices)
        self._kernel = kernel

    def run(self, launch: Launch) -> None:
        for index in self.indices.tolist():
            self._kernel(index, launch.tensors, launch.tables.bounds)


def group_indices(keys: Integers) -> Iterator[Integers]:
    """Yields the indices of each distinct key, in ascending order of key."""
    order = np.argsort(keys, kind="stable")
    return filter(len, np.split(order, np.flatnonzero(np.diff(keys[order])) + 1))


def _find_runs(numbers: Integers, period: int) -> tuple[Integers, Integers, Integers]:
    """For each run of consecutive numbers within a period, returns the period, its start and its stop."""
    periods, offsets = np.divmod(np.unique(numbers), period)
    starts = (np.diff(periods, prepend=-1) != 0) | (np.diff(offsets, prepend=-1) != 1)
    return periods[starts], offsets[starts], offsets[np.roll(starts, -1)] + 1
