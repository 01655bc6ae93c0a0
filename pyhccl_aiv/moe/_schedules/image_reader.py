"""Parses a RuntimeConfig image of either layout.

Neither layout has a magic number, so the constants and counts of the header identify it.
"""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from .._graphs.ffn import FfnConfig, backward_graph, forward_graph
from .._records import MAX_FIELD, Records, copy_records
from .image_layout import (
    ATOMIC_ADD_VALUES,
    CAPACITY_ALIGNMENT,
    COMPLETION_EVENT_OFFSET,
    FIXED_LAYOUT,
    FIXED_QUEUE_CAPACITY,
    HEADERS,
    IMAGE_BYTES,
    MIN_EVENT_CAPACITY,
    PROFILE_FIELDS,
    READY_EVENT_OFFSET,
    BytesLike,
    ImageLayout,
    compute_ready_event,
    count_scratch_entries,
    reject_task_options,
)
from .schedule import DynamicData, Schedule

# Nonzero values select pull dispatch or per-worker queues, which a `Schedule` cannot describe.
_UNSUPPORTED_OPTIONS = ("protocol_version", "completion_event", "queue_layout", "worker_queue_offset")


def from_image(image: BytesLike) -> Schedule:
    """Parses an image of either layout, written by this package or by hyper-parallel.

    Args:
        image: The bytes of one rank's RuntimeConfig.

    Returns:
        The schedule, which is the same for both layouts and shares no memory with `image`.

    Raises:
        ValueError: If `image` is truncated, damaged, not an image, or uses an unsupported option.
    """
    layout = detect_layout(image)
    head, tasks, tail = layout.view_sections(image)
    header, thresholds = head["header"], head["all_event_num_triggers"]
    _validate_common_fields(layout, header, tail)
    cube_length, vector_length = tail["task_index_num"][:2].tolist()
    # The header's count may leave out terminate, so the table itself says how many tasks it holds.
    is_used = tasks.view(np.uint64).reshape(len(tasks), -1).any(axis=1)
    tasks = copy_records(tasks[: max(int(header["task_num"]), _count_used_entries(is_used))])
    if layout.name == "fixed":
        events = np.concatenate([tasks["trigger_event"], tasks["dependent_event"]])
        last_event = int(events.max(initial=0, where=events < layout.event_capacity))
        event_count = max(_count_used_entries(thresholds), last_event + 1)
    else:
        event_count = _count_sized_events(head)
        for field in PROFILE_FIELDS:
            tasks[field] = 0
    schedule = Schedule(
        tasks=tasks,
        cube_queue=tail["cube_task_indices"][:cube_length].copy(),
        vector_queue=tail["vector_task_indices"][:vector_length].copy(),
        thresholds=thresholds[:event_count].copy(),
        dynamic_data=DynamicData(*tail["dynamic_data"].tolist()),
        num_cube_cores=int(header["num_workers"]) // 2,
        task_num=int(header["task_num"]),
    )
    if layout.name == "sized":
        reject_task_options(tasks)
        actual, expected = int(header["ready_event"]), compute_ready_event(schedule)
        _require_all([(actual == expected, f"ready_event is {actual}, not {expected}")])
    for op in schedule.operators():
        name = _get_standard_names().get(op.inputs + op.outputs)
        if name and name not in schedule.names.values():
            schedule.names[op.task_ids.start] = name
    return schedule


def detect_layout(image: BytesLike) -> ImageLayout:
    """Returns the layout of `image`, which has been checked against its length. Reads two small parts."""
    byte_count = memoryview(image).nbytes
    _require_length(byte_count, HEADERS["sized"].itemsize, "a header")
    header = np.frombuffer(image, HEADERS["sized"], 1)[0].copy()
    task_capacity, event_capacity = int(header["task_capacity"]), int(header["event_capacity"])
    is_aligned = task_capacity % CAPACITY_ALIGNMENT == event_capacity % CAPACITY_ALIGNMENT == 0
    if is_aligned and task_capacity > 0 and event_capacity >= MIN_EVENT_CAPACITY:
        return _read_sized_layout(image, header)
    if byte_count == IMAGE_BYTES:
        return FIXED_LAYOUT
    if task_capacity == FIXED_QUEUE_CAPACITY:
        raise ValueError(
            f"a truncated or extended RuntimeConfig image: it has {byte_count:,} bytes, but the fixed layout "
            f"has {IMAGE_BYTES:,}"
        )
    raise ValueError(
        f"not a RuntimeConfig image, or a truncated or damaged one: it has {byte_count:,} bytes, not the "
        f"fixed layout's {IMAGE_BYTES:,}, and task_capacity={task_capacity} and "
        f"event_capacity={event_capacity} are not the sized layout's multiples of {CAPACITY_ALIGNMENT}, "
        f"with at least {MIN_EVENT_CAPACITY} events"
    )


