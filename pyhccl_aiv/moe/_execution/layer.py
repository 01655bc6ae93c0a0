"""An expert-parallel MoE-FFN layer: the routing around the forward and backward schedules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._native.moe import Permutation
from .._dispatch.descriptor_exchange import AllGatherCall, encode_descriptor, run_call
from .._dispatch.operands import Array, as_array
from .._dispatch.transport import Transport, create_transport
from .._graphs.tasks import encode_clamp_limit
from .._records import Integers
from .._routing import convert_expert_ids
from .._schedules.schedule import Schedule
from .executor import Executor
from .matmul import convert_matrix, select_product_type
from .operands import as_float_array, flatten_tokens, validate_expert_weights
from .passes import LayerConfig, create_custom_executor, get_standard_executor, map_to_slots
from .steps import Launch
from .tables import Tables


class Gradients(NamedTuple):
    """The gradients of a layer's operands, each with the shape and dtype of its operand.

    Attributes:
        x: The gradient of the tokens.
        weights: The gradient of the routing weights, 0 where the id is -1.
        w_up: The gradient of this rank's `w_up`, summed over the tokens of all ranks.
        w_down: The same for `w_down`.
    """

    x: Array
    weights: Array
    w_up: Array
    w_down: Array


class Saved(NamedTuple):
    """The arrays that a forward pass keeps for its backward pass."""

    w_up: Array
    w_down: Array
    weights: Array
    x: Array  # As received.
    u: Array
    a: Array
    returned_y: Array


class LayerRouting(NamedTuple):
    """The rest of what a forward pass keeps."""

    sequence_number: int
    max_tokens: int  # The largest of any rank, like max_top_k.
    max_top_k: int
    tables: Tables
    permutation: Permutation
    x_shape: tuple[int, ...]
    weights_shape: tuple[int, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Backward:
    """The backward pass of one `ExpertLayer.vjp`. It may be called any number of times."""

    layer: ExpertLayer
    routing: LayerRouting
    saved: Saved

    def __call__(self, dy: Any) -> Gradients:
        """Runs the backward pass. All ranks must run the same passes in the same order.

        Args:
            dy: The gradient of the layer's output, with its shape. It is rounded to the dtype of `x`.

        Returns:
            The gradients of all operands.

        Raises:
            ValueError: On every rank, if a `dy` has the wrong shape or the ranks run different passes.
        """
        return self.layer._run_backward(self.routing, self.saved, dy)


class ExpertLayer:
    """This rank's L SwiGLU experts. Expert g is local expert `g % L` of rank `g // L`.

    An expert computes `(silu(gate) * up) @ w_down`, where `[gate | up] = x @ w_up`. Values are float32,
    float64, float16 or bfloat16, in any mix.

    Args:
        comm: A `Communicator`, or a `torch.distributed` process group of any backend.
        w_up: Array or CPU tensor of shape [L, H, 2I]. The weights are not copied: update them in place, or
            assign others of the same shape to the attributes `w_up` and `w_down`.
        w_down: Array or CPU tensor of shape [L, I, H].
        clamp_limit: Clamps the gate from above and up from both sides. A value equal to the limit keeps its
            gradient.
        schedules: The forward schedules of all ranks, or a `Plan`, to run instead of the standard ones.
        backward_schedules: The same for the backward pass.

    Raises:
        TypeError: If `comm` is not a group, or a weight has an unsupported dtype.
        ValueError: If the shapes are inconsistent, or the schedules were planned for another layer.
        ScheduleError: If the schedules deadlock or are malformed.
    """

    def __init__(
        self,
        comm: Any,
        w_up: Any,
        w_down: Any,
        *,
        clamp_limit: float | None = None,
        schedules: Iterable[Schedule] | None = None,
        backward_schedules: Iterable[Schedule] | None = None,
    ) -> None:
        self._transport = transport = create_transport(comm)
        self.w_up, self.w_down = w_up, w_down
        self._shape = local_experts, inner, hidden = validate_expert_weights(w_up, w_down)[1].shape
        self.num_experts = local_experts * transport.size
        self._clamp_bits = encode_clamp_limit(clamp_limit)
        self._layer_id = 0  # The sequence number of its first pass, which all ranks know.
        self._config = LayerConfig(transport.rank, transport.size, local_experts, hidden, inner, clamp_limit)
        self._custom_executors = {
            backward: create_custom_executor(self._config, custom, backward)
            for backward, custom in ((False, schedules), (True, backward_schedules))
            if custom is not None
        }

    def __call__(self, x: Any, expert_ids: Any, weights: Any) -> Array:
        """Returns the output of `vjp` alone."""
        return self.vjp(x, expert_ids, weights)[0]

    def vjp(self, x: Any, expert_ids: Any, weights: Any) -> tuple[Array, Backward]:
        """Runs the forward pass. Every rank must call it.

        Args:
            x: Tokens of shape [T, H] or [..., H]. T may differ by rank and by call, and may be 0.
            expert_ids: Global expert ids, integers of shape [T, K] or [..., K]. -1 selects no expert.
            weights: Routing weights with the shape of `expert_ids`. They are not normalized.

        Returns:
            For each token the weighted sum of its experts' outputs, with the shape and dtype of `x`; and the
            function that maps the gradient of that output to `Gradients`.

        Raises:
            TypeError: If an argument has the wrong type or dtype. The other ranks raise `ValueError`.
            ValueError: On every rank, if an id is out of range or repeated, a shape is wrong, or the ranks
                differ in sizes, `clamp_limit`, the dtype of `x` or the layer that they run.
        """

        def validate() -> tuple[bytes, Integers, tuple[Any, ...]]:
            w_up, w_down = self._validate_weights()
            x_array, weight_array = as_float_array("x", x), as_float_array("weights", weights)
            ids = as_array("expert_ids", expert_ids)
            tokens, ids, factors = flatten_tokens(x_array, ids, weight_array, w_up.shape[1])
            permutation = Permutation(convert_expert_ids(ids), self.num_experts)
            descriptor = _describe_forward(self._layer_id, self._shape, self._clamp_bits, tokens.dtype)
            counts = np.concatenate([ids.shape, permutation.get_group_sizes()])
            return descriptor, counts, (w_up, w_down, tokens, factors, permutation, x_array, weight_array)

        sequence_number, counts, operands = self._exchange_descriptors("ExpertLayer", 0, validate)
        w_up, w_down, tokens, factors, permutation, x_array, weight_array = operands
        self._layer_id = self._layer_id or sequence_number
        max_tokens, max_top_k = counts[:, :2].max(axis=0).tolist()
        tables = Tables(counts[:, 2:], self._transport.rank)
        routing = LayerRouting(
            sequence_number, max_tokens, max_top_k, tables, permutation, x_array.shape, weight_array.shape
        )

        with self._start_pass(routing, backward=False) as run:
            _, inner, hidden = self._shape
            dtype, inner_dtype = tokens.dtype, select_product_type(tokens, w_up, w_down)
            factors = factors.copy()  # The caller may reuse its array before the backward pass.
            sent, returned = run.allocate_sent(hidden, dtype), run.allocate_returned(hidden, dtype)
            received, y = run.allocate_received(hidden, dtype), run.allocate_received(hidden, dtype)
            u, a = run.allocate_received(2 * inner, inner_dtype), run.allocate_received(inner, inner_dtype)
            permutation.permute(np.ascontiguousarray(tokens), sent, None)
            run(sent_x=sent, x=received, w_up=w_up, u=u, a=a, w_down=w_down, y=y, returned_y=returned)
            out = run.allocate_like(tokens)
            permutation.unpermute(returned, out, factors)
        saved = Saved(w_up, w_down, factors, received, u, a, returned)
        return out.reshape(routing.x_shape), Backward(self, routing, saved)

    def _run_backward(self, routing: LayerRouting, saved: Saved, dy: Any) -> Gradients:
        def validate() -> tuple[bytes, Integers, Array]:
            array = as_float_array("dy", dy)
            if array.shape != routing.x_shape:
                raise ValueError(
                    f"dy must have the shape of y, {list(routing.x_shape)}, not {list(array.shape)}"
                )
            return _describe_backward(), np.empty(0, np.int64), array

        gradient = self._exchange_descriptors(_BACKWARD, routing.sequence_number, validate)[2]

        with self._start_pass(routing, backward=True) as run:
            _, inner, hidden = self._shape
            dtype, inner_dtype, permutation = saved.x.dtype, saved.u.dtype, routing.permutation
            gradient = np.ascontiguousarray(convert_matrix(gradient.reshape(-1, hidden), dtype))
            sent, returned = run.allocate_sent(hidden, dtype), run.allocate_returned(hidden, dtype)
            dw_up, dw_down = run.allocate_like(saved.w_up), run.allocate_like(saved.w_down)
            permutation.permute(gradient, sent, saved.weights)
            run(
                sent_dy=sent,
                dy=run.allocate_received(hidden, dtype),
                w_down=saved.w_down,
                da=run.allocate_received(inner, inner_dtype),
                a=saved.a,
                dw_down=dw_down,
                u=saved.u,
                du=run.allocate_received(2 * inner, inner_dtype),
                w_up=saved.w_up,
                dx=run.allocate_received(hidden, dtype),
                x=saved.x,
                dw_up=dw_up,
                returned_dx=returned,
            )
            dx, dweights = run.allocate_like(gradient), run.allocate_like(saved.weights)
            permutation.unpermute(returned, dx, None)
            permutation.compute_dot_products(saved.returned_y, gradient, dweights)
        return Gradients(dx.reshape(routing.x_shape), dweights.reshape(routing.weights_shape), dw_up, dw_down)

    def _exchange_descriptors[Operands](
        self, operation: str, forward_pass: int, validate: Callable[[], tuple[bytes, Integers, Operands]]
    ) -> tuple[int, Integers, Operands]:
        call = AllGatherCall(operation, "forward_pass", forward_pass, self._transport.size, validate)
        return run_call(self._transport, call)

    def _validate_weights(self) -> tuple[Array, Array]:
        w_up, w_down = validate_expert_weights(self.w_up, self.w_down)
        if w_down.shape != self._shape:
            raise ValueError(f"w_down had the shape {list(self._shape)}, and now has {list(w_down.shape)}")
        return w_up, w_down

    @contextlib.contextmanager
    def _start_pass(self, routing: LayerRouting, backward: bool) -> Iterator[_Pass]:
        """Covers the work after the descriptor exchange, where one rank's failure would block the others."""
        custom = self._custom_executors.get(backward)
        if custom:
            custom._validate_coverage(routing.tables)
        try:
            executor = custom or get_standard_executor(
                self._config, routing.max_tokens, routing.max_top_k, backward
            )
            with np.errstate(all="ignore"):
                yield _Pass(self._transport, executor, routing.tables, backward, poisons=custom is not None)
        except BaseException as error:
            self._transport.abort(error)
            raise


