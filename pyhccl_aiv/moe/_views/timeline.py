"""When each task would run, under a simple cost model. It shows the overlap; it does not predict an NPU."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from .._schedules.findings import ScheduleError
from .._schedules.job import Job
from .._schedules.schedule import Operator, Schedule
from .._schedules.workers import simulate
from .._verifier.structure import find_malformed_operators

Times = NDArray[np.float64]


@dataclass(frozen=True)
class CostModel:
    """The rates of one worker. The defaults are round estimates, not measurements.

    Attributes:
        cube_tflops: Matmul rate, in TFLOP/s.
        vector_gbps: Bytes read and written by SwiGLU, in GB/s.
        put_gbps: Put bandwidth, in GB/s.
        task_us: Fixed cost of a task, in microseconds.
    """

    cube_tflops: float = 12.0
    vector_gbps: float = 50.0
    put_gbps: float = 8.0
    task_us: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < getattr(self, field.name) < math.inf:
                raise ValueError(f"{field.name} must be positive and finite, not {getattr(self, field.name)}")

    def __str__(self) -> str:
        return (
            f"even routing, no contention, and per worker: matmul {self.cube_tflops:g} TFLOP/s, SwiGLU "
            f"{self.vector_gbps:g} GB/s, put {self.put_gbps:g} GB/s, {self.task_us:g} µs a task"
        )


class Timeline:
    """When each task would run under a cost model. It shows overlap and does not predict an NPU.

    Args:
        schedules: Each rank's schedule in rank order, or a `Plan`.
        costs: The assumed rates.

    Attributes:
        start_us: The start of each queue entry of the job, in microseconds.
        end_us: The end of each.
        total_us: The end of the last task.

    Raises:
        ScheduleError: If the schedules are malformed or deadlock.
    """

    def __init__(self, schedules: Iterable[Schedule], costs: CostModel | None = None) -> None:
        run = simulate(schedules)
        job = self.job = run.job
        if findings := list(find_malformed_operators(job)):
            raise ScheduleError(findings)
        costs = self.costs = costs or CostModel()
        cost = np.concatenate([_estimate_task_us(job, op, costs) for op in job.ranks[0].operators])[job.task]
        self.end_us = np.zeros(len(job.task))
        met_at = np.zeros(len(job.thresholds))
        free_at = np.zeros(len(job.bounds) - 1)
        for wave in range(run.num_waves):
            entries = np.flatnonzero(run.wave == wave)
            for share in np.split(entries, np.flatnonzero(np.diff(job.worker[entries])) + 1):
                # A task ends after all the work so far, plus the longest idle time that any wait forced.
                worker, work = job.worker[share[0]], np.cumsum(cost[share])
                idle = np.maximum.accumulate(met_at[job.waits[share]] - (work - cost[share]))
                self.end_us[share] = work + np.maximum(idle, free_at[worker])
                free_at[worker] = self.end_us[share[-1]]
            counted = entries[run.met_in[job.signals[entries]] > wave]
            np.maximum.at(met_at, job.signals[counted], self.end_us[counted])
        self.start_us: Times = self.end_us - cost
        self.total_us = float(self.end_us.max(initial=0))

    def compute_utilization(self, rank: int) -> list[float]:
        """Returns the fractions of the total time for which a rank's cube and vector workers are busy."""
        entries = self.job.get_entry_slice(rank)
        queue = self.job.worker[entries] % self.job.workers_per_rank // self.job.cores
        work = np.bincount(queue, (self.end_us - self.start_us)[entries], minlength=2)
        return [float(us / (self.job.cores * self.total_us)) for us in work]


def _estimate_task_us(job: Job, op: Operator, costs: CostModel) -> Times:
    operators = job.ranks[0].operators
    expert_rows = max(other.declared_rows for other in operators) / job.local_experts
    work = np.zeros(len(op.task_ids))
    if op.is_matmul:
        # A weight's last two axes, or the widths of a weight gradient's inputs.
        sides = op.shapes[1][1:] if op.kind == "matmul" else op.shapes[0][1:] + op.shapes[1][1:]
        work += 2 * expert_rows * math.prod(sides) / job.cores / (costs.cube_tflops * 1e6)
    elif op.is_swiglu:
        row_bytes = sum(
            math.prod(shape[1:]) * size for shape, size in zip(op.shapes, op.dtype_sizes, strict=True)
        )
        work += _count_tile_rows(op, job.local_experts, expert_rows) * row_bytes / (costs.vector_gbps * 1e3)
    elif op.is_put:
        # A put's descriptors have no shape, so the width comes from an operator on its receiving side.
        slot = op.outputs[0] if op.kind == "dispatch" else op.inputs[1]
        shapes = [
            s for o in operators for n, s in zip(o.inputs + o.outputs, o.shapes, strict=True) if n == slot
        ]
        row_bytes = max(math.prod(shape[1:]) for shape in shapes) * op.dtype_sizes[1]
        rows = _count_tile_rows(op, job.ep * job.local_experts, expert_rows / job.ep)
        work += rows * row_bytes / (costs.put_gbps * 1e3)
    return work + costs.task_us


def _count_tile_rows(op: Operator, groups: int, rows_per_group: float) -> Times:
    tile = np.arange(op.split_num) % (op.split_num // groups)
    rows: Times = np.clip(rows_per_group - tile * op.split_value, 0, op.split_value)
    return rows
