"""Converts a simulation of the workers into one rank's list of steps.

The order is one that the device's workers could take: by wave, and within a wave by how many times a worker
has changed operator. Ties go to the later operator, so that a missing wait produces a wrong result. Every
rank derives the order from the schedules of all ranks, so their puts match.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from .._records import Integers
from .._schedules.workers import Run
from .steps import CustomStep, Kernel, MatmulStep, PutStep, Step, SwigluStep, group_indices


def order_steps(run: Run, rank: int, kernels: Mapping[str, Kernel]) -> Iterator[Step]:
    """Requires a `run` without deadlock, in which all ranks have the same well-formed operators."""
    job = run.job
    operators = job.ranks[rank].operators
    operator = np.repeat(np.arange(len(operators)), [len(op.task_ids) for op in operators])[job.task]
    ranks = job.worker // job.workers_per_rank
    relevant = np.flatnonzero((ranks == rank) | np.array([op.is_put for op in operators])[operator])
    switches = _count_operator_switches(run, operator)
    sort_keys = (run.wave * (switches.max(initial=0) + 1) + switches) * len(operators) - operator

    for group in group_indices(sort_keys[relevant]):
        entries = relevant[group]
        op = operators[operator[entries[0]]]
        indices = job.task[entries] - op.task_ids.start
        if op.is_put:
            yield PutStep(op, ranks[entries], indices, rank, (job.ep, job.local_experts))
        elif op.is_matmul:
            cores = job.worker[entries] % job.cores
            for expert in group_indices(indices // job.cores):
                yield MatmulStep(op, indices[expert], cores[expert], job.cores)
        elif op.is_swiglu:
            yield SwigluStep(op, indices, job.local_experts)
        elif op.kind == "custom":
            yield CustomStep(op, np.sort(indices), kernels[op.name])


def _count_operator_switches(run: Run, operator: Integers) -> Integers:
    """For each queue entry, how often its worker has changed operator since the wave began."""
    begins = (np.diff(run.job.worker, prepend=-1) != 0) | (np.diff(run.wave, prepend=-1) != 0)
    changes = np.cumsum(np.diff(operator, prepend=-1) != 0)
    switches: Integers = changes - np.maximum.accumulate(np.where(begins, changes, 0))
    return switches
