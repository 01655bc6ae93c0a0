"""The exchanges along a routing: rows toward the experts, and sums back toward the tokens.

The rows of NPU tensors stay on the device. Their messages have rows of width 0, and the rows follow in a
second exchange once the descriptors have been compared.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._communicator.dtypes import resolve_dtype
from ..._communicator.npu_tensors import is_npu_tensor
from ..._communicator.tensors import is_tensor, validate_tensor
from ..._native.moe import TokenRouting
from .descriptor_exchange import Call, Messages, encode_descriptor, run_call
from .operands import (
    Array,
    as_contiguous_array,
    select_wrapper,
    to_tensor,
    validate_float_type,
)
from .transport import Transport

if TYPE_CHECKING:
    from .device_rows import DeviceRouting

type _Format = tuple[np.dtype[Any], tuple[int, ...]]  # The dtype, and the shape of one row.
type ReceivedTokens = tuple[Any, Any, Any, Any]  # tokens, tokens_per_expert, weights, scales


class Routing:
    """Where the tokens of one dispatch go. It holds no tensor, so autograd nodes may refer to it."""

    __slots__ = ("_device_routing", "alignment", "layout", "native", "properties", "transport")

    def __init__(
        self, transport: Transport, expert_ids: Array, num_experts: int, layout: str, alignment: int
    ) -> None:
        self.native = TokenRouting(
            expert_ids, num_experts, transport.rank, transport.size, layout == "flat", alignment
        )
        self.transport, self.layout, self.alignment = transport, layout, alignment
        self.properties = num_experts, layout, expert_ids.shape[1]
        self._device_routing: DeviceRouting | None = None

    @contextlib.contextmanager
    def use_device(self, device: Any) -> Iterator[DeviceRouting]:
        """Covers device work after the descriptor exchange, in which a failure would block the peers."""
        try:
            if self._device_routing is None:
                from .device_rows import DeviceRouting

                self._device_routing = DeviceRouting(self.native, self.transport, device)
            yield self._device_routing
        except BaseException as error:
            self.transport.abort(error)
            raise


class TokenCall(Call[ReceivedTokens]):
    """Copies each row of `x`, with its weights and scales, to the rows of its experts."""

    def __init__(self, operation: str, routing: Routing, x: Any, weights: Any = None, scales: Any = None):
        self.operation, self.routing = operation, routing
        self.x, self.weights, self.scales = x, weights, scales

    def pack(self) -> Messages:
        rows, row_format, on_npu = _read_rows("x", self.x)
        weights = scales = weights_dtype = scale_format = None
        if self.weights is not None:
            weights = as_contiguous_array("weights", self.weights)
            weights_dtype = weights.dtype
            if weights.ndim != 2:
                raise ValueError(f"weights must have the shape of expert_ids, not {list(weights.shape)}")
        if self.scales is not None:
            scales = as_contiguous_array("scales", self.scales)
            scale_format = scales.dtype, scales.shape[1:]
            if scales.ndim not in (1, 2):
                raise ValueError(
                    f"scales must have the shape [tokens] or [tokens, G], not {list(scales.shape)}"
                )
        descriptor = _describe_tokens(
            self.operation, self.routing.properties, row_format, weights_dtype, scale_format, on_npu
        )
        self.communicates_in_unpack = on_npu
        self._operands = descriptor, rows, weights, scales
        return self.routing.native.pack_tokens(*self._operands)

    def unpack(self, received: Array) -> ReceivedTokens | None:
        results = self.routing.native.unpack_tokens(received, *self._operands)
        if results is None:
            return None
        rows, counts, weights, scales = results
        wrap = select_wrapper(self.x)
        if self.communicates_in_unpack:
            with self.routing.use_device(self.x.device) as device_routing:
                tokens = device_routing.send_tokens(self.x)
        else:
            tokens = wrap(rows)
        return (
            tokens,
            wrap(counts),
            None if weights is None else wrap(weights),
            None if scales is None else wrap(scales),
        )


class GradientCall(Call[tuple[Any, Any]]):
    """The backward pass of a combine: the gradients of its rows and, if `rows` is given, of its weights."""

    operation = "the backward pass of combine"

    def __init__(self, routing: Routing, dy: Any, weights: Any, rows: Any) -> None:
        self._routing, self._dy, self._weights, self._rows = routing, dy, weights, rows
        self._tokens = TokenCall(self.operation, routing, dy)

    def pack(self) -> Messages:
        return self._tokens.pack()

    def unpack(self, received: Array) -> tuple[Any, Any] | None:
        native, weights, rows = self._routing.native, self._weights, self._rows
        if weights is None:
            tokens = self._tokens.unpack(received)
            return tokens and (tokens[0], None)
        descriptor, dy, _, _ = self._tokens._operands
        if self._tokens.communicates_in_unpack:
            if native.unpack_tokens(received, descriptor, dy, None, None) is None:
                return None
            with self._routing.use_device(self._dy.device) as device_routing:
                return device_routing.send_gradients(self._dy, weights, rows)
        gradients = native.unpack_gradients(
            received,
            descriptor,
            dy,
            as_contiguous_array("weights", weights),
            None if rows is None else as_contiguous_array("expert_output", rows),
        )
        if gradients is None:
            return None
        return to_tensor(gradients[0]), None if gradients[1] is None else select_wrapper(weights)(
            gradients[1]
        )


class SumCall(Call[tuple[Any, Any]]):
    """Sums the rows of each token, and returns `values`, which are laid out like received weights.

    Attributes:
        out_array: An array that receives the sums of host rows, or None to allocate one.
    """

    out_array: Array | None = None

    def __init__(self, operation: str, routing: Routing, rows: Any, weights: Any = None, values: Any = None):
        self.operation, self.routing = operation, routing
        self.rows, self.weights, self.values = rows, weights, values

    def pack(self) -> Messages:
        rows, self.row_format, on_npu = _read_rows("expert_output", self.rows)
        self.host_rows = rows
        weights = None if self.weights is None or on_npu else as_contiguous_array("weights", self.weights)
        values = None if self.values is None else as_contiguous_array("values", self.values)
        descriptor = _describe_sums(
            self.operation,
            self.routing.properties,
            self.row_format,
            self.weights is not None,
            None if values is None else values.dtype,
            on_npu,
        )
        self.communicates_in_unpack = on_npu
        self._operands = descriptor, rows, weights, values
        return self.routing.native.pack_sums(*self._operands)

    def unpack(self, received: Array) -> tuple[Any, Any] | None:
        results = self.routing.native.unpack_sums(received, *self._operands, self.out_array)
        if results is None:
            return None
        values = None if results[1] is None else select_wrapper(self.values)(results[1])
        if not self.communicates_in_unpack:
            return select_wrapper(self.rows)(results[0]), values
        weights = self.weights if self.weights is None or is_tensor(self.weights) else to_tensor(self.weights)
        with self.routing.use_device(self.rows.device) as device_routing:
            return device_routing.return_sums(self.rows, weights), values


def run_dispatch_backward(routing: Routing, row_gradients: Any, weight_gradients: Any) -> tuple[Any, Any]:
    """Maps the gradients of the received rows and weights to those of the dispatched ones."""
    call = SumCall("the backward pass of dispatch", routing, row_gradients, values=weight_gradients)
    return run_call(routing.transport, call)


def _read_rows(name: str, operand: Any) -> tuple[Array, _Format, bool]:
    """Returns the rows that travel in messages, the format of `operand`, and whether it is on an NPU."""
    on_npu = not getattr(operand, "is_cpu", True) and is_npu_tensor(operand)
    rows = operand if on_npu else as_contiguous_array(name, operand)
    if rows.ndim != 2:
        raise ValueError(f"{name} must have the shape [rows, width], not {list(rows.shape)}")
    if not on_npu:
        return rows, (rows.dtype, rows.shape[1:]), False
    validate_tensor(operand, name, "npu")
    return np.empty((len(rows), 0), np.float32), (resolve_dtype(rows.dtype), tuple(rows.shape[1:])), True


@functools.lru_cache(maxsize=256)
def _describe_tokens(
    operation: str,
    properties: tuple[int, str, int],
    rows: _Format,
    weights_dtype: np.dtype[Any] | None,
    scales: _Format | None,
    on_npu: bool,
) -> bytes:
    for name, row_format in (("x", rows), ("scales", scales)):
        if row_format and row_format[0].kind not in "biuf" and row_format[0].type.__module__ != "ml_dtypes":
            raise TypeError(f"{name} must have an integer or floating-point dtype, not {row_format[0]}")
    if weights_dtype is not None:
        validate_float_type("weights", weights_dtype)
    scale_text = scales and f"{scales[0]}[{', '.join(map(str, ('T', *scales[1])))}]"
    return _describe_rows(operation, properties, rows, on_npu, weights=weights_dtype, scales=scale_text)


@functools.lru_cache(maxsize=256)
def _describe_sums(
    operation: str,
    properties: tuple[int, str, int],
    rows: _Format,
    weighted: bool,
    values_dtype: np.dtype[Any] | None,
    on_npu: bool,
) -> bytes:
    validate_float_type("expert_output", rows[0])
    return _describe_rows(operation, properties, rows, on_npu, weighted=weighted, weights=values_dtype)


def _describe_rows(
    operation: str, properties: tuple[int, str, int], rows: _Format, on_npu: bool, **fields: object
) -> bytes:
    num_experts, layout, top_k = properties
    return encode_descriptor(
        operation,
        num_experts=num_experts,
        layout=layout,
        top_k=top_k,
        width=rows[1][0],
        dtype=rows[0],
        device="npu" if on_npu else "cpu",
        **fields,
    )
