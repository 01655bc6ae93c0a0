"""`TokenDispatcher`: the public calls, their argument checks, and their connection to autograd."""

from __future__ import annotations

import functools
import sys
from typing import Any, Literal, NoReturn, Self, overload

import numpy as np

from ..._communicator.dtypes import resolve_dtype
from ..._communicator.npu_tensors import is_npu_tensor
from ..._communicator.tensors import get_autograd_api, is_tensor, validate_no_overlap
from ..._core.validation import MAX_INT32, validate_integer
from .._routing import convert_expert_ids
from .calls import Routing, SumCall, TokenCall, run_dispatch_backward
from .descriptor_exchange import Call, Messages, run_call, start_call
from .operands import Array, as_array, as_contiguous_array, select_wrapper
from .results import DispatchHandle, DispatchResult
from .transport import Transport, create_transport
from .work import DispatchWork

type RowLayout = Literal["expert_major", "flat"]

_get_autograd_api = functools.cache(get_autograd_api)


class TokenDispatcher:
    """Sends tokens to their experts, and brings the weighted results back.

    Expert g is local expert `g % L` of rank `g // L`, where each rank has L experts. Every rank must make
    the same calls in the same order, backward passes included. Operands are NumPy arrays, CPU tensors or NPU
    tensors. The constructor does not communicate.

    Args:
        comm: A `Communicator`, or a `torch.distributed` process group of any backend.
        num_experts: Number of experts over all ranks, a multiple of the number of ranks.

    Attributes:
        rank: This rank.
        size: The number of ranks.
        num_experts: The number of experts over all ranks.
        local_experts: The range of global ids of this rank's experts.

    Raises:
        TypeError: If `comm` is not a group, or `num_experts` is not an integer.
        ValueError: If `num_experts` is not a positive multiple of the number of ranks.
    """

    def __init__(self, comm: Any, num_experts: int) -> None:
        self._transport = transport = create_transport(comm)
        self.rank, self.size = transport.rank, transport.size
        self.num_experts = validate_integer("num_experts", num_experts, 1, MAX_INT32)
        local_count, remainder = divmod(self.num_experts, self.size)
        if remainder:
            raise ValueError(f"num_experts ({num_experts}) must be a multiple of the {self.size} ranks")
        self.local_experts = range(self.rank * local_count, (self.rank + 1) * local_count)

    @overload
    def dispatch(
        self,
        x: Any,
        expert_ids: Any = None,
        weights: Any = None,
        *,
        layout: RowLayout | None = None,
        alignment: int | None = None,
        scales: Any = None,
        handle: DispatchHandle | None = None,
        async_op: Literal[False] = False,
    ) -> DispatchResult: ...

    @overload
    def dispatch(
        self,
        x: Any,
        expert_ids: Any = None,
        weights: Any = None,
        *,
        layout: RowLayout | None = None,
        alignment: int | None = None,
        scales: Any = None,
        handle: DispatchHandle | None = None,
        async_op: Literal[True],
    ) -> DispatchWork[DispatchResult]: ...

    def dispatch(
        self,
        x: Any,
        expert_ids: Any = None,
        weights: Any = None,
        *,
        layout: RowLayout | None = None,
        alignment: int | None = None,
        scales: Any = None,
        handle: DispatchHandle | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sends each token once to every rank that has one of its experts. No token is dropped.

        With tensors, the call is differentiable in `x`, `weights` and `scales`.

        Args:
            x: Tokens of shape [T, H], of any integer or floating-point dtype, fp8 included. T may differ by
                rank and by call, and may be 0.
            expert_ids: Global expert ids, integers of shape [T, K], distinct within a token. -1 selects no
                expert. Omit it if `handle` is given.
            weights: Routing weights of shape [T, K], which `combine` applies. With `handle`, they replace the
                handle's weights in the result.
            layout: `"expert_major"`, the default, gives one row for each pair of token and local expert,
                ordered by local expert, source rank and token index. `"flat"` gives one row for each token
                that has an expert on this rank, ordered by source rank and token index.
            alignment: Pads the rows of each expert with zeros to a multiple of this. Expert-major only; the
                default is 1.
            scales: Quantization scales of shape [T] or [T, G], which travel with the rows of `x`.
            handle: The handle of an earlier dispatch, whose routing, layout and alignment are reused.
            async_op: Whether to return a `DispatchWork` instead of waiting.

        Returns:
            A `DispatchResult`, or a `DispatchWork` that yields it.

        Raises:
            TypeError: If an argument has the wrong type or dtype. The other ranks raise `ValueError`.
            ValueError: On every rank, if an id is out of range or repeated, a shape is wrong, or the ranks
                differ in `num_experts`, K, width, a dtype, layout or handle. The group stays usable.
            HcclError: If the exchange fails.
        """
        arguments = self, x, expert_ids, weights, layout, alignment, scales, handle
        return _execute(self._transport, _DispatchCall, arguments, async_op)

    @overload
    def combine(
        self,
        expert_output: Any,
        handle: DispatchHandle,
        *,
        weighted: bool = True,
        out: Any = None,
        async_op: Literal[False] = False,
    ) -> Any: ...

    @overload
    def combine(
        self,
        expert_output: Any,
        handle: DispatchHandle,
        *,
        weighted: bool = True,
        out: Any = None,
        async_op: Literal[True],
    ) -> DispatchWork[Any]: ...

    def combine(
        self,
        expert_output: Any,
        handle: DispatchHandle,
        *,
        weighted: bool = True,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Returns the rows to the ranks of their tokens, and sums the rows of each token.

        Each expert rank adds a token's rows in top-k order and rounds to the dtype of `expert_output`. The
        token's rank adds those partial sums in rank order. 16-bit types accumulate in float32. So the bits of
        a result do not depend on the other tokens. With tensors, the call is differentiable in
        `expert_output` and in the weights of the dispatch.

        Args:
            expert_output: One row for each received row, [R, H'], in float32, float64, float16 or bfloat16.
                The width and dtype may differ from those of `x`. Padding rows are ignored.
            handle: The handle of the dispatch that delivered the rows.
            weighted: Whether to multiply each row by its weight. It has no effect if the dispatch had no
                weights, or in the flat layout, where the caller applies them.
            out: An array or tensor of shape [T, H'] and the dtype of `expert_output` that receives the
                result. Not supported if a gradient is required.
            async_op: Whether to return a `DispatchWork` instead of waiting.

        Returns:
            The sums, [T, H'], of the kind, device and dtype of `expert_output`, or a `DispatchWork` that
            yields them. A token with no expert gets zeros.

        Raises:
            TypeError: If an argument has the wrong type or dtype. The other ranks raise `ValueError`.
            ValueError: On every rank, if a shape is wrong, or the ranks differ in width, dtype, `weighted` or
                handle. The group stays usable.
            HcclError: If the exchange fails.
        """
        return _execute(self._transport, _CombineCall, (self, expert_output, handle, weighted, out), async_op)

    def _dispatch_backward(self, handle: DispatchHandle, tokens: Any, weights: Any) -> tuple[Any, Any]:
        """Maps the gradients of the received tokens and weights to those of `x` and `weights`."""
        return run_dispatch_backward(self._get_routing(handle), tokens, weights)

    def _get_routing(self, handle: object) -> Routing:
        if not isinstance(handle, DispatchHandle):
            raise TypeError(
                f"handle must be the .handle of a dispatch's result, not a {type(handle).__name__}"
            )
        if handle._routing.transport is not self._transport:
            raise ValueError("handle belongs to another TokenDispatcher")
        return handle._routing

    def __repr__(self) -> str:
        return f"<TokenDispatcher: {self.num_experts} experts, rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model shares its dispatcher, which has no state beyond the group."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TokenDispatcher belongs to its rank's process, and cannot be pickled")


class _DispatchCall(Call[DispatchResult]):
    operation = "dispatch"

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def pack(self) -> Messages:
        dispatcher, x, expert_ids, weights, layout, alignment, scales, handle = self._arguments
        if layout not in (None, "expert_major", "flat"):
            raise ValueError(f"layout must be 'expert_major' or 'flat', not {layout!r}")
        if alignment is not None:
            alignment = validate_integer("alignment", alignment, 1, MAX_INT32)
        if (expert_ids is None) == (handle is None):
            raise TypeError("exactly one of expert_ids and handle must be given")
        if handle is None:
            if layout == "flat" and alignment not in (None, 1):
                raise ValueError(f"alignment={alignment} needs layout='expert_major'")
            ids = convert_expert_ids(as_contiguous_array("expert_ids", expert_ids))
            routing = Routing(
                dispatcher._transport, ids, dispatcher.num_experts, layout or "expert_major", alignment or 1
            )
        else:
            routing = dispatcher._get_routing(handle)
            for name, value in (("layout", layout), ("alignment", alignment)):
                if value not in (None, getattr(routing, name)):
                    raise ValueError(f"{name} is {value!r}, but that of handle is {getattr(routing, name)!r}")
        self._handle: DispatchHandle | None = handle if weights is None else None
        self._is_differentiable = _requires_grad(x, weights, scales)
        self._tokens = TokenCall(self.operation, routing, x, weights, scales)
        messages = self._tokens.pack()
        self.communicates_in_unpack = self._tokens.communicates_in_unpack
        return messages

    def unpack(self, received: Array) -> DispatchResult | None:
        call = self._tokens
        if (results := call.unpack(received)) is None:
            return None
        routing, (tokens, tokens_per_expert, weights, scales) = call.routing, results
        if self._is_differentiable:
            tokens, weights, scales = _import_autograd().attach_dispatch_backward(
                routing, (tokens, weights, scales), call.x, call.weights, call.scales
            )
        is_flat = routing.layout == "flat"
        expert_ids = select_wrapper(call.x)(routing.native.get_local_expert_ids()) if is_flat else None
        handle = self._handle or DispatchHandle(routing, weights)
        return DispatchResult(tokens, tokens_per_expert, handle._weights, scales, expert_ids, handle)


class _CombineCall(Call[Any]):
    operation = "combine"

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def pack(self) -> Messages:
        dispatcher, rows, handle, weighted, self._out = self._arguments
        routing = dispatcher._get_routing(handle)
        weights = handle._weights if weighted and routing.layout != "flat" else None
        self._is_differentiable = _requires_grad(rows, weights, self._out)
        self._sums = call = SumCall(self.operation, routing, rows, weights)
        messages = call.pack()
        self.communicates_in_unpack = call.communicates_in_unpack
        if self._out is not None:
            call.out_array = self._validate_out()
        return messages

    def unpack(self, received: Array) -> Any:
        call, out = self._sums, self._out
        if (results := call.unpack(received)) is None:
            return None
        if self._is_differentiable:
            return _import_autograd().attach_combine_backward(
                call.routing, results[0], call.rows, call.weights
            )
        if out is None:
            return results[0]
        if call.out_array is None:
            (out.detach() if is_tensor(out) else out)[...] = results[0]
        elif is_tensor(out):
            sys.modules["torch"].autograd.graph.increment_version(out)
        return out

    def _validate_out(self) -> Array | None:
        """Returns a view of `out` if the sums can be written to it directly."""
        call, out = self._sums, self._out
        if self._is_differentiable:
            raise ValueError("out is not supported when a gradient is required")
        if not (is_tensor(out) if is_tensor(call.rows) else isinstance(out, np.ndarray)):
            raise TypeError(f"out must be of the same kind as expert_output, not a {type(out).__name__}")
        dtype, shape = call.row_format[0], (call.routing.native.get_token_count(), *call.row_format[1])
        if resolve_dtype(out.dtype) != dtype:
            raise TypeError(f"out must have the dtype of expert_output, {dtype}, not {out.dtype}")
        if tuple(out.shape) != shape:
            raise ValueError(f"out must have the shape {list(shape)}, not {list(out.shape)}")
        if call.communicates_in_unpack or is_npu_tensor(out) or (is_tensor(out) and out.is_neg()):
            return None
        array = as_array("out", out)
        if not array.flags.writeable and array.size:
            raise ValueError("out is read-only")
        validate_no_overlap("out", shape, array.strides, array.itemsize)
        is_direct = array.size and array.flags.c_contiguous and not np.may_share_memory(array, call.host_rows)
        return array if is_direct else None


def _execute(
    transport: Transport, call_type: type[_DispatchCall | _CombineCall], arguments: Any, async_op: bool
) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_compiling():
        # A graph break: the number of rows depends on the data. A decorator would import the compiler.
        return torch.compiler.disable(_execute_eagerly)(transport, call_type, arguments, async_op)
    return _execute_eagerly(transport, call_type, arguments, async_op)


def _execute_eagerly(
    transport: Transport, call_type: type[_DispatchCall | _CombineCall], arguments: Any, async_op: bool
) -> Any:
    call: Call[Any] = call_type(*arguments)
    return start_call(transport, call) if async_op else run_call(transport, call)


@functools.cache
def _import_autograd() -> Any:
    """An import statement would cost microseconds on every call."""
    from . import autograd

    return autograd


def _requires_grad(rows: Any, weights: Any, other: Any) -> bool:
    """Whether autograd must record a call whose results have the kind of `rows`."""
    if type(rows) is np.ndarray or not is_tensor(rows):
        return False
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and (
        rows.requires_grad
        or getattr(weights, "requires_grad", False)
        or getattr(other, "requires_grad", False)
    ):
        return True
    # Autograd rejects a forward-mode tangent, which would otherwise be dropped.
    _, forward_ad, level_name = _get_autograd_api()
    return forward_ad.get(level_name, 0) >= 0 and any(
        is_tensor(each) and torch.autograd.forward_ad.unpack_dual(each).tangent is not None
        for each in (rows, weights, other)
    )