class _Pass(NamedTuple):
    """Allocates the tensors of one run of a schedule, and runs it when called with them."""

    transport: Transport
    executor: Executor
    tables: Tables
    backward: bool
    poisons: bool  # Reused memory could hide that a custom schedule skips a row or reads it early.

    def __call__(self, **tensors: Array) -> None:
        self.executor._launch(Launch(self.transport, self.tables, map_to_slots(tensors, self.backward)))

    def allocate_sent(self, width: int, dtype: np.dtype[Any]) -> Array:
        return self.transport.allocate((self.tables.sent_rows, width), dtype)

    def allocate_received(self, width: int, dtype: np.dtype[Any]) -> Array:
        return self._poison(self.transport.allocate((self.tables.received_rows, width), dtype))

    def allocate_returned(self, width: int, dtype: np.dtype[Any]) -> Array:
        return self._poison(self.allocate_sent(width, dtype))

    def allocate_like(self, array: Array) -> Array:
        return self._poison(self.transport.buffer_cache.allocate(array.dtype, array.shape))

    def _poison(self, array: Array) -> Array:
        if self.poisons:
            array.fill(np.nan)
        return array


_BACKWARD = "the backward pass of ExpertLayer"


@functools.lru_cache(maxsize=1024)
def _describe_forward(layer_id: int, shape: tuple[int, ...], clamp_bits: int, dtype: np.dtype[Any]) -> bytes:
    return encode_descriptor(
        "ExpertLayer",
        layer=f"(first used in call {layer_id})" if layer_id else "(not used before)",
        dtype=dtype,
        local_experts=shape[0],
        hidden_size=shape[2],
        intermediate_size=shape[1],
        clamp_limit=np.uint32(clamp_bits).view(np.float32) if clamp_bits else None,
    )


@functools.cache
def _describe_backward() -> bytes:
    return encode_descriptor(_BACKWARD)
