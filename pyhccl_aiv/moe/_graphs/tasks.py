"""The built-in task kinds: puts, grouped matmuls and SwiGLU."""

import contextlib
import numbers
from dataclasses import dataclass
from enum import Enum

import numpy as np

from .._records import TaskAiCoreType, TaskType
from .nodes import FillConfig, OperatorNode, OperatorTasks, OpType, Scope

# Matmul offsets assume this many rows per expert. The worker ignores them and uses the group list.
_NOMINAL_EXPERT_ROWS = 4096


class AllToAllType(Enum):
    """The direction of a put: rows to their experts (`DISPATCH`), or results back (`COMBINE`)."""

    DISPATCH = "dispatch"
    COMBINE = "combine"


@dataclass(frozen=True)
class AllToAllFillConfig(FillConfig):
    """One-sided puts to other ranks.

    The operator's inputs are the target offsets, the rows, the source offsets and the sizes.

    Attributes:
        moe_type: The direction, which also sets `scope`.
    """

    moe_type: AllToAllType = AllToAllType.DISPATCH

    def __post_init__(self) -> None:
        object.__setattr__(self, "scope", Scope[AllToAllType(self.moe_type).name])

    def validate_operator(self, op: OperatorNode, task_num: int, matmul_tasks: int) -> str | None:
        """Requires four inputs, one output, and dynamic rows on the experts' side only."""
        if (len(op.inputs), len(op.outputs)) != (4, 1):
            return "four inputs (target offsets, rows, source offsets, sizes) and one output"
        if not op.outputs[0].shape:
            return "an output of shape [rows, width]"
        combines = self.scope is Scope.COMBINE
        if (op.inputs[1].is_dynamic, op.outputs[0].is_dynamic) != (combines, not combines):
            return f"is_dynamic={combines} on the rows it sends and is_dynamic={not combines} on its output"
        return None

    def fill(self, tasks: OperatorTasks) -> None:
        """Points each task at its expert's entry in the offset and size tables."""
        tasks.records["task_type"] = TaskType.SHMEM_PUT_MEM_SIGNAL
        tasks.records["task_aicore_type"] = TaskAiCoreType.CUBE  # As in hyper-parallel; workers ignore it.
        for operand in tasks.operands:
            operand["dim"] = operand["transpose_flag"] = 0
        table_entry = tasks.index // (len(tasks.index) // tasks.tsv.all_expert_num)
        for table in (0, 2, 3):
            tasks.set_offsets(tasks.operands[table], table_entry, 1)


@dataclass(frozen=True)
class GmmFillConfig(FillConfig):
    """A grouped matmul, with one task for each local expert and cube core.

    The operator's inputs are the left operand, the right operand and the group list. A transposed left
    operand gives a weight gradient.
    """

    queue = TaskAiCoreType.CUBE

    def validate_operator(self, op: OperatorNode, task_num: int, matmul_tasks: int) -> str | None:
        """Requires three inputs, one output, and `matmul_tasks` tasks."""
        if (len(op.inputs), len(op.outputs)) != (3, 1):
            return "three inputs (left, right, group list) and one output"
        if any(tensor.is_dynamic and len(tensor.shape) != 2 for tensor in op.operands):
            return "dynamic tensors of shape [rows, width]"
        if task_num != matmul_tasks:
            return f"one task per local expert and cube core, {matmul_tasks} in all, not {task_num}"
        return None

    def fill(self, tasks: OperatorTasks) -> None:
        """Offsets each dynamic operand by its expert's nominal first row."""
        tasks.records["task_type"] = TaskType.GROUPED_MATMUL
        expert = tasks.index // (len(tasks.index) // tasks.tsv.single_rank_expert_num)
        for operand, tensor in zip(tasks.operands, tasks.op.operands, strict=True):
            if tensor.is_dynamic:
                tasks.set_offsets(operand, expert, _NOMINAL_EXPERT_ROWS * tensor.shape[1])
        if tasks.op.inputs[0].transpose:
            tasks.operands[-1]["dim"] = 0


@dataclass(frozen=True)
class SwiGLUFillConfig(FillConfig):
    """SwiGLU, or its gradient if the operator's type is `SWIGLU_GRAD`.

    Attributes:
        clamp_limit: The limit of the clipped SwiGLU, finite and positive as a float32. None means no clamp.
    """

    clamp_limit: float | None = None

    def __post_init__(self) -> None:
        encode_clamp_limit(self.clamp_limit)

    def validate_operator(self, op: OperatorNode, task_num: int, matmul_tasks: int) -> str | None:
        """Requires 2-D tensors: one output, and one input or, for the gradient, two."""
        inputs = {OpType.SWIGLU: 1, OpType.SWIGLU_GRAD: 2}.get(op.op_type)
        if (len(op.inputs), len(op.outputs)) != (inputs, 1):
            return "one output, and either op_type SWIGLU with one input or SWIGLU_GRAD with two"
        if any(len(tensor.shape) != 2 for tensor in op.operands):
            return "tensors of shape [rows, width]"
        return None

    def fill(self, tasks: OperatorTasks) -> None:
        """Stores the clamp limit, and offsets each operand by its task's first row."""
        is_forward = tasks.op.op_type is OpType.SWIGLU
        tasks.records["task_type"] = TaskType.SWI_GLU if is_forward else TaskType.SWI_GLU_GRAD
        tasks.records["extra_value_0"] = encode_clamp_limit(self.clamp_limit)
        for operand, tensor in zip(tasks.operands, tasks.op.operands, strict=True):
            operand["tensor_type"], operand["transpose_flag"] = 1, 0
            tasks.set_offsets(operand, tasks.index, tasks.op.split_value * tensor.shape[1])


def encode_clamp_limit(clamp_limit: float | None) -> int:
    """Returns the limit's float32 bits. Zero means no clamp, so a limit that rounds to zero is rejected."""
    if clamp_limit is None:
        return 0
    given: object = clamp_limit
    if isinstance(given, numbers.Real) and not isinstance(given, bool):
        with contextlib.suppress(OverflowError), np.errstate(over="ignore", under="ignore"):
            rounded = np.float32(clamp_limit)
            if 0 < rounded < np.inf:
                return int(rounded.view(np.uint32))
    raise ValueError(f"clamp_limit must be None, or finite and positive as a float32, not {given!r}")
