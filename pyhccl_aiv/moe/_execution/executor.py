"""Runs one rank's part of a job's schedules."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core import trace
from ..._core.validation import validate_integer
from .._dispatch.operands import validate_float_type
from .._dispatch.transport import create_transport
from .._records import Integers
from .._schedules.findings import ScheduleError
from .._schedules.schedule import Operator, Schedule
from .._schedules.workers import simulate
from .._verifier.structure import find_malformed_operators
from .ordering import order_steps
from .steps import Kernel, Launch, Step, Tensors
from .tables import Tables


class Executor:
    """One rank's part of a job's schedules, compiled into steps that run on the CPU.

    Any schedules that finish run as they are written, even if they compute a wrong result.

    Args:
        schedules: The schedules of all ranks, or a `Plan`. Later edits to them have no effect.
        rank: The rank whose part to compile.
        kernels: For the name of each custom operator, a `function(task_index, tensors, bounds)`. Local expert
            e has the rows `bounds[e]:bounds[e + 1]`.

    Raises:
        ScheduleError: If the schedules deadlock or contain a malformed operator.
        ValueError: If `rank` is out of range, or `kernels` lacks a custom operator.
    """

    def __init__(
        self, schedules: Iterable[Schedule], rank: int, kernels: Mapping[str, Kernel] | None = None
    ) -> None:
        run, kernels = simulate(schedules), kernels or {}
        if findings := list(find_malformed_operators(run.job)):
            raise ScheduleError(findings)
        self.size, self.local_experts = run.job.ep, run.job.local_experts
        self.rank = validate_integer("rank", rank, 0, self.size - 1)
        self.operators = run.job.ranks[self.rank].operators
        for op in self.operators:
            if op.kind == "custom" and op.name not in kernels:
                raise ValueError(f"the custom operator {op.name!r} needs a function in an Executor's kernels")
        self._steps = list(order_steps(run, self.rank, kernels))
        self._tiled = [(op, self._count_tiled_rows(op)) for op in self.operators if op.is_put or op.is_swiglu]

    def run(self, comm: Any, rows: ArrayLike, tensors: Tensors) -> None:
        """Runs the schedule. Every rank must call it. An error on one rank aborts the communicator.

        Args:
            comm: A `Communicator` or a `torch.distributed` process group.
            rows: Integers of shape [ranks, experts]: `rows[q][g]` rows go from rank q to expert g. The offset
                tables and group lists are derived from it.
            tensors: A C-contiguous array for each slot. Sent rows are sorted by expert, and received rows by
                local expert and then source rank.

        Raises:
            TypeError: If a slot lacks an array, or its dtype is not supported.
            ValueError: If `comm` has another rank or size, an array is too small, or an expert gets more
                rows than the schedule's tiles cover.
        """
        transport = create_transport(comm)
        try:
            if (transport.rank, transport.size) != (self.rank, self.size):
                raise ValueError(
                    f"the executor is for rank {self.rank} of {self.size}, "
                    f"not rank {transport.rank} of {transport.size}"
                )
            tables = Tables(self._validate_rows(rows), self.rank)
            self._validate_coverage(tables)
            for op in self.operators:
                self._validate_tensors(op, tables, tensors)
            with np.errstate(all="ignore"):
                self._launch(Launch(transport, tables, tensors))
        except BaseException as error:
            transport.abort(error)
            raise

    def _launch(self, launch: Launch) -> None:
        """Runs the steps without validating the arguments."""
        if (tracer := trace.active) is None:
            for step in self._steps:
                step.run(launch)
        else:
            for step in self._steps:
                _run_traced(step, launch, tracer)

    def _validate_coverage(self, tables: Tables) -> None:
        """Rejects, on all ranks, a routing with rows that the schedule has no tiles for."""
        for op, covered in self._tiled:
            rows = tables.max_block_rows if op.is_put else tables.max_expert_rows
            if rows > covered:
                raise ValueError(
                    f"an expert gets {rows} rows{' from one rank' if op.is_put else ''}, but the schedule's "
                    f"{op.name} covers only {covered}; plan it with a larger seq_size"
                )

    def _count_tiled_rows(self, op: Operator) -> int:
        return op.split_num // (self.local_experts * (self.size if op.is_put else 1)) * op.split_value

    def _validate_rows(self, rows: ArrayLike) -> Integers:
        counts, shape = np.asarray(rows), (self.size, self.size * self.local_experts)
        if counts.shape != shape or counts.dtype.kind not in "iu" or counts.min() < 0:
            raise ValueError(f"rows must be counts of shape {list(shape)}, by rank and expert, not {rows!r}")
        return counts.astype(np.int64)

    def _validate_tensors(self, op: Operator, tables: Tables, tensors: Tensors) -> None:
        """Slicing would hide an array that is too short."""
        slots = op.inputs + op.outputs
        if op.is_put:
            lengths = [tables.sent_rows, tables.received_rows][:: 1 if op.kind == "dispatch" else -1]
            min_lengths = dict(zip((1, -1), lengths, strict=True))
        elif op.is_matmul:
            min_lengths = dict.fromkeys((0, 1, -1), tables.received_rows)
            min_lengths[-1 if op.kind == "weight_grad" else 1] = self.local_experts
        else:
            min_lengths = dict.fromkeys(range(len(slots)), tables.received_rows if op.is_swiglu else 0)
        for position, length in min_lengths.items():
            slot, row_shape = slots[position], op.shapes[position][1:]
            array = tensors.get(slot)
            if not isinstance(array, np.ndarray):
                raise TypeError(f"{op.name} needs a NumPy array in slot {slot}, not {type(array).__name__}")
            if op.kind == "custom":
                continue
            if not op.is_put:
                validate_float_type(f"slot {slot} of {op.name}", array.dtype)
            if array.ndim < 2 or len(array) < length or row_shape not in ((), array.shape[1:]):
                raise ValueError(
                    f"{op.name} needs {length} rows{f' of shape {list(row_shape)}' if row_shape else ''} "
                    f"in slot {slot}, which has the shape {list(array.shape)}"
                )


def _run_traced(step: Step, launch: Launch, tracer: trace.Tracer) -> None:
    begin = time.monotonic_ns()
    step.run(launch)
    end = time.monotonic_ns()
    for index in np.sort(step.indices).tolist():
        tracer.span(step.op.name, "moe", begin, end, task=step.op.task_ids[index], merged=len(step.indices))
