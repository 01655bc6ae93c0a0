"""Validates each c10d call, and turns it into the `Step`s of a transport. Nothing here communicates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .buffers import (
    CPU,
    allocate_output_buffer,
    count_elements,
    create_replicator,
    create_unpacker,
    get_input_buffer,
    get_output_buffer,
    pack_inputs,
)
from .reductions import BITWISE_OPS, plan_bitwise_reduction, plan_sparse_all_reduce, reduce_rows, resolve_op
from .transport import Epilogue, Step, Transport
from .validation import (
    convert_split_sizes,
    get_root_list,
    get_single_element,
    validate_dense,
    validate_element_count,
    validate_list_size,
    validate_not_empty,
    validate_properties,
    validate_root,
    validate_root_tensor,
    validate_shapes,
    validate_tensors,
)

type Tensors = list[Tensor]
type Plan = list[Step]


class Planner:
    """Has a method for each collective of a c10d `Backend`, with the same parameters.

    `device` is where `transport` takes its buffers. Tensors on another device are staged through it.
    """

    def __init__(self, transport: Transport, rank: int, size: int, device: torch.device) -> None:
        self.transport = transport
        self._rank = rank
        self._size = size
        self.device = device

    def plan_all_reduce(self, tensors: Tensors, options: Any) -> Plan:
        validate_not_empty(tensors, "tensor list")
        validate_properties(tensors, tensors[0], "the tensors")
        validate_shapes(tensors)
        if tensors[0].is_sparse:
            if options.reduceOp != torch.distributed.ReduceOp.SUM:
                raise ValueError(
                    f"unsupported reduction operation {options.reduceOp.op}: sparse tensors take only SUM"
                )
            return [plan_sparse_all_reduce(self.transport, tensors, self._rank)]
        validate_dense(tensors[0])
        if len(tensors) == 1:
            buffer, epilogue = get_output_buffer(tensors[0], self.device)
            return [self._plan_reduction(*resolve_op(buffer, options.reduceOp), None, buffer, epilogue)]
        rows = torch.stack([get_input_buffer(tensor, CPU) for tensor in tensors])
        rows, op = resolve_op(rows, options.reduceOp)
        buffer = reduce_rows(rows, op).to(self.device)
        return [
            self._plan_reduction(
                buffer, op, None, buffer, create_replicator([[tensor] for tensor in tensors])
            )
        ]

    def plan_all_reduce_coalesced(self, tensors: Tensors, options: Any) -> Plan:
        """Reduces one packed copy, so that a tensor which is listed twice is reduced once."""
        validate_not_empty(tensors, "tensor list")
        validate_tensors(tensors, tensors[0], "the tensors")
        if len(tensors) == 1:
            return self.plan_all_reduce(tensors, options)
        buffer = pack_inputs(tensors, tensors[0].dtype, self.device)
        return [
            self._plan_reduction(
                *resolve_op(buffer, options.reduceOp), None, buffer, create_unpacker(tensors)
            )
        ]

    def plan_reduce(self, tensors: Tensors, options: Any) -> Plan:
        root = validate_root(options.rootRank, self._size)
        validate_root_tensor(options.rootTensor, tensors)
        tensor = get_single_element(tensors, "tensor list")
        validate_dense(tensor)
        if self._rank == root:
            x, epilogue = get_output_buffer(tensor, self.device)
            out = x
        else:
            x, epilogue = get_input_buffer(tensor, self.device), None
            out = x.new_empty(0)
        counts = self._get_root_counts(root, tensor.numel())
        return [self._plan_reduction(*resolve_op(x, options.reduceOp), counts, out, epilogue)]

    def plan_broadcast(self, tensors: Tensors, options: Any) -> Plan:
        root = validate_root(options.rootRank, self._size)
        source = tensors[validate_root_tensor(options.rootTensor, tensors)]
        validate_tensors(tensors, source, "the tensors")
        validate_shapes(tensors)
        epilogue: Epilogue | None
        if len(tensors) > 1:
            buffer = pack_inputs([source], source.dtype, self.device)
            epilogue = create_replicator([[tensor] for tensor in tensors])
        elif self._rank == root:
            buffer, epilogue = get_input_buffer(source, self.device), None
        else:
            buffer, epilogue = get_output_buffer(source, self.device)
        return [Step(self.transport.broadcast, (buffer, root), None, epilogue)]

    def plan_all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Plan:
        validate_tensors([output], input, "the outputs")
        validate_element_count(output, self._size * input.numel(), "the output")
        x = get_input_buffer(input, self.device)
        return [Step(self.transport.all_gather, (x,), *get_output_buffer(output, self.device))]

    def plan_all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Plan:
        return [
            step
            for pair in _zip_tensors(outputs, inputs)
            for step in self.plan_all_gather_single(*pair, options)
        ]

    def plan_all_gather(self, output_lists: list[Tensors], inputs: Tensors, options: Any) -> Plan:
        """With n inputs on each rank, each of the n output lists receives all inputs of all ranks."""
        _zip_tensors(output_lists, inputs)
        validate_tensors(inputs, inputs[0], "the inputs")
        validate_shapes(inputs)
        input_count = len(inputs)
        for outputs in output_lists:
            if len(outputs) != input_count * self._size:
                raise ValueError(
                    f"invalid output tensor list: it has {len(outputs)} tensors, "
                    f"expected {input_count} for each of {self._size} ranks"
                )
            validate_tensors(outputs, inputs[0], "the outputs")
            for output, expected in zip(outputs, count_elements(output_lists[0]), strict=True):
                validate_element_count(output, expected, "an output")
        lengths = count_elements(output_lists[0])
        for output in output_lists[0][self._rank * input_count : (self._rank + 1) * input_count]:
            validate_element_count(output, inputs[0].numel(), f"the output for rank {self._rank}")
        counts = [sum(lengths[start : start + input_count]) for start in range(0, len(lengths), input_count)]
        x = self._get_packed_input(inputs)
        out = x.new_empty(sum(counts))
        return [Step(self.transport.all_gather_v, (x, counts), out, create_replicator(output_lists))]

    def plan_all_gather_coalesced(self, output_lists: list[Tensors], inputs: Tensors, options: Any) -> Plan:
        """`output_lists[rank][index]` receives that rank's `inputs[index]`."""
        validate_not_empty(inputs, "input tensor list")
        if len(output_lists) != self._size:
            raise ValueError(
                f"the number of output lists should be equal to world size {self._size}, "
                f"but is {len(output_lists)}"
            )
        for outputs in output_lists:
            for index, (output, input) in enumerate(_zip_tensors(outputs, inputs)):
                if output.numel() != input.numel():
                    raise ValueError(
                        f"invalid size of output tensor at index {index}: "
                        f"expected {input.numel()} elements, got {output.numel()}"
                    )
        columns = zip(zip(*output_lists, strict=True), inputs, strict=True)
        return [step for column, x in columns for step in self.plan_all_gather([list(column)], [x], options)]

    def plan_reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Plan:
        validate_tensors([output], input, "the outputs")
        validate_element_count(input, self._size * output.numel(), "the input")
        x, op = resolve_op(get_input_buffer(input, self.device), options.reduceOp)
        out, epilogue = get_output_buffer(output, self.device)
        if op in BITWISE_OPS:
            return [self._plan_reduction(x, op, [output.numel()] * self._size, out, epilogue)]
        return [Step(self.transport.reduce_scatter, (x, op), out, epilogue)]

    def plan_reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Plan:
        pairs = _zip_tensors(outputs, inputs)
        return [step for pair in pairs for step in self.plan_reduce_scatter_single(*pair, options)]

    def plan_reduce_scatter(self, outputs: Tensors, input_lists: list[Tensors], options: Any) -> Plan:
        output = get_single_element(outputs, "output tensor list")
        inputs = get_single_element(input_lists, "input list")
        validate_list_size(inputs, self._size, "input tensor list")
        validate_tensors(inputs, output, "the inputs")
        validate_element_count(output, inputs[self._rank].numel(), "the output")
        x, op = resolve_op(self._get_packed_input(inputs), options.reduceOp)
        return [self._plan_reduction(x, op, count_elements(inputs), *get_output_buffer(output, self.device))]

    def plan_all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], options: Any
    ) -> Plan:
        validate_tensors([output], input, "the outputs")
        send_counts = convert_split_sizes("input", input, input_sizes, self._size)
        recv_counts = convert_split_sizes("output", output, output_sizes, self._size)
        x = get_input_buffer(input, self.device)
        return [self._plan_exchange(x, send_counts, recv_counts, *get_output_buffer(output, self.device))]

    def plan_all_to_all(self, outputs: Tensors, inputs: Tensors, options: Any) -> Plan:
        validate_list_size(inputs, self._size, "input tensor list")
        validate_list_size(outputs, self._size, "output tensor list")
        validate_tensors(inputs, inputs[0], "the inputs")
        validate_tensors(outputs, inputs[0], "the outputs")
        x = self._get_packed_input(inputs)
        out, epilogue = allocate_output_buffer(outputs, x.dtype, self.device)
        return [self._plan_exchange(x, count_elements(inputs), count_elements(outputs), out, epilogue)]

    def plan_gather(self, output_lists: list[Tensors], inputs: Tensors, options: Any) -> Plan:
        root = validate_root(options.rootRank, self._size)
        input = get_single_element(inputs, "input tensor list")
        outputs = get_root_list(output_lists, "output", self._rank == root, self._size)
        validate_tensors(outputs, input, "the outputs")
        out, epilogue = allocate_output_buffer(outputs, input.dtype, self.device)
        return [self._plan_root_gather(input, root, count_elements(outputs), out, epilogue)]

    def plan_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Plan:
        root = validate_root(options.rootRank, self._size)
        if self._rank != root:
            return self.plan_gather([], [input], options)
        validate_tensors([output], input, "the outputs")
        validate_element_count(output, self._size * input.numel(), "the output")
        counts = [input.numel()] * self._size
        return [self._plan_root_gather(input, root, counts, *get_output_buffer(output, self.device))]

    def plan_scatter(self, outputs: Tensors, input_lists: list[Tensors], options: Any) -> Plan:
        root = validate_root(options.rootRank, self._size)
        output = get_single_element(outputs, "output tensor list")
        inputs = get_root_list(input_lists, "input", self._rank == root, self._size)
        validate_tensors(inputs, output, "the inputs")
        x = pack_inputs(inputs, output.dtype, self.device)
        counts = count_elements(inputs) or [0] * self._size, self._get_root_counts(root, output.numel())
        return [self._plan_exchange(x, *counts, *get_output_buffer(output, self.device))]

    def _plan_reduction(
        self, x: Tensor, op: str, counts: list[int] | None, out: Tensor, epilogue: Epilogue | None
    ) -> Step:
        """An `all_reduce`, or with `counts` a `reduce_scatter_v`."""
        if op in BITWISE_OPS:
            epilogue = epilogue or create_unpacker([out])
            return plan_bitwise_reduction(self.transport, x, op, counts, self._rank, epilogue)
        if counts is None:
            return Step(self.transport.all_reduce, (x, op), out, epilogue)
        return Step(self.transport.reduce_scatter_v, (x, counts, op), out, epilogue)

    def _plan_root_gather(
        self, input: Tensor, root: int, recv_counts: list[int], out: Tensor, epilogue: Epilogue | None
    ) -> Step:
        x, send_counts = get_input_buffer(input, self.device), self._get_root_counts(root, input.numel())
        return self._plan_exchange(x, send_counts, recv_counts or [0] * self._size, out, epilogue)

    def _plan_exchange(
        self,
        x: Tensor,
        send_counts: list[int],
        recv_counts: list[int],
        out: Tensor,
        epilogue: Epilogue | None,
    ) -> Step:
        if send_counts[self._rank] != recv_counts[self._rank]:
            raise ValueError(
                f"invalid tensor size: rank {self._rank} sends itself {send_counts[self._rank]} elements, "
                f"but expects {recv_counts[self._rank]}"
            )
        return Step(self.transport.all_to_all_v, (x, send_counts, recv_counts), out, epilogue)

    def _get_packed_input(self, inputs: Tensors) -> Tensor:
        if len(inputs) == 1:
            return get_input_buffer(inputs[0], self.device)
        return pack_inputs(inputs, inputs[0].dtype, self.device)

    def _get_root_counts(self, root: int, count: int) -> list[int]:
        return [count if rank == root else 0 for rank in range(self._size)]


def _zip_tensors[Output](outputs: Sequence[Output], inputs: Tensors) -> list[tuple[Output, Tensor]]:
    validate_not_empty(inputs, "input tensor list")
    if len(outputs) != len(inputs):
        raise ValueError(
            "the call requires input/output tensor lists to have the same length, "
            f"but has {len(inputs)} inputs and {len(outputs)} outputs"
        )
    return list(zip(outputs, inputs, strict=True))
