"""The descriptors that the device's workers read, as NumPy record types."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.void]
Integers = NDArray[np.signedinteger[Any]]

MAX_TENSOR_DIMS = 4
MAX_OPERANDS = 4  # For the inputs, and separately for the outputs.
MAX_FIELD = 0xFFFFFFFF
NO_WAIT = MAX_FIELD  # As a dependent_event.


class TaskType(IntEnum):
    """The kernel function that a task runs: the `task_type` field of `TASK_DESC`."""

    TERMINATE = 0
    BEGIN_TASK_GRAPH = 10
    ADD_CUSTOM = 101
    SWI_GLU = 102
    MATMUL = 103
    GROUPED_MATMUL = 104
    SHMEM_PUT_MEM_SIGNAL = 105
    SWI_GLU_GRAD = 106


class TaskAiCoreType(IntEnum):
    """The kind of core that runs a task: the `task_aicore_type` field of `TASK_DESC`."""

    INVALID = 0
    CUBE = 1
    VECTOR = 2
    MIX = 3


class DynamicType(IntEnum):
    EMPTY = 0
    DSV3_MOE_FFN = 101


def _declare_uint32_fields(*names: str) -> list[tuple[str, str]]:
    return [(name, "<u4") for name in names]


TENSOR_DESC = np.dtype(
    [
        *_declare_uint32_fields("tensor_type", "num_dims"),
        ("dim", "<u4", MAX_TENSOR_DIMS),
        ("stride", "<u4", MAX_TENSOR_DIMS),
        *_declare_uint32_fields("data_type", "input_position", "base_ptr_offset"),
        *_declare_uint32_fields("transpose_flag", "dynamic_shape", "dynamic_dim"),
    ]
)

TASK_DESC = np.dtype(
    [
        *_declare_uint32_fields("task_type", "task_aicore_type", "num_inputs", "num_outputs"),
        *_declare_uint32_fields("trigger_event", "dependent_event"),
        ("inputs", TENSOR_DESC, MAX_OPERANDS),
        ("outputs", TENSOR_DESC, MAX_OPERANDS),
        *_declare_uint32_fields("tiling_data_position", "tiling_data_offset"),
        *_declare_uint32_fields("task_index", "task_split_num", "task_split_value"),
        *_declare_uint32_fields(*(f"extra_value_{i}" for i in range(5))),
    ]
)


def copy_records(records: Records) -> Records:
    """Copies `records` as bytes, which is many times faster than NumPy's field-by-field copy."""
    copy: Records = np.ascontiguousarray(records).view(np.uint8).copy().view(records.dtype)
    return copy
