"""One rank's schedule as plain NumPy data, independent of the image layouts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._records import Integers, Records, TaskType, copy_records

SIGNAL_WIDTH = 8  # A signal adds 1 and seven zeros to adjacent counters.


class DynamicData(NamedTuple):
    """Where a worker finds the group list.

    Attributes:
        dynamic_type: 101 for the MoE-FFN kernel, or 0 if there is no group list.
        dynamic_input_position: The group list's slot.
        dynamic_group_size: The number of local experts.
        dynamic_max_seq_len: Unused by the workers.
    """

    dynamic_type: int
    dynamic_input_position: int
    dynamic_group_size: int
    dynamic_max_seq_len: int = -1


@dataclass(frozen=True)
class Operator:
    """Consecutive tasks of a schedule that differ only in their part of the work.

    Attributes:
        name: From the graph or, for an image, the standard graph with the same slots; else `kind@first_task`.
        kind: dispatch, combine, matmul, weight_grad, swiglu, swiglu_grad, terminate or custom.
        task_ids: Its tasks.
        inputs: The slots that it reads.
        outputs: The slots that it writes.
        shapes: The untransposed shapes of the inputs, then the outputs; empty where a descriptor has none.
        transposed: Whether each of those is read transposed.
        dtype_sizes: Bytes per element of each of those.
        split_num: The task count that its descriptors declare.
        split_value: Rows per task.
        clamp_limit: The limit of a clipped SwiGLU, otherwise None.
    """

    name: str = field(compare=False)
    kind: str
    task_ids: range
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    transposed: tuple[bool, ...]
    dtype_sizes: tuple[int, ...]
    split_num: int
    split_value: int
    clamp_limit: float | None

    @property
    def span(self) -> slice:
        """The slice of this operator in an array that is indexed by task id."""
        return slice(self.task_ids.start, self.task_ids.stop)

    @property
    def declared_rows(self) -> int:
        """The input rows that a matmul or SwiGLU declares, otherwise 0. A rank may receive more."""
        return next(iter(self.shapes[0]), 0) if self.is_matmul or self.is_swiglu else 0

    @property
    def is_put(self) -> bool:
        """Whether it is a dispatch or a combine."""
        return self.kind in ("dispatch", "combine")

    @property
    def is_matmul(self) -> bool:
        """Whether it is a grouped matmul or a weight gradient."""
        return self.kind in ("matmul", "weight_grad")

    @property
    def is_swiglu(self) -> bool:
        """Whether it is SwiGLU or its gradient."""
        return self.kind in ("swiglu", "swiglu_grad")


@dataclass(eq=False)
class Schedule:
    """What one rank runs. Every field may be edited, and `verify` checks the result.

    Attributes:
        tasks: `TASK_DESC` records by task id, terminate included.
        cube_queue: Task ids. Cube worker w of C takes the entries w, w + C, w + 2C, ...
        vector_queue: The same for the vector workers.
        thresholds: The number of signals that each event needs, by event id.
        dynamic_data: The group list's slot and the number of local experts.
        num_cube_cores: C, the number of workers on each queue.
        task_num: The header's count, which workers ignore. Forward images leave terminate out of it.
        names: Operator names by first task id. They are not part of an image.
    """

    tasks: Records
    cube_queue: Integers
    vector_queue: Integers
    thresholds: Integers
    dynamic_data: DynamicData
    num_cube_cores: int
    task_num: int
    names: dict[int, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Schedule: {', '.join(f'{len(op.task_ids)} {op.name}' for op in self.operators())}>"

    def copy(self) -> Schedule:
        """Returns a deep copy."""
        return replace(
            self,
            tasks=copy_records(self.tasks),
            cube_queue=self.cube_queue.copy(),
            vector_queue=self.vector_queue.copy(),
            thresholds=self.thresholds.copy(),
            names=dict(self.names),
        )

    def operators(self) -> list[Operator]:
        """Returns the operators in task order, read from the current descriptors."""
        tasks, index = self.tasks, self.tasks["task_index"]
        starts_operator = (index[1:] == 0) & (index[:-1] + 1 == tasks["task_split_num"][:-1])
        for column in map(np.ascontiguousarray, _iterate_shared_columns(tasks)):
            starts_operator |= column[1:] != column[:-1]
        bounds = [0, *(np.flatnonzero(starts_operator) + 1).tolist(), len(tasks)]
        return [self._read_operator(range(start, stop)) for start, stop in pairwise(bounds) if start < stop]

    def operator(self, name: str) -> Operator:
        """Returns the operator with this name.

        Raises:
            ValueError: If there is none.
        """
        operators = {op.name: op for op in self.operators()}
        if name not in operators:
            raise ValueError(f"unknown operator {name!r}; the schedule has {list(operators)}")
        return operators[name]

    def tasks_of(self, name: str) -> Records:
        """Returns a writable view of one operator's `TASK_DESC` records.

        Raises:
            ValueError: If no operator has this name.
        """
        return self.tasks[self.operator(name).span]

    def zeroed_slots(self) -> list[int]:
        """Returns the slots to clear before each launch: workers skip an empty expert's weight gradient."""
        return [op.outputs[0] for op in self.operators() if op.kind == "weight_grad"]

    def new_counters(self) -> Integers:
        """Returns zeroed int32 event counters for one launch.

        Workers never clear the counters, so reused ones would end every wait at once.
        """
        return np.zeros(len(self.thresholds) + SIGNAL_WIDTH - 1, np.int32)

    def _read_operator(self, task_ids: range) -> Operator:
        task = self.tasks[task_ids.start]
        kind = _classify_task(task)
        inputs, outputs = task["inputs"][: task["num_inputs"]], task["outputs"][: task["num_outputs"]]
        operands = [*inputs, *outputs]
        is_clamped = _is_swiglu(task) and task["extra_value_0"]
        return Operator(
            name=self.names.get(task_ids.start, kind if kind == "terminate" else f"{kind}@{task_ids.start}"),
            kind=kind,
            task_ids=task_ids,
            inputs=tuple(inputs["input_position"].tolist()),
            outputs=tuple(outputs["input_position"].tolist()),
            shapes=tuple(tuple(filter(None, desc["dim"].tolist())) for desc in operands),
            transposed=tuple(bool(desc["transpose_flag"]) for desc in operands),
            dtype_sizes=tuple(int(desc["data_type"]) for desc in operands),
            split_num=int(task["task_split_num"]),
            split_value=int(task["task_split_value"]),
            clamp_limit=float(task["extra_value_0"].view(np.float32)) if is_clamped else None,
        )


