"""Turns a graph's edges into events.

A task waits for one event and signals one, so operators that feed the same successor share a block of
events whose thresholds add up. A block has an event per expert, which lets experts overlap, unless an
operator on either side of it needs all rows at once. Operators without a successor share the final event,
which terminate awaits.
"""

from dataclasses import dataclass

import numpy as np

from .._records import Integers
from .graph import ComputeGraph
from .nodes import OperatorNode, Scope
from .topology import TaskSplitValue


@dataclass(frozen=True)
class EventBlock:
    """Consecutive events with one threshold: just one, one per local expert, or one per expert of the job."""

    first: int
    size: int
    threshold: int
    rank_stride: int = 0  # With an event per expert of the job, how far apart the ranks' own events are.

    def get_events(self, experts: Integers) -> Integers:
        """Returns the events of these experts, as rank 0 numbers them."""
        return self.first + experts % self.size


@dataclass(frozen=True)
class EventAssignment:
    """The block that each operator, by name, waits for and signals."""

    waits: dict[str, EventBlock]
    signals: dict[str, EventBlock]
    final_event: int

    def compute_thresholds(self) -> Integers:
        thresholds = np.zeros(self.final_event + 2, np.int32)
        for block in self.signals.values():
            thresholds[block.first : block.first + block.size] = block.threshold
        thresholds[-1] = 1  # Signalled by terminate.
        return thresholds


def assign_events(graph: ComputeGraph, task_num: dict[str, int], tsv: TaskSplitValue) -> EventAssignment:
    ops = graph.topological_sort()
    awaited = _find_nearest_predecessors(graph, ops)
    sharing = {op: {op} for op in ops}
    for op in ops:
        merged = set().union(*(sharing[before] for before in awaited[op]))
        sharing.update(dict.fromkeys(merged, merged))

    waits = {op.name: EventBlock(0, 1, 0) for op in ops}
    signals: dict[str, EventBlock] = {}
    next_event = 1
    for op in ops:
        if op.name in signals or not graph.get_successors(op):
            continue
        senders = [other for other in ops if other in sharing[op]]
        waiters = [other for other in ops if awaited[other] & sharing[op]]
        if ops.index(waiters[0]) <= ops.index(senders[-1]):
            raise ValueError(
                f"operators {[sender.name for sender in senders]} must share events, as a task waits "
                f"for only one, so {waiters[0].name!r} would wait for {senders[-1].name!r}, which does not "
                "precede it; add edges that put these operators in a chain"
            )
        block = _create_block(next_event, senders, waiters, task_num, tsv)
        signals.update({sender.name: block for sender in senders})
        waits.update({waiter.name: block for waiter in waiters})
        next_event += block.size

    sinks = [op.name for op in ops if op.name not in signals]
    signals.update(dict.fromkeys(sinks, EventBlock(next_event, 1, sum(task_num[name] for name in sinks))))
    return EventAssignment(waits, signals, next_event)


def _find_nearest_predecessors(
    graph: ComputeGraph, ops: list[OperatorNode]
) -> dict[OperatorNode, set[OperatorNode]]:
    """Omits each edge that a longer path implies, and rejects a read that no edge orders."""
    ancestors: dict[OperatorNode, set[OperatorNode]] = {}
    nearest = {}
    for op in ops:
        direct = set(graph.get_predecessors(op))
        implied = set().union(*(ancestors[before] for before in direct))
        ancestors[op], nearest[op] = direct | implied, direct - implied
        for tensor in op.inputs:
            writers = [other for other in ops if other is not op and tensor in other.outputs]
            if writers and tensor not in op.outputs and ancestors[op].isdisjoint(writers):
                raise ValueError(
                    f"operator {op.name!r} reads {tensor.name!r}, which {writers[0].name!r} writes, "
                    f"but does not wait for it; add_edge({writers[0].name!r}, {op.name!r})"
                )
    return nearest


def _create_block(
    first: int,
    senders: list[OperatorNode],
    waiters: list[OperatorNode],
    task_num: dict[str, int],
    tsv: TaskSplitValue,
) -> EventBlock:
    # Every rank sends the same puts, so as many signals reach a rank as it has tasks.
    signals = sum(task_num[op.name] for op in senders)
    written = {op.fill_config.scope for op in senders}
    read = {op.fill_config.scope for op in waiters}
    experts = tsv.single_rank_expert_num
    if written & {Scope.WHOLE, Scope.COMBINE} or read & {Scope.WHOLE, Scope.DISPATCH}:
        return EventBlock(first, 1, signals)
    if Scope.DISPATCH in written:
        return EventBlock(first, tsv.all_expert_num, signals // experts, rank_stride=experts)
    return EventBlock(first, experts, signals // experts)