def _read_sized_layout(image: BytesLike, header: np.void) -> ImageLayout:
    byte_count = memoryview(image).nbytes
    for option in _UNSUPPORTED_OPTIONS:
        if header[option]:
            raise ValueError(
                f"the sized RuntimeConfig image has {option}={header[option]}: it is damaged, or uses pull "
                "dispatch or per-worker queues, which are not supported"
            )
    _require_all(
        [
            (byte_count <= MAX_FIELD, f"it has {byte_count:,} bytes, and the limit is {MAX_FIELD:,}"),
            (header["diagnostic_mode"] <= 2, f"diagnostic_mode is {header['diagnostic_mode']}"),
            (not any(header.tolist()[-4:]), "the header's padding is not zero"),
        ]
    )
    capacities = int(header["task_capacity"]), int(header["event_capacity"])
    described = "the sized layout with task_capacity={} and event_capacity={}".format(*capacities)
    # The size of the scratch section depends on dynamic_data, which precedes it.
    offset = ImageLayout("sized", *capacities, 0).dynamic_data_offset
    _require_length(byte_count, offset + 16, described)
    local_experts = DynamicData(*np.frombuffer(image, "<u4", 4, offset).tolist()).dynamic_group_size
    layout = ImageLayout(
        "sized", *capacities, count_scratch_entries(local_experts, int(header["num_workers"]) // 2)
    )
    _require_length(
        byte_count,
        layout.byte_count,  # The device ignores trailing bytes.
        f"{described}, num_workers={header['num_workers']} and dynamic_group_size={local_experts}",
    )
    return layout


def _count_sized_events(head: Records) -> int:
    """Returns the schedule's own event count, which excludes the two events that the layout reserves."""
    thresholds = head["all_event_num_triggers"]
    last_event = _count_used_entries(thresholds) - 1 - COMPLETION_EVENT_OFFSET
    expected = np.zeros(COMPLETION_EVENT_OFFSET + 1, np.int64)
    expected[READY_EVENT_OFFSET], expected[-1] = 1, head["header"]["num_workers"]
    is_valid = last_event >= 0 and np.array_equal(
        thresholds[last_event + 1 :][: len(expected) - 1], expected[1:]
    )
    _require_all([(is_valid, "all_event_num_triggers does not end with the ready and completion thresholds")])
    return last_event + 1


def _validate_common_fields(layout: ImageLayout, header: Records, tail: Records) -> None:
    task_num, worker_count, queue_capacity = header.tolist()[:3]
    lengths, add_values = tail["task_index_num"].tolist(), tail["atomic_add_values"].tolist()
    capacity, is_sized = layout.task_capacity, layout.name == "sized"
    _require_all(
        [
            (
                is_sized or queue_capacity == FIXED_QUEUE_CAPACITY,
                f"queue_capacity is {queue_capacity}, not {FIXED_QUEUE_CAPACITY}",
            ),
            (
                worker_count > 0 and worker_count % 2 == 0 and (is_sized or worker_count <= capacity),
                f"num_workers is {worker_count}",
            ),
            (task_num <= capacity, f"task_num is {task_num}, over {capacity}"),
            (all(0 <= n <= capacity for n in lengths) and not lengths[2], f"task_index_num is {lengths}"),
            (add_values == ATOMIC_ADD_VALUES, f"atomic_add_values is {add_values}, not {ATOMIC_ADD_VALUES}"),
        ]
    )


def _require_all(conditions: Iterable[tuple[object, str]]) -> None:
    for holds, violation in conditions:
        if not holds:
            raise ValueError(f"not a RuntimeConfig image, or a damaged one: {violation}")


def _require_length(byte_count: int, minimum: int, description: str) -> None:
    if byte_count < minimum:
        raise ValueError(
            f"a truncated or damaged RuntimeConfig image: it has {byte_count:,} bytes, but {description} "
            f"needs at least {minimum:,}"
        )


def _count_used_entries(table: ArrayLike) -> int:
    return int(np.flatnonzero(table).max(initial=-1)) + 1


@functools.cache
def _get_standard_names() -> dict[tuple[int, ...], str]:
    """Images hold no names, so the operators of the standard graphs are recognized by their slots."""
    graphs = (forward_graph(FfnConfig()), backward_graph(FfnConfig()))
    return {tuple(op.param_positions): op.name for graph in graphs for op in graph.topological_sort()}
