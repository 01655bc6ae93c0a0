"""Interleaved timing inside a job's ranks, and table output, for the MoE benchmarks."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import pyhccl_aiv as aiv

type Step = Callable[[], object]

REPETITION_SECONDS = 0.01


def time_step(comm: aiv.Communicator, step: Step, call_count: int) -> float:
    """Returns the slowest rank's seconds per call."""
    comm.barrier()
    start = time.perf_counter()
    for _ in range(call_count):
        step()
    return comm.all_reduce(np.array([time.perf_counter() - start]), "max")[0] / call_count


def time_interleaved(
    comm: aiv.Communicator, steps: dict[str, Step], budget_seconds: float, min_repetitions: int = 3
) -> dict[str, float]:
    """Returns each step's median seconds. The steps alternate, because the machine's speed drifts."""
    estimates = {name: time_step(comm, step, 1) for name, step in steps.items()}
    for name, step in steps.items():  # The first call of a short step is mostly cache misses.
        if estimates[name] < REPETITION_SECONDS:
            estimates[name] = time_step(comm, step, 2 + int(REPETITION_SECONDS / 4 / estimates[name]))
    call_counts = {name: max(1, int(REPETITION_SECONDS / each)) for name, each in estimates.items()}
    round_seconds = sum(estimates[name] * call_counts[name] for name in steps)
    repetitions = max(min_repetitions, int(budget_seconds / round_seconds))
    samples = [
        [time_step(comm, step, call_counts[name]) for name, step in steps.items()] for _ in range(repetitions)
    ]
    return dict(zip(steps, map(statistics.median, zip(*samples, strict=True)), strict=True))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))