def _iterate_shared_columns(tasks: Records) -> Iterator[ArrayLike]:
    """Yields the fields in which the tasks of one operator agree."""
    for name in ("task_type", "tiling_data_position", "task_split_num", "task_split_value"):
        yield tasks[name]
    yield np.where(_is_swiglu(tasks), tasks["extra_value_0"], 0)
    for side in ("inputs", "outputs"):
        yield tasks[f"num_{side}"]
        for operand in tasks[side].T[: tasks[f"num_{side}"].max(initial=0)]:
            yield from operand["dim"].T[1:3]  # Workers ignore the first.
            for name in ("data_type", "input_position", "transpose_flag", "dynamic_shape"):
                yield operand[name]


def _is_swiglu(tasks: Records) -> NDArray[np.bool_]:
    return np.isin(tasks["task_type"], (TaskType.SWI_GLU, TaskType.SWI_GLU_GRAD))


def _classify_task(task: Records) -> str:
    match int(task["task_type"]):
        case TaskType.SHMEM_PUT_MEM_SIGNAL:
            return "combine" if task["inputs"]["dynamic_shape"][1] else "dispatch"
        case TaskType.GROUPED_MATMUL:
            return "weight_grad" if task["inputs"]["transpose_flag"][0] else "matmul"
        case TaskType.SWI_GLU:
            return "swiglu"
        case TaskType.SWI_GLU_GRAD:
            return "swiglu_grad"
        case TaskType.TERMINATE:
            return "terminate"
    return "custom"
