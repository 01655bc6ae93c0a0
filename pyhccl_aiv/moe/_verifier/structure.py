"""Checks that need no simulation: whole operators, queues, thresholds and the rows that tasks cover."""

from collections.abc import Iterator

import numpy as np

from .._indexing import ceil_divide
from .._records import MAX_OPERANDS
from .._schedules.findings import Finding
from .._schedules.job import QUEUES, Job, RankColumns
from .._schedules.schedule import Operator

_INPUTS = {"dispatch": 4, "combine": 4, "matmul": 3, "weight_grad": 3, "swiglu": 1, "swiglu_grad": 2}


def find_malformed_operators(job: Job) -> Iterator[Finding]:
    """Every rank must hold the same whole operators, each divided as the worker will read it."""
    for rank, columns in enumerate(job.ranks):
        faults = [(op, fault) for op in columns.operators if (fault := _find_defect(job, columns, op))]
        for op, (task, message) in faults[:1]:  # Later fragments of that operator would repeat the finding.
            yield Finding("structure", f"{op.name} {message}", rank, task, int(columns.waits[task]))
        if faults:
            continue
        if [op.split_num for op in columns.operators if op.kind == "terminate"] != [0]:
            yield Finding("structure", "it needs exactly one terminate task", rank)
        elif columns.operators != job.ranks[0].operators:
            pairs = zip(columns.operators, job.ranks[0].operators, strict=False)
            first = next((op.task_ids.start for op, other in pairs if op != other), None)
            yield Finding(
                "structure", "its operators differ from rank 0's; are the plans mixed?", rank, first
            )
        group_lists = [op.inputs[2] for op in columns.operators if op.is_matmul]
        if group_lists and (slot := columns.dynamic_data.dynamic_input_position) not in group_lists:
            yield Finding(
                "structure", f"dynamic_data names slot {slot}, which is no matmul's group list", rank
            )


