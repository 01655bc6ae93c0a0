"""A simulation of the device's workers.

A worker takes its queue entries in order. It waits until its rank's counter of the task's `dependent_event`
reaches the threshold, runs the task, and adds 1 to `trigger_event`: on the destination for a put, otherwise
on its own rank. Empty tasks wait and signal too, so routing plays no part. Counters only grow, so a task that
is ready stays ready, and one run decides deadlock for every interleaving.
"""

from collections.abc import Iterable

import numpy as np

from ..._core.validation import validate_integer
from .._indexing import concatenate_ranges
from .._records import Integers
from .findings import Finding, ScheduleError
from .job import Job
from .schedule import Schedule

NEVER = -1


class Run:
    """The result of `simulate`: the job divided into waves.

    In each wave, every worker advances as far as the signals of earlier waves allow. A task therefore never
    depends on another of its own wave, except by following it on the same worker.

    Attributes:
        num_waves: The number of waves.
        wave: For each queue entry of the job, the wave in which it ran, or -1.
        met_in: For each event of the job, the first wave in which its threshold is met, or -1.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.wave = np.full(len(job.task), NEVER)
        self.met_in = np.full(len(job.thresholds), NEVER)
        self.num_waves = 0
        self._counters = np.zeros_like(job.thresholds)
        self._heads, ends = job.bounds[:-1], job.bounds[1:]
        # A worker can only block where the awaited event changes, so only those entries are tested.
        self.checkpoints = np.flatnonzero(np.diff(job.waits, prepend=-1) | np.diff(job.worker, prepend=-1))
        awaited = job.waits[self.checkpoints]
        while True:
            met = self._counters >= job.thresholds
            self.met_in[met & (self.met_in == NEVER)] = self.num_waves
            blocked = np.append(self.checkpoints[~met[awaited]], len(job.task))
            stops = np.minimum(blocked[np.searchsorted(blocked, self._heads)], ends)
            ran = concatenate_ranges(self._heads, stops)
            if not len(ran):
                break
            self.wave[ran] = self.num_waves
            self._counters += np.bincount(job.signals[ran], minlength=len(met))
            self._heads = stops
            self.num_waves += 1

    def waves(self, rank: int) -> Integers:
        """Returns the wave of each task of `rank`, indexed by task id; -1 for a task that never ran."""
        entries = self.job.get_entry_slice(validate_integer("rank", rank, 0, self.job.ep - 1))
        waves = np.full(len(self.job.ranks[rank].waits), NEVER)
        waves[self.job.task[entries]] = self.wave[entries]
        return waves

    def find_deadlock(self) -> Finding | None:
        """Follows the waits from a blocked worker to a cycle or an unreachable threshold; None if all ran."""
        job, pending = self.job, np.flatnonzero(self.wave == NEVER)
        if not len(pending):
            return None
        entry = int(pending[0])
        chain: list[str] = []
        seen = set()
        while entry not in seen:
            seen.add(entry)
            event = job.waits[entry]
            count, threshold = self._counters[event], job.thresholds[event]
            local_event = job.locate_entry(entry)[2]
            chain.append(
                f"{job.format_entry(entry)} waits for event {local_event}, at {count} of {threshold}"
            )
            signallers = pending[job.signals[pending] == event]
            if (total := count + len(signallers)) < threshold:
                message = f"the event needs {threshold} signals, but queued tasks send only {total}"
                break
            entry = int(self._heads[job.worker[signallers[0]]])
            behind = f", queued behind task {job.task[entry]}" if entry != signallers[0] else ""
            chain[-1] += f"; it needs {job.format_entry(signallers[0])}{behind}"
        else:
            message = "the waits form a cycle"
        return Finding("deadlock", message, *job.locate_entry(entry), tuple(chain))


def simulate(schedules: Iterable[Schedule]) -> Run:
    """Simulates the workers of all ranks until they finish.

    Args:
        schedules: Each rank's schedule in rank order, or a `Plan`.

    Returns:
        An order in which the tasks can run.

    Raises:
        ScheduleError: If an id is out of range, or the workers deadlock.
    """
    run = Run(Job(schedules))
    if deadlock := run.find_deadlock():
        raise ScheduleError([deadlock])
    return run
