"""From a graph and a topology to the schedule of each rank."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._core.validation import MAX_UINT32, validate_integer
from ._graphs.events import assign_events
from ._graphs.ffn import FfnConfig, backward_graph, forward_graph
from ._graphs.graph import ComputeGraph
from ._graphs.nodes import OperatorNode, OperatorTasks, Scope
from ._graphs.tasks import GmmFillConfig, SwiGLUFillConfig
from ._graphs.topology import DEFAULT_CUBE_CORES, TaskSplitValue
from ._records import TASK_DESC, DynamicType, Integers, Records, TaskAiCoreType
from ._schedules.files import StrPath, save_images
from ._schedules.image_layout import (
    LayoutName,
    ScheduleSizes,
    list_exceeded_limits,
    raise_for_exceeded_limits,
    select_layout,
)
from ._schedules.image_writer import to_image
from ._schedules.schedule import DynamicData, Schedule
from ._schedules.workers import Run, simulate
from ._verifier.report import Report, verify

MAX_SCHEDULE_TASKS = 1 << 22  # 2.4 GB of descriptors for one rank.
_MAX_PUT_ELEMENTS = 2**31 - 1  # The device's size tables are int32.
_PUTS = (Scope.DISPATCH, Scope.COMBINE)


class OffsetWrapWarning(UserWarning):
    """A `base_ptr_offset` passed 32 bits. Workers do not read it, but other tools must not trust it."""


class _Template(NamedTuple):
    schedule: Schedule  # Of rank 0.
    wrapping: list[str]  # Operators whose offsets wrap.


class Plan:
    """The schedules of all ranks for one graph. Iterating over a plan gives them in rank order.

    Later changes to the graph do not affect the plan.

    Args:
        graph: The operators and their order.
        tsv: The topology.
        num_cube_cores: Cube workers. By default, that of an `FfnConfig`, or else 24.
        counts_terminate: Whether the header's `task_num` includes terminate, as in hyper-parallel's backward
            images.

    Attributes:
        tsv: The topology.
        task_counts: Each operator's tasks on one rank, by name.

    Raises:
        ValueError: If the graph is empty or cyclic, a read is not ordered after its write, or a task kind
            cannot run its operator.
    """

    def __init__(
        self,
        graph: ComputeGraph,
        tsv: TaskSplitValue,
        num_cube_cores: int | None = None,
        *,
        counts_terminate: bool = False,
    ) -> None:
        self.tsv = tsv
        if num_cube_cores is None:
            num_cube_cores = tsv.num_cube_cores if isinstance(tsv, FfnConfig) else DEFAULT_CUBE_CORES
        self.num_cube_cores = validate_integer("num_cube_cores", num_cube_cores, 1, MAX_UINT32)
        self.ops = tuple(graph.topological_sort())
        if not self.ops:
            raise ValueError("the graph has no operators")
        self.task_counts = graph.propagate_splits(tsv).task_num
        for op in self.ops:
            self._validate_operator(op)
        starts = list(accumulate(self.task_counts.values(), initial=0))
        self._first_task = dict(zip(self.task_counts, starts, strict=False))
        self._terminate = starts[-1]
        self._counts_terminate = counts_terminate
        self._events = assign_events(graph, self.task_counts, tsv)
        self._segments = self._build_queue_segments(graph)
        self._dynamic_data = self._find_dynamic_data(graph)
        self._sizes = ScheduleSizes(
            self._terminate + 1, self._events.final_event + 1, tsv.single_rank_expert_num, self.num_cube_cores
        )

    def __repr__(self) -> str:
        return f"<Plan for {self.tsv.ep} ranks: {self.task_counts}>"

    def __iter__(self) -> Iterator[Schedule]:
        return map(self.schedule, range(self.tsv.ep))

    def schedule(self, rank: int) -> Schedule:
        """Returns a new copy of one rank's schedule. The limits of the image layouts do not apply.

        Args:
            rank: Counted within the expert-parallel group.

        Raises:
            ValueError: If `rank` is out of range, or the schedule has over 4,194,304 tasks.
        """
        rank = self._validate_rank(rank)
        schedule = self._template.schedule.copy()
        self._adapt_to_rank(schedule.tasks, schedule.vector_queue, rank)
        return schedule

    def schedules(self) -> list[Schedule]:
        """Returns a new copy of each rank's schedule, in rank order."""
        return list(self)

    def image(self, rank: int, layout: LayoutName = "fixed") -> bytearray:
        """Builds one rank's RuntimeConfig image.

        Args:
            rank: Counted within the expert-parallel group.
            layout: `"fixed"` or `"sized"`, whichever the kernel's release reads.

        Returns:
            The image.

        Raises:
            ValueError: If `rank` is out of range, or the plan exceeds a limit of the layout or the device.
        """
        rank = self._validate_rank(rank)
        raise_for_exceeded_limits(self.list_exceeded_limits(layout))
        if self._template.wrapping:
            message = f"base_ptr_offset wraps at 2**32 in {', '.join(self._template.wrapping)}"
            warnings.warn(
                f"{message}; harmless on the device, which ignores it", OffsetWrapWarning, stacklevel=2
            )
        image = to_image(self._template.schedule, layout)
        _, tasks, tail = select_layout(layout, self._sizes).view_sections(image)
        self._adapt_to_rank(tasks, tail["vector_task_indices"], rank)
        return image

    def save(self, directory: StrPath, layout: LayoutName = "fixed") -> list[Path]:
        """Writes `runtime_config_input_rank_<i>.bin` for every rank. A failure leaves no partial image.

        Args:
            directory: Created if it is missing.
            layout: As in `image`.

        Returns:
            The files, in rank order.

        Raises:
            ValueError: As in `image`, or if `directory` holds the images of a job with more ranks.
            OSError: If a file cannot be written.
        """
        raise_for_exceeded_limits(self.list_exceeded_limits(layout))
        return save_images(directory, self.tsv.ep, lambda rank: self.image(rank, layout))

    def verify(self) -> Report:
        """Proves the schedules correct under any routing and interleaving, coverage included.

        Returns:
            The outcome of each check.

        Raises:
            ScheduleError: If a check is refuted.
        """
        return verify(self, tokens=self.tsv.per_expert_seq_to_other, top_k=self.tsv.top_k)

    def simulate(self) -> Run:
        """Simulates the workers of all ranks.

        Returns:
            An order in which the tasks can run.

        Raises:
            ScheduleError: If the workers deadlock.
        """
        return simulate(self)

    def list_exceeded_limits(self, layout: LayoutName = "fixed") -> list[str]:
        """Describes each limit that prevents an image in `layout`. The list is empty if there is none."""
        exceeded = list_exceeded_limits(layout, self._sizes)
        widths = [op.outputs[0].shape[-1] for op in self.ops if op.fill_config.scope in _PUTS and op.outputs]
        elements = self.tsv.per_expert_seq_to_other * max(widths, default=0)
        if elements > _MAX_PUT_ELEMENTS:
            exceeded.append(
                f"{elements} elements for one expert from one rank, where the limit is {_MAX_PUT_ELEMENTS} "
                "(lower seq_size or hidden_size)"
            )
        return exceeded

    def _validate_rank(self, rank: int) -> int:
        return validate_integer("rank, counted within the expert-parallel group,", rank, 0, self.tsv.ep - 1)

    def _count_groups(self, op: OperatorNode) -> int:
        """Returns the number of equal groups into which the operator's tasks divide."""
        if op.fill_config.scope in _PUTS:
            return self.tsv.all_expert_num
        return self.tsv.single_rank_expert_num if op.fill_config.scope is Scope.EXPERT else 1

    def _validate_operator(self, op: OperatorNode) -> None:
        kind, count = op.fill_config, self.task_counts[op.name]
        requirement = kind.validate_operator(op, count, self.tsv.single_rank_expert_num * self.num_cube_cores)
        if not requirement and count % self._count_groups(op):
            requirement = f"a multiple of {self._count_groups(op)} tasks ({kind.scope.value}), not {count}"
        if not requirement and kind.queue not in (TaskAiCoreType.CUBE, TaskAiCoreType.VECTOR):
            requirement = "the CUBE or the VECTOR queue"
        if not requirement and kind.scope in _PUTS and kind.queue != TaskAiCoreType.VECTOR:
            requirement = "the VECTOR queue, as all puts do"
        if requirement:
            hint = "; it is a single task if the inputs in its split_spec are not split" if count == 1 else ""
            raise ValueError(f"operator {op.name!r} needs {requirement}{hint}")

    def _build_queue_segments(self, graph: ComputeGraph) -> list[tuple[OperatorNode, ...]]:
        """Returns the operators in queue order, with interleaved ones in one tuple."""
        segment_of: dict[str, tuple[OperatorNode, ...]] = {}
        for names in graph.interleaved:
            ops = tuple(map(graph.get_op, names))
            traits = {(op.fill_config.scope, op.fill_config.queue, self._events.waits[op.name]) for op in ops}
            if len(traits) > 1 or ops[0].fill_config.scope is not Scope.EXPERT:
                raise ValueError(
                    f"to be interleaved, {list(names)} must be split by local expert, "
                    "use the same queue and wait for the same operators"
                )
            segment_of.update(dict.fromkeys(names, ops))
        return list(dict.fromkeys(segment_of.get(op.name, (op,)) for op in self.ops))

    def _find_dynamic_data(self, graph: ComputeGraph) -> DynamicData:
        slots = [graph.group_list.param_position] if graph.group_list else []
        slots += [op.param_positions[2] for op in self.ops if isinstance(op.fill_config, GmmFillConfig)]
        if slots:
            return DynamicData(DynamicType.DSV3_MOE_FFN, slots[0], self.tsv.single_rank_expert_num)
        if any(isinstance(op.fill_config, SwiGLUFillConfig) for op in self.ops):
            raise ValueError(
                "SwiGLU without a grouped matmul needs ComputeGraph(group_list=...) to find its rows"
            )
        return DynamicData(DynamicType.EMPTY, 0, self.tsv.single_rank_expert_num)

    def _get_task_slice(self, op: OperatorNode) -> slice:
        first = self._first_task[op.name]
        return slice(first, first + self.task_counts[op.name])

    @cached_property
    def _template(self) -> _Template:
        """Built on first use, so that a plan past a limit is rejected before it takes any memory."""
        if self._terminate >= MAX_SCHEDULE_TASKS:
            raise ValueError(
                f"the schedule has {self._terminate + 1} tasks on each rank, where the limit is "
                f"{MAX_SCHEDULE_TASKS}; lower seq_size or raise the splits"
            )
        tasks = np.zeros(self._terminate + 1, TASK_DESC)
        wrapping = [
            op.name for op in self.ops if self._fill_tasks(op, tasks[self._get_task_slice(op)]).offsets_wrap
        ]
        tasks["dependent_event"][-1] = self._events.final_event
        tasks["trigger_event"][-1] = self._events.final_event + 1
        schedule = Schedule(
            tasks=tasks,
            cube_queue=self._build_queue(TaskAiCoreType.CUBE, rank=0),
            vector_queue=self._build_queue(TaskAiCoreType.VECTOR, rank=0),
            thresholds=self._events.compute_thresholds(),
            dynamic_data=self._dynamic_data,
            num_cube_cores=self.num_cube_cores,
            task_num=self._terminate + self._counts_terminate,
            names={first: name for name, first in self._first_task.items()},
        )
        return _Template(schedule, wrapping)

    def _fill_tasks(self, op: OperatorNode, records: Records) -> OperatorTasks:
        tasks = OperatorTasks(op, self.tsv, records)
        op.fill_config.fill(tasks)
        if not records["task_type"].all():
            raise ValueError(f"the fill_config of {op.name!r} left task_type at 0, which means terminate")
        group = tasks.index // (len(records) // self._count_groups(op))
        local_expert = group % self.tsv.single_rank_expert_num
        records["dependent_event"] = self._events.waits[op.name].get_events(local_expert)
        records["trigger_event"] = self._events.signals[op.name].get_events(group)
        return tasks

    def _build_queue(self, core: TaskAiCoreType, rank: int) -> Integers:
        parts = [self._order_tasks(ops, rank) for ops in self._segments if ops[0].fill_config.queue == core]
        last = [self._terminate] if core == TaskAiCoreType.VECTOR else []
        return np.concatenate([*parts, np.array(last, np.int32)])

    def _order_tasks(self, ops: tuple[OperatorNode, ...], rank: int) -> Integers:
        ids = [np.arange(span.start, span.stop, dtype=np.int32) for span in map(self._get_task_slice, ops)]
        if ops[0].fill_config.scope in _PUTS:
            # Round-robin over the peers from the local rank, so that the ranks write to different peers.
            return np.roll(ids[0].reshape(self.tsv.ep, -1), -rank, axis=0).T.ravel()
        return np.hstack([run.reshape(self._count_groups(ops[0]), -1) for run in ids]).ravel()

    def _adapt_to_rank(self, tasks: Records, vector_queue: Integers, rank: int) -> None:
        """Turns rank 0's tables into those of `rank`, in place."""
        queue = self._build_queue(TaskAiCoreType.VECTOR, rank)
        vector_queue[: len(queue)] = queue
        for op in self.ops:
            if stride := self._events.waits[op.name].rank_stride:
                tasks["dependent_event"][self._get_task_slice(op)] += rank * stride
            if (stride := self._events.signals[op.name].rank_stride) and op.fill_config.scope not in _PUTS:
                tasks["trigger_event"][self._get_task_slice(op)] += rank * stride


def build_runtime_config(
    graph: ComputeGraph, tsv: TaskSplitValue, rank_id: int = 0, num_cube_cores: int | None = None
) -> bytearray:
    """Builds one rank's fixed-layout image: `Plan(graph, tsv, num_cube_cores).image(rank_id)`."""
    return Plan(graph, tsv, num_cube_cores).image(rank_id)


def plan(*, backward: bool = False, clamp_limit: float | None = None, **params: int) -> Plan:
    """Plans the standard MoE-FFN graph.

    Args:
        backward: Whether to plan the backward pass.
        clamp_limit: The limit of the clipped SwiGLU, or None.
        **params: Fields of `FfnConfig`, such as `ep`, `seq_size`, `all_expert_num` and `top_k`.

    Returns:
        The plan, whose `tsv` is that `FfnConfig`.

    Raises:
        TypeError: If a parameter is unknown or not an integer.
        ValueError: If the topology is impossible.
    """
    config = FfnConfig(**params)
    graph = (backward_graph if backward else forward_graph)(config, clamp_limit)
    return Plan(graph, config, counts_terminate=bool(backward))