def _find_defect(job: Job, columns: RankColumns, op: Operator) -> tuple[int, str] | None:
    first, count, index = op.task_ids.start, len(op.task_ids), columns.task_index[op.span]
    if op.kind == "terminate":
        is_plain = count == 1 and not op.shapes
        return None if is_plain else (first, "must be one task with no operands")
    if count != op.split_num:
        outlier = min(first + count, len(columns.waits) - 1) if count > 1 else first
        return (
            outlier,
            f"declares {op.split_num} tasks, but only {count} matching descriptors start at {first}",
        )
    if len(mismatched := np.flatnonzero(index != np.arange(count))):
        return first + int(mismatched[0]), f"has task_index {index[mismatched[0]]}, not {mismatched[0]}"
    if op.kind == "custom":
        return None
    if (len(op.inputs), len(op.outputs)) != (_INPUTS[op.kind], 1) or not op.split_value:
        return first, f"needs {_INPUTS[op.kind]} inputs, one output and a task_split_value"
    if op.is_matmul and count != job.local_experts * job.cores:
        return first, f"has {count} tasks for {job.local_experts} local experts on {job.cores} cube cores"
    groups = job.local_experts * (job.ep if op.is_put else 1)
    if count % groups:
        return first, f"has {count} tasks, which do not divide among {groups} experts"
    if op.is_put:
        wrong = np.flatnonzero((index // (count // groups) != columns.table_entries[op.span].T).any(axis=0))
        if len(wrong):
            return first + int(wrong[0]), "reads the offsets or the size of another expert"
    if not op.is_swiglu:
        operands = [1, MAX_OPERANDS] if op.is_put else [0, 1, 2, MAX_OPERANDS]
        if len(wrong := np.flatnonzero(columns.shifted[op.span, operands].any(axis=1))):
            return first + int(wrong[0]), "has a base_ptr_offset that shifts a tensor which is not dynamic"
    return None


def find_misqueued_tasks(job: Job) -> Iterator[Finding]:
    """Every task must be queued once, and on a core that can run it."""
    for rank, columns in enumerate(job.ranks):
        queued = [np.bincount(queue, minlength=len(columns.waits)) for queue in columns.queues]
        for op in columns.operators:
            times = queued[0][op.span] + queued[1][op.span]
            faults = {"is in no queue": times == 0, "is queued more than once": times > 1}
            if op.kind != "custom":
                other = 1 if op.is_matmul else 0
                faults[f"is in the {QUEUES[other]} queue"] = queued[other][op.span] > 0
            for message, faulty in faults.items():
                for task in (op.task_ids.start + np.flatnonzero(faulty)[:1]).tolist():
                    message += f" ({faulty.sum()} of its {len(faulty)} tasks)"
                    yield Finding("queues", f"{op.name} {message}", rank, task, int(columns.signals[task]))


def find_inexact_thresholds(job: Job) -> Iterator[Finding]:
    """An event that a rank awaits or is signalled on must get exactly its threshold of signals."""
    sent = np.bincount(job.signals, minlength=len(job.thresholds))
    in_use = sent > 0
    in_use[job.waits] = True
    for event in np.flatnonzero(in_use & (sent != job.thresholds)).tolist():
        waiters = np.flatnonzero(job.waits == event)
        message = f"its threshold is {job.thresholds[event]}, but {sent[event]} signals are sent"
        if len(waiters):
            entry = int(waiters[0])
            outcome = "can start early" if sent[event] > job.thresholds[event] else "never starts"
            message += f", so {job.format_entry(entry)} {outcome}"
        else:
            entry = int(np.argmax(job.signals == event))
            message += f", one by {job.format_entry(entry)}"
        rank, local_event = divmod(event, job.events_per_rank)
        yield Finding("thresholds", message, rank, int(job.task[entry]), local_event)


def find_unshared_matmuls(job: Job) -> Iterator[Finding]:
    """The core, not the task, selects a share of a product, so an expert's tasks need a core each."""
    for rank, columns in enumerate(job.ranks):
        core = np.zeros(len(columns.waits), np.int64)
        core[columns.queues[0]] = np.arange(len(columns.queues[0])) % job.cores
        for op in (op for op in columns.operators if op.is_matmul):
            cores = core[op.span].reshape(-1, job.cores)
            for expert in np.flatnonzero((np.sort(cores) != np.arange(job.cores)).any(axis=1)).tolist():
                repeated_core = np.bincount(cores[expert]).argmax()
                task = op.task_ids[expert * job.cores + int(np.argmax(cores[expert] == repeated_core))]
                message = (
                    f"cube worker {repeated_core} runs {op.name} for local expert {expert} more than once, "
                    "so another core's share of the product is never computed"
                )
                yield Finding("coverage", message, rank, task, int(columns.signals[task]))


def find_uncovered_rows(job: Job, tokens: int, top_k: int) -> Iterator[Finding]:
    """Tiles must reach the last row even when every token of every rank selects the same expert."""
    columns = job.ranks[0]  # All ranks hold the same operators.
    for op in columns.operators:
        message = ""
        if op.is_put or op.is_swiglu:
            groups = job.local_experts * (job.ep if op.is_put else 1)
            per_group, rows = op.split_num // groups, tokens * (1 if op.is_put else job.ep)
            if per_group * op.split_value < rows:
                message = (
                    f"covers {per_group * op.split_value} of the {rows} rows that one expert can get"
                    f"{' from one rank' if op.is_put else ''}: it has {per_group} tiles "
                    f"and needs {ceil_divide(rows, op.split_value)}"
                )
        if not message and 0 < op.declared_rows < tokens * top_k:
            message = f"declares {op.declared_rows} rows, but {tokens} tokens at top_k {top_k} make more"
        if message:
            last = op.task_ids[-1]
            yield Finding(
                "coverage", f"{op.name} {message}, on every rank", 0, last, int(columns.signals[last])
            )
