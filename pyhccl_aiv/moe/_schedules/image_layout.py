"""The two little-endian layouts of a RuntimeConfig image, and their limits.

Both have the same sections in the same order. They differ in the header, and in whether the capacities of
the tables are constants ("fixed") or follow the schedule ("sized").
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from .._indexing import ceil_divide
from .._records import MAX_FIELD, TASK_DESC, Records, TaskType
from .schedule import SIGNAL_WIDTH, Schedule

type LayoutName = Literal["fixed", "sized"]
type BytesLike = bytes | bytearray | memoryview

LAYOUT_NAMES = ("fixed", "sized")
ATOMIC_ADD_VALUES = [1] + [0] * (SIGNAL_WIDTH - 1)

FIXED_QUEUE_CAPACITY = 100
# In the fixed layout, core w keeps its copy of the group list at entry 16 * w of the scratch section.
MAX_FIXED_LOCAL_EXPERTS = 16
MAX_FIXED_CUBE_CORES = 32

CAPACITY_ALIGNMENT = 16
MIN_EVENT_CAPACITY = 1024
_MIN_SCRATCH_ENTRIES = 512
_MIN_SCRATCH_CORES = 24
# The sized layout reserves two events after the schedule's last, for the barriers across ranks.
READY_EVENT_OFFSET = 2
COMPLETION_EVENT_OFFSET = READY_EVENT_OFFSET + SIGNAL_WIDTH
# It also stores a task's profile ids in these fields, where all ones means none.
PROFILE_FIELDS = ("extra_value_3", "extra_value_4")

_HEADER_FIELDS = {
    "fixed": "task_num num_workers queue_capacity padding",
    "sized": "task_num num_workers task_capacity event_capacity ready_event diagnostic_mode "
    "aic_profile_record_capacity aiv_profile_record_capacity completion_event protocol_version "
    "queue_layout worker_queue_offset padding_0 padding_1 padding_2 padding_3",
}
HEADERS = {
    name: np.dtype([(field, "<u4") for field in text.split()]) for name, text in _HEADER_FIELDS.items()
}


class ScheduleSizes(NamedTuple):
    """What decides whether an image can hold a schedule. `tasks` includes terminate."""

    tasks: int
    last_event: int
    local_experts: int
    cube_cores: int

    @classmethod
    def from_schedule(cls, schedule: Schedule) -> "ScheduleSizes":
        return cls(
            max(len(schedule.tasks), len(schedule.cube_queue), len(schedule.vector_queue)),
            len(schedule.thresholds) - 1,
            schedule.dynamic_data.dynamic_group_size,
            schedule.num_cube_cores,
        )


@dataclass(frozen=True)
class ImageLayout:
    """The capacities of an image's tables, and so the offset of each section."""

    name: LayoutName
    task_capacity: int
    event_capacity: int
    scratch_entries: int

    @property
    def tasks_offset(self) -> int:
        return HEADERS[self.name].itemsize + 4 * self.event_capacity

    @property
    def tail_offset(self) -> int:
        return self.tasks_offset + self.task_capacity * TASK_DESC.itemsize

    @property
    def dynamic_data_offset(self) -> int:
        return self.tail_offset + 16 * self.event_capacity + 16 + 12 * self.task_capacity

    @property
    def byte_count(self) -> int:
        """Computed without the dtypes, which a damaged header could make too large for NumPy."""
        return self.dynamic_data_offset + 16 + 8 * self.scratch_entries + 4 * SIGNAL_WIDTH

    @cached_property
    def head(self) -> np.dtype[np.void]:
        """The sections before the task table."""
        return np.dtype(
            [("header", HEADERS[self.name]), ("all_event_num_triggers", "<i4", self.event_capacity)]
        )

    @cached_property
    def tail(self) -> np.dtype[np.void]:
        """The sections after the task table."""
        return np.dtype(
            [
                ("all_events", "<u4", (self.event_capacity, 4)),
                ("task_index_num", "<i4", 4),
                ("cube_task_indices", "<i4", self.task_capacity),
                ("vector_task_indices", "<i4", self.task_capacity),
                ("mix_task_indices", "<i4", self.task_capacity),
                ("dynamic_data", "<i4", 4),
                ("grouped_matmul_group_list", "<i8", self.scratch_entries),
                ("atomic_add_values", "<i4", SIGNAL_WIDTH),
            ]
        )

    def view_sections(self, image: BytesLike) -> tuple[Records, Records, Records]:
        """Returns views of the head, the task table and the tail of `image`."""
        head = np.frombuffer(image, self.head, 1).reshape(())
        tail = np.frombuffer(image, self.tail, 1, self.tail_offset).reshape(())
        return head, np.frombuffer(image, TASK_DESC, self.task_capacity, self.tasks_offset), tail


