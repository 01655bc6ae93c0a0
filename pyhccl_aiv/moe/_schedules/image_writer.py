"""Serializes a schedule into the RuntimeConfig image that the device reads."""

import functools

import numpy as np

from .._records import MAX_FIELD, TASK_DESC, Records
from .image_layout import (
    ATOMIC_ADD_VALUES,
    COMPLETION_EVENT_OFFSET,
    FIXED_QUEUE_CAPACITY,
    PROFILE_FIELDS,
    READY_EVENT_OFFSET,
    ImageLayout,
    LayoutName,
    ScheduleSizes,
    compute_ready_event,
    list_exceeded_limits,
    raise_for_exceeded_limits,
    reject_task_options,
    select_layout,
)
from .schedule import Schedule


def to_image(schedule: Schedule, layout: LayoutName = "fixed") -> bytearray:
    """Serializes one rank's schedule.

    Args:
        schedule: The schedule, from a plan or an image.
        layout: `"fixed"`, of `IMAGE_BYTES` bytes, or `"sized"`, whose tables follow the schedule's size.

    Returns:
        The RuntimeConfig image.

    Raises:
        ValueError: If the schedule exceeds a limit of the layout, or sets a task field that it reserves.
    """
    sizes = ScheduleSizes.from_schedule(schedule)
    raise_for_exceeded_limits(list_exceeded_limits(layout, sizes))
    image_layout = select_layout(layout, sizes)
    head, tail = np.zeros((), image_layout.head), np.zeros((), image_layout.tail)
    head["header"]["task_num"], head["header"]["num_workers"] = schedule.task_num, 2 * schedule.num_cube_cores
    head["all_event_num_triggers"][: len(schedule.thresholds)] = schedule.thresholds
    if layout == "fixed":
        head["header"]["queue_capacity"] = FIXED_QUEUE_CAPACITY
    else:
        _validate_reserved_fields(schedule.tasks)
        _fill_sized_head(head, image_layout, schedule)
    tail["task_index_num"][:2] = len(schedule.cube_queue), len(schedule.vector_queue)
    tail["cube_task_indices"][: len(schedule.cube_queue)] = schedule.cube_queue
    tail["vector_task_indices"][: len(schedule.vector_queue)] = schedule.vector_queue
    tail["dynamic_data"] = schedule.dynamic_data
    tail["atomic_add_values"] = ATOMIC_ADD_VALUES

    task_bytes = np.ascontiguousarray(schedule.tasks).view(np.uint8)
    padding = _get_zeros((image_layout.task_capacity - len(schedule.tasks)) * TASK_DESC.itemsize)
    image = bytearray().join([head.data, task_bytes.data, padding, tail.data])  # Writes each byte once.
    if layout == "sized":
        for field in PROFILE_FIELDS:
            image_layout.view_sections(image)[1][field][: len(schedule.tasks)] = MAX_FIELD
    return image


def _fill_sized_head(head: Records, layout: ImageLayout, schedule: Schedule) -> None:
    header, thresholds = head["header"], head["all_event_num_triggers"]
    header["task_capacity"], header["event_capacity"] = layout.task_capacity, layout.event_capacity
    header["ready_event"] = compute_ready_event(schedule)
    last_event = len(schedule.thresholds) - 1
    thresholds[last_event + READY_EVENT_OFFSET] = 1
    thresholds[last_event + COMPLETION_EVENT_OFFSET] = header["num_workers"]


def _validate_reserved_fields(tasks: Records) -> None:
    reject_task_options(tasks)
    for field in PROFILE_FIELDS:
        for task in np.flatnonzero(tasks[field])[:1]:
            raise ValueError(
                f"task {task} has {field}={tasks[field][task]}, but the sized layout stores a profile id in "
                'that field; use extra_value_0, extra_value_1 or layout="fixed"'
            )


@functools.lru_cache(maxsize=1)
def _get_zeros(byte_count: int) -> bytes:
    """Padding for the task table. It is only read, so the kernel never backs it with memory."""
    return bytes(byte_count)
