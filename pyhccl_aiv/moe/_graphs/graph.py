"""The operator graph: its order, and how splits propagate through it."""

from __future__ import annotations

import graphlib
from dataclasses import dataclass

from ..._core.validation import MAX_UINT32, validate_integer
from .nodes import UNSPLIT, OperatorNode, TensorSpec
from .topology import TaskSplitValue


@dataclass(frozen=True)
class Splits:
    """The result of `ComputeGraph.propagate_splits`.

    Attributes:
        task_num: The task count of each operator, by name.
        split_dim: For each output tensor, the axis on which it is split, or -1.
        split_num: For each output tensor, the number of tasks that write it.
    """

    task_num: dict[str, int]
    split_dim: dict[TensorSpec, int]
    split_num: dict[TensorSpec, int]


class ComputeGraph:
    """Operators and the edges that order them. Planning reads a graph and never changes it.

    Args:
        group_list: The tensor that holds the cumulative row count of the local experts. By default, the group
            list of the first grouped matmul.
    """

    def __init__(self, group_list: TensorSpec | None = None) -> None:
        self.group_list = group_list
        self.interleaved: list[tuple[str, ...]] = []
        self._ops: dict[str, OperatorNode] = {}
        self._edges: list[tuple[str, str]] = []

    def add_op(self, op: OperatorNode) -> ComputeGraph:
        """Adds an operator, and returns this graph.

        Raises:
            ValueError: If the graph has an operator with the same name.
        """
        if op.name in self._ops:
            raise ValueError(f"the graph already has an operator named {op.name!r}")
        self._ops[op.name] = op
        return self

    def add_edge(self, src: OperatorNode | str, dst: OperatorNode | str) -> ComputeGraph:
        """Makes `dst` wait for `src`, and returns this graph.

        Args:
            src: An operator of this graph, or its name.
            dst: Likewise.

        Raises:
            ValueError: If either is not in the graph.
        """
        edge = (self._resolve_name(src), self._resolve_name(dst))
        if edge not in self._edges:
            self._edges.append(edge)
        return self

    def interleave(self, *ops: OperatorNode | str) -> ComputeGraph:
        """Queues sibling operators expert by expert, not one after another, and returns this graph.

        Args:
            *ops: Two or more operators or names, in the order in which each expert's tasks are queued.

        Raises:
            ValueError: If there are fewer than two, or one is repeated or already interleaved.
        """
        names = tuple(self._resolve_name(op) for op in ops)
        all_names = [name for group in (*self.interleaved, names) for name in group]
        if len(names) < 2 or len(set(all_names)) != len(all_names):
            raise ValueError(f"interleave takes two or more operators, each only once, not {list(names)}")
        self.interleaved.append(names)
        return self

    def get_op(self, name: str) -> OperatorNode:
        """Returns the operator with this name.

        Raises:
            ValueError: If there is none.
        """
        if name not in self._ops:
            raise ValueError(f"unknown operator {name!r}; the graph has {list(self._ops)}")
        return self._ops[name]

    def get_predecessors(self, op: OperatorNode | str) -> list[OperatorNode]:
        """Returns the operators that `op` directly waits for."""
        name = self._resolve_name(op)
        return [self._ops[src] for src, dst in self._edges if dst == name]

    def get_successors(self, op: OperatorNode | str) -> list[OperatorNode]:
        """Returns the operators that directly wait for `op`."""
        name = self._resolve_name(op)
        return [self._ops[dst] for src, dst in self._edges if src == name]

    def topological_sort(self) -> list[OperatorNode]:
        """Returns the operators in breadth-first order. Ties follow the order of insertion.

        Raises:
            ValueError: If the graph has a cycle.
        """
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(self._ops, ()))
        for src, dst in self._edges:
            sorter.add(dst, src)
        try:
            return [self._ops[name] for name in sorter.static_order()]
        except graphlib.CycleError as error:
            raise ValueError(f"the graph has a cycle: {' -> '.join(error.args[1])}") from None

    def propagate_splits(self, tsv: TaskSplitValue) -> Splits:
        """Applies each operator's `SplitSpec`. A split into one task still counts as a split.

        Args:
            tsv: The topology.

        Returns:
            An object whose `task_num` maps each operator's name to its task count.
        """
        splits = Splits({}, {}, {})
        for op in self.topological_sort():
            spec = op.split_spec
            required_splits = spec.split_inputs or ()
            is_split = all(splits.split_dim.get(op.inputs[i], UNSPLIT) == axis for i, axis in required_splits)
            count = (
                validate_integer(f"the task count of {op.name!r}", spec.task_num_fn(tsv), 1, MAX_UINT32)
                if is_split
                else 1
            )
            splits.task_num[op.name] = count
            axes = dict(enumerate(spec.split_output_dims if is_split else ()))
            for i, tensor in enumerate(op.outputs):
                splits.split_dim[tensor] = max(axes.get(i, UNSPLIT), UNSPLIT)
                splits.split_num[tensor] = count
        return splits

    def _resolve_name(self, op: OperatorNode | str) -> str:
        if isinstance(op, str):
            return self.get_op(op).name
        if self.get_op(op.name) is not op:
            raise ValueError(f"the graph holds a different operator named {op.name!r}")
        return op.name