FIXED_LAYOUT = ImageLayout("fixed", 25600, MIN_EVENT_CAPACITY, _MIN_SCRATCH_ENTRIES)
IMAGE_BYTES = FIXED_LAYOUT.byte_count


def select_layout(name: str, sizes: ScheduleSizes) -> ImageLayout:
    if name not in LAYOUT_NAMES:
        raise ValueError(f"layout must be 'fixed' or 'sized', not {name!r}")
    if name == "fixed":
        return FIXED_LAYOUT
    event_count = sizes.last_event + COMPLETION_EVENT_OFFSET + SIGNAL_WIDTH
    return ImageLayout(
        "sized",
        _align_capacity(sizes.tasks),
        max(MIN_EVENT_CAPACITY, _align_capacity(event_count)),
        count_scratch_entries(sizes.local_experts, sizes.cube_cores),
    )


def count_scratch_entries(local_experts: int, cube_cores: int) -> int:
    """In the sized layout each core has an aligned copy of the group list."""
    copies = max(_MIN_SCRATCH_CORES, cube_cores) * _align_capacity(local_experts)
    return max(_MIN_SCRATCH_ENTRIES, copies + CAPACITY_ALIGNMENT)


def list_exceeded_limits(name: str, sizes: ScheduleSizes) -> list[str]:
    """Describes each limit of the layout that `sizes` exceed, with the parameter to change."""
    layout = select_layout(name, sizes)
    lower_task_count = "lower seq_size, or raise dispatch_split, swiglu_split or combine_split"
    if layout.name == "sized":
        limits, alternative = [(layout.byte_count, MAX_FIELD, "bytes", lower_task_count)], ""
    else:
        limits = [
            (sizes.tasks, layout.task_capacity, "tasks", lower_task_count),
            (
                sizes.last_event,
                layout.event_capacity - SIGNAL_WIDTH,
                "as the last event id",
                "lower all_expert_num",
            ),
            (
                sizes.local_experts,
                MAX_FIXED_LOCAL_EXPERTS,
                "experts on a rank",
                "raise ep or lower all_expert_num",
            ),
            (sizes.cube_cores, MAX_FIXED_CUBE_CORES, "cube cores", "lower num_cube_cores"),
        ]
        alternative = '; layout="sized" or --layout sized has no such limit'
    return [
        f"{size} {quantity}, where the limit is {limit} ({fix}{alternative})"
        for size, limit, quantity, fix in limits
        if size > limit
    ]


def raise_for_exceeded_limits(exceeded: list[str]) -> None:
    if exceeded:
        raise ValueError(
            f"the schedule does not fit the device's RuntimeConfig: it has {'; and '.join(exceeded)}"
        )


def compute_ready_event(schedule: Schedule) -> int:
    """Returns the sized header's `ready_event`: 0, for no barrier, unless a put goes to another rank."""
    is_put = schedule.tasks["task_type"] == TaskType.SHMEM_PUT_MEM_SIGNAL
    last_expert = schedule.tasks["inputs"]["base_ptr_offset"][is_put, 0].max(initial=0)
    has_peers = last_expert >= schedule.dynamic_data.dynamic_group_size
    return len(schedule.thresholds) - 1 + READY_EVENT_OFFSET if has_peers else 0


def reject_task_options(tasks: Records) -> None:
    """In the sized layout, `extra_value_1` selects variants of the built-in tasks that we do not model."""
    built_in = (
        TaskType.SHMEM_PUT_MEM_SIGNAL,
        TaskType.GROUPED_MATMUL,
        TaskType.SWI_GLU,
        TaskType.SWI_GLU_GRAD,
    )
    for task in np.flatnonzero(np.isin(tasks["task_type"], built_in) & (tasks["extra_value_1"] != 0))[:1]:
        raise ValueError(
            f"task {task} has extra_value_1={tasks['extra_value_1'][task]}, which in the sized layout "
            "selects an unsupported variant of a built-in task; expected 0"
        )


def _align_capacity(count: int) -> int:
    return ceil_divide(count, CAPACITY_ALIGNMENT) * CAPACITY_ALIGNMENT
