"""Proves that no task can run before its data, for every interleaving.

With exact thresholds, an event is met only once all its signallers have finished, and with them everything
before them on their workers and everything those waited for. So each event has a vector clock: how far every
worker is certain to be. Two tasks that touch the same rows are safe exactly when the clocks put the earlier
operator's task first. Tiles move with the routing, so "the same rows" means those of the same expert.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from .._indexing import concatenate_ranges
from .._records import Integers
from .._schedules.findings import Finding
from .._schedules.job import Job
from .._schedules.schedule import Operator
from .._schedules.workers import Run


class _Clocks:
    """A clock holds, for each worker, its first entry that is not certain to have finished (or less)."""

    def __init__(self, run: Run) -> None:
        job = self._job = run.job
        self._checkpoints = run.checkpoints
        events = np.unique(job.waits[run.checkpoints])
        self._row = np.zeros(len(job.thresholds), np.int64)
        self._row[events] = np.arange(len(events))
        self._clocks = np.zeros((len(events), len(job.bounds) - 1), np.int32)

        by_signal = np.argsort(job.signals, kind="stable")
        bounds = np.searchsorted(job.signals[by_signal], np.arange(len(job.thresholds) + 1))
        for event in events[np.argsort(run.met_in[events])].tolist():
            signallers = by_signal[bounds[event] : bounds[event + 1]]
            last_on_worker = signallers[np.diff(job.worker[signallers], append=-1) != 0]
            clock = self._compute_clock_at_start(last_on_worker)
            np.maximum.at(clock, job.worker[last_on_worker], last_on_worker + 1)
            self._clocks[self._row[event]] = clock

    def find_unordered_pair(self, earlier: Integers, later: Integers) -> tuple[int, int] | None:
        """Returns an entry of `earlier` and one of `later` that can start before it has finished, if any."""
        waits, workers = self._job.waits[later], self._job.worker[earlier]
        for event in np.unique(waits):
            if (self._clocks[self._row[event], workers] > earlier).all():
                continue
            # Its own wait is not enough, but the tasks before it on its worker may be.
            candidates = np.sort(later[waits == event])
            for entry in candidates[np.diff(self._job.worker[candidates], prepend=-1) != 0].tolist():
                unfinished = earlier[self._compute_clock_at_start(np.array([entry]))[workers] <= earlier]
                if len(unfinished):
                    return int(unfinished[0]), entry
        return None

    def _compute_clock_at_start(self, entries: Integers) -> Integers:
        """Returns the clock once all these entries, each on a different worker, have started."""
        job, workers = self._job, self._job.worker[entries]
        first = np.searchsorted(self._checkpoints, job.bounds[workers])
        passed = self._checkpoints[
            concatenate_ranges(first, np.searchsorted(self._checkpoints, entries, "right"))
        ]
        clock: Integers = self._clocks[self._row[np.unique(job.waits[passed])]].max(axis=0, initial=0)
        clock[workers] = np.maximum(clock[workers], entries)
        return clock


class _Access(NamedTuple):
    op: Operator
    slot: int
    writes: bool
    by_expert: bool


def find_races(run: Run) -> Iterator[Finding]:
    """Requires a job that has passed the other checks: the same operators, queued once, exact thresholds."""
    job, clocks = run.job, _Clocks(run)
    entry_of = np.zeros((job.ep, len(job.ranks[0].waits)), np.int64)
    entry_of[job.worker // job.workers_per_rank, job.task] = np.arange(len(job.task))
    for (first, second), rank in product(_list_conflicts(job), range(job.ep)):
        rows = job.local_experts if first.by_expert and second.by_expert else 1
        earlier, later = (
            _select_entries(job, entry_of, access, rank).reshape(rows, -1) for access in (first, second)
        )
        if pair := next(filter(None, map(clocks.find_unordered_pair, earlier, later)), None):
            message = (
                f"{second.op.name} can start before {job.format_entry(pair[0])} has "
                f"{'written' if first.writes else 'read'} slot {first.slot}"
            )
            yield Finding("races", message, *job.locate_entry(pair[1]))


def _list_conflicts(job: Job) -> Iterator[tuple[_Access, _Access]]:
    operators = job.ranks[0].operators
    accesses = [access for op in operators for access in _list_accesses(job, op)]
    for first, second in combinations(accesses, 2):
        if first.slot == second.slot and first.op is not second.op and (first.writes or second.writes):
            yield first, second
    # The kernel must not end, and its caller read the results, while a peer's put is still in flight.
    terminate = next(op for op in operators if op.kind == "terminate")
    for access in accesses:
        if access.op.is_put and access.writes:
            yield access, _Access(terminate, access.slot, writes=False, by_expert=False)


def _list_accesses(job: Job, op: Operator) -> Iterator[_Access]:
    by_expert = op.kind != "custom" or _has_events_per_expert(job, op)
    for position, slot in enumerate(op.inputs):
        is_table = (op.is_put and position != 1) or (op.is_matmul and position == 2)
        yield _Access(op, slot, False, by_expert and not is_table and op.kind != "dispatch")
    if op.is_swiglu:
        yield _Access(op, job.ranks[0].dynamic_data.dynamic_input_position, False, False)
    for slot in op.outputs:
        yield _Access(op, slot, True, by_expert and op.kind != "combine")


def _has_events_per_expert(job: Job, op: Operator) -> bool:
    """An image does not say which rows a custom task touches, so its events have to show it."""
    columns = job.ranks[0]
    events = max(len(np.unique(ids[op.span])) for ids in (columns.waits, columns.signals))
    return events > 1 and op.split_num % job.local_experts == 0


def _select_entries(job: Job, entry_of: Integers, access: _Access, rank: int) -> Integers:
    """Returns the entries that make this access to the memory of `rank`, ordered by local expert."""
    if not access.op.is_put:
        return entry_of[rank, access.op.span]
    puts = entry_of[:, access.op.span].reshape(
        job.ep, job.ep, job.local_experts, -1
    )  # From, to, expert, tile.
    return (puts[:, rank] if access.writes else puts[rank]).swapaxes(0, 1)
