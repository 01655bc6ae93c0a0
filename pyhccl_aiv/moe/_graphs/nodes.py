"""The nodes of a compute graph, and the interface through which a task kind fills their descriptors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any

import numpy as np

from ..._core.validation import MAX_UINT32, validate_integer
from .._records import (
    MAX_FIELD,
    MAX_OPERANDS,
    MAX_TENSOR_DIMS,
    TENSOR_DESC,
    Integers,
    Records,
    TaskAiCoreType,
)
from .topology import TaskSplitValue

UNSPLIT = -1


class Scope(Enum):
    """How an operator's tasks divide its work, which decides what they wait for."""

    EXPERT = "an equal number of tasks for each local expert"
    DISPATCH = "an equal number of puts to each expert of the job"
    COMBINE = "an equal number of puts for each rank and local expert"
    WHOLE = "any task may touch any row"


class OpType(Enum):
    """What an operator computes. `CUSTOM` is for a user's own `FillConfig`."""

    ALLTOALL = "alltoall"
    GMM = "gmm"
    SWIGLU = "swiglu"
    SWIGLU_GRAD = "swiglu_grad"
    CUSTOM = "custom"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor among the kernel's arguments.

    Attributes:
        name: Used in error messages.
        shape: At most four dimensions.
        param_position: Its slot: the index of the kernel argument.
        dtype_size: Bytes per element.
        tensor_type: 1 for a tensor list, otherwise 0.
        transpose: Whether the operator reads it transposed.
        is_dynamic: Whether it holds received rows, grouped by local expert.
    """

    name: str
    shape: Sequence[int]
    param_position: int
    dtype_size: int = 2
    tensor_type: int = 0
    transpose: bool = False
    is_dynamic: bool = False

    def __post_init__(self) -> None:
        context = f"of tensor {self.name!r}"
        if len(self.shape) > MAX_TENSOR_DIMS:
            raise ValueError(
                f"the shape {context} has {len(self.shape)} axes; the limit is {MAX_TENSOR_DIMS}"
            )
        object.__setattr__(
            self,
            "shape",
            tuple(validate_integer(f"a dimension {context}", n, 0, MAX_UINT32) for n in self.shape),
        )
        validate_integer(f"param_position {context}", self.param_position, 0, MAX_UINT32)
        validate_integer(f"dtype_size {context}", self.dtype_size, 1, MAX_UINT32)
        validate_integer(f"tensor_type {context}", self.tensor_type, 0, 1)


@dataclass(frozen=True)
class SplitSpec:
    """When an operator is split into several tasks. If the condition does not hold, it is one task.

    Attributes:
        split_inputs: Pairs of input index and axis that must all be split already. None always splits.
        task_num_fn: Returns the task count for a `TaskSplitValue`.
        split_output_dims: For each output, the axis on which it is then split, or -1.
    """

    split_inputs: Sequence[tuple[int, int]] | None
    task_num_fn: Callable[[TaskSplitValue], int]
    split_output_dims: Sequence[int] = (0,)


@dataclass(frozen=True, eq=False)
class OperatorNode:
    """An immutable operator of a `ComputeGraph`.

    Attributes:
        name: Unique in its graph.
        op_type: What it computes.
        inputs: At most four tensors.
        outputs: At most four tensors.
        split_value: Rows per task.
        split_spec: When it is split, and into how many tasks.
        fill_config: Its task kind, as an instance.
        tiling_position: The slot of its tiling data, or -1.
        param_positions: The slots of the inputs, then the outputs. By default, those of the tensors.
    """

    name: str
    op_type: OpType
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    _: KW_ONLY
    split_value: int
    split_spec: SplitSpec
    fill_config: FillConfig
    tiling_position: int = -1
    param_positions: Sequence[int] = ()

    def __post_init__(self) -> None:
        context = f"of operator {self.name!r}"
        kind: object = self.fill_config
        if isinstance(kind, type):
            raise TypeError(
                f"fill_config {context} must be an instance, such as {kind.__name__}(), not the class"
            )
        for side in ("inputs", "outputs"):
            object.__setattr__(self, side, tuple(getattr(self, side)))
            validate_integer(f"the number of {side} {context}", len(getattr(self, side)), 0, MAX_OPERANDS)
        object.__setattr__(
            self, "split_value", validate_integer(f"split_value {context}", self.split_value, 1, MAX_UINT32)
        )
        object.__setattr__(
            self,
            "tiling_position",
            validate_integer(f"tiling_position {context}", self.tiling_position, -1, MAX_UINT32),
        )
        slots = self.param_positions or [tensor.param_position for tensor in self.operands]
        if len(slots) != len(self.operands):
            raise ValueError(
                f"param_positions {context} has {len(slots)} slots for {len(self.operands)} tensors"
            )
        object.__setattr__(
            self,
            "param_positions",
            tuple(validate_integer(f"a slot {context}", n, 0, MAX_UINT32) for n in slots),
        )
        for index, _ in self.split_spec.split_inputs or ():
            validate_integer(f"an input index in the split_spec {context}", index, 0, len(self.inputs) - 1)

    @property
    def operands(self) -> tuple[TensorSpec, ...]:
        """The inputs, then the outputs."""
        return (*self.inputs, *self.outputs)


def make_tensor_desc(tensor: TensorSpec, **fields: Any) -> Records:
    """Builds the descriptor of a tensor.

    Args:
        tensor: The tensor.
        **fields: Values that replace fields of `TENSOR_DESC`.

    Returns:
        A 0-d array of dtype `TENSOR_DESC`.
    """
    desc = np.zeros((), TENSOR_DESC)
    desc["dim"][: len(tensor.shape)] = tensor.shape
    own = {
        "tensor_type": tensor.tensor_type,
        "data_type": tensor.dtype_size,
        "input_position": tensor.param_position,
        "transpose_flag": tensor.transpose,
        "dynamic_shape": tensor.is_dynamic,
    }
    for name, value in (own | fields).items():
        desc[name] = value
    return desc


class OperatorTasks:
    """The task descriptors of one operator, which `FillConfig.fill` completes.

    Attributes:
        op: The operator.
        tsv: The topology.
        records: `TASK_DESC` records of shape [task_count]. The operand counts, the split, the tiling slot and
            each operand's `make_tensor_desc` are already set.
        operands: Views of the tensor descriptors, each of shape [task_count]: the inputs, then the outputs.
        index: `arange(task_count)`.
    """

    def __init__(self, op: OperatorNode, tsv: TaskSplitValue, records: Records) -> None:
        self.op, self.tsv, self.records = op, tsv, records
        self.index = np.arange(len(records))
        self.offsets_wrap = False

        first = records[:1]
        first["task_aicore_type"] = op.fill_config.queue
        first["num_inputs"], first["num_outputs"] = len(op.inputs), len(op.outputs)
        first["task_split_num"], first["task_split_value"] = len(records), op.split_value
        first["tiling_data_position"] = op.tiling_position & MAX_FIELD
        self.operands = [records["inputs"][:, i] for i in range(len(op.inputs))]
        self.operands += [records["outputs"][:, i] for i in range(len(op.outputs))]
        for operand, tensor, slot in zip(self.operands, op.operands, op.param_positions, strict=True):
            operand[0] = make_tensor_desc(tensor, input_position=slot)
        records.view(np.uint8).reshape(len(records), -1)[1:] = first.view(np.uint8).copy()
        records["task_index"] = self.index

    def set_offsets(self, operand: Records, positions: Integers, stride: int) -> None:
        """Sets `base_ptr_offset` to `positions * stride`, modulo the field's 32 bits.

        Args:
            operand: An element of `operands`.
            positions: Integers of shape [task_count].
            stride: Elements per position.
        """
        self.offsets_wrap |= int(positions.max()) * stride > MAX_FIELD
        operand["base_ptr_offset"] = positions * (stride & MAX_FIELD) & MAX_FIELD


class FillConfig(ABC):
    """The base class of a task kind. A subclass implements `fill`.

    Attributes:
        queue: The queue of its tasks, `VECTOR` by default.
        scope: How its tasks divide the work, `EXPERT` by default.
    """

    queue: TaskAiCoreType = TaskAiCoreType.VECTOR
    scope: Scope = Scope.EXPERT

    @abstractmethod
    def fill(self, tasks: OperatorTasks) -> None:
        """Sets `task_type`, and every other field that the kernel reads.

        Args:
            tasks: All the descriptors of one operator.
        """

    def validate_operator(self, op: OperatorNode, task_num: int, matmul_tasks: int) -> str | None:
        """Checks that this task kind can run an operator. The default accepts any.

        Args:
            op: The operator.
            task_num: Its task count.
            matmul_tasks: Local experts times cube cores.

        Returns:
            The requirement that `op` violates, which follows "needs" in the plan's `ValueError`, or None.
        """
        return None
