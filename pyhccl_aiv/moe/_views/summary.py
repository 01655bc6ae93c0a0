"""A schedule in a few plain values, for tables and JSON."""

from typing import Any

import numpy as np

from .._records import Integers
from .._schedules.schedule import Schedule


def format_id_range(ids: Integers) -> str:
    """Formats ids as "7" or "7-14"; "4 of 7-14" if some in between are absent."""
    distinct = np.unique(ids)
    low, high = int(distinct[0]), int(distinct[-1])
    if low == high:
        return str(low)
    return f"{low}-{high}" if len(distinct) == high - low + 1 else f"{len(distinct)} of {low}-{high}"


def summarize_schedule(schedule: Schedule) -> dict[str, Any]:
    return {
        "local_experts": schedule.dynamic_data.dynamic_group_size,
        "cube_cores": schedule.num_cube_cores,
        "tasks": len(schedule.tasks),
        "events": len(schedule.thresholds),
        "operators": [
            {
                "name": op.name,
                "kind": op.kind,
                "first_task": op.task_ids.start,
                "tasks": len(op.task_ids),
                "split": op.split_value,
                "inputs": op.inputs,
                "outputs": op.outputs,
                "awaits": format_id_range(schedule.tasks["dependent_event"][op.span]),
                "signals": format_id_range(schedule.tasks["trigger_event"][op.span]),
                "clamp_limit": op.clamp_limit,
            }
            for op in schedule.operators()
        ],
    }
