"""Gradients of the collectives. It is imported when a call first involves autograd.

The loss is the sum of the ranks' losses, so the backward pass of a collective is another collective, which
every rank must run. The forward call runs outside autograd, and its result is then attached to the graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import MismatchError, UnsupportedError
from .npu_tensors import is_npu_capturing

type Fields = dict[str, Any]

_NONLINEAR_OPS = ("prod", "max", "min")


class _Communicator(Protocol):
    rank: int
    size: int

    def __getattr__(self, collective: str) -> Callable[..., Any]: ...


@dataclass
class _ForwardCall:
    """What the backward pass needs to know of a call. `fields` has its op, root, counts and displacements."""

    comm: _Communicator
    operation: str
    index: int
    shape: torch.Size
    fields: Fields = field(default_factory=dict)
    was_input_modified: bool = False


def prepare_gradient(
    comm: _Communicator, operation: str, index: int, x: Any, out: Any, fields: Fields, mode: str
) -> Callable[[Tensor, Fields], Tensor] | None:
    """Rejects a call that has no correct gradient, before it starts.

    Args:
        comm: The communicator.
        operation: Name of the collective.
        index: Position of the call among those of `comm`, the same on every rank.
        x: The input, if it is a tensor.
        out: The `out` argument, or None.
        fields: The arguments that are known before the call.
        mode: "blocking", "async" or "captured".

    Returns:
        A function that takes the result and the final fields, and returns the differentiable result; or None
        if there is nothing to attach.
    """
    tensors = [operand for operand in (x, out) if isinstance(operand, Tensor)]
    tangents = [forward_ad.unpack_dual(tensor).tangent for tensor in tensors]  # type: ignore[no-untyped-call]
    if any(tangent is not None for tangent in tangents):
        raise ValueError("x or out is a dual tensor, but collectives support only reverse-mode autograd")
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
        return None
    if out is not None:
        raise ValueError(
            "out= does not support autograd, but x or out requires grad: omit out= to get a differentiable "
            "result, or make the call under torch.no_grad()"
        )
    if operation == "broadcast" and isinstance(x, torch.nn.Parameter):
        return None  # This synchronizes a model's state. The parameter stays a leaf.
    if mode == "captured":
        raise UnsupportedError(
            "a graph cannot capture a call whose x requires grad: capture it under torch.no_grad()"
        )
    if x.is_complex() and fields.get("op") in ("max", "min"):
        raise ValueError(f"op={fields['op']!r} has no gradient for x of dtype {x.dtype}")

    call = _ForwardCall(comm, operation, index, x.shape, fields)
    if operation == "broadcast":
        if x.is_leaf or (x._base is not None and x._base.is_leaf):
            raise ValueError(
                "x is a leaf tensor that requires grad, or a view of one, and broadcast overwrites it: pass "
                "x.clone() to get a gradient, or make the call under torch.no_grad()"
            )
        _Collective.apply(x, call, None)
        return None

    version = _get_version(x)

    def attach_result(result: Tensor, final_fields: Fields) -> Tensor:
        call.fields, call.was_input_modified = final_fields, mode == "async" and _get_version(x) != version
        with torch.inference_mode(False), torch.enable_grad():  # `wait` may run in another mode.
            return _Collective.apply(x, call, [result])  # type: ignore[no-any-return]

    return attach_result


def _get_version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _materialize_gradient(grad: Tensor) -> Tensor:
    """Autograd may pass a sparse tensor, or zeros that have no memory. Other ranks may have dense ones."""
    if grad.layout == torch.strided and not grad._is_zerotensor():
        return grad
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device) + grad


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _ForwardCall, result: list[Tensor] | None) -> Tensor:
        """`result` is a list so that autograd does not take it for an input. None means `x`, in place."""
        ctx.call = call
        if result is None:
            ctx.mark_dirty(x)
            return x
        if call.fields.get("op") in _NONLINEAR_OPS:
            ctx.save_for_backward(x)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        call: _ForwardCall = ctx.call
        if call.was_input_modified:
            raise RuntimeError(f"x of an asynchronous {call.operation} was modified in place before wait()")
        saved = ctx.saved_tensors
        if not is_npu_capturing():  # The comparison needs the host.
            _validate_same_call(call)
        x_grad = _apply_adjoint(call, _materialize_gradient(grad)).reshape(call.shape)
        if saved:
            x_grad = x_grad * _differentiate_reduction(call, saved[0]).conj()
        return x_grad, None, None


def _validate_same_call(call: _ForwardCall) -> None:
    """Autograd orders each rank's nodes on its own, and two backward calls of equal shape would match."""
    indices = call.comm.all_gather(np.array([call.index])).tolist()
    for rank, index in enumerate(indices):
        if index != call.index:
            raise MismatchError(
                f"rank {call.comm.rank} is in the backward pass of {call.operation} (call {call.index}), but "
                f"rank {rank} is in that of call {index}. Every rank must differentiate the same results, "
                "and wait for asynchronous ones in the same order."
            )


def _apply_adjoint(call: _ForwardCall, grad: Tensor) -> Any:
    """Applies the transpose of the call's linear map, taking a nonlinear reduction for a sum."""
    comm, fields = call.comm, call.fields
    is_average = fields.get("op") == "avg"
    match call.operation:
        case "all_reduce":
            return comm.all_reduce(grad, "avg" if is_average else "sum")
        case "reduce_scatter":
            return comm.all_gather(grad / comm.size if is_average else grad)
        case "reduce_scatter_v":
            return comm.all_gather_v(grad / comm.size if is_average else grad, fields["send_counts"])
        case "all_gather":
            return comm.reduce_scatter(grad)
        case "all_gather_v":
            return comm.reduce_scatter_v(grad, fields["recv_counts"])
        case "all_to_all":
            return comm.all_to_all(grad)
        case "broadcast":
            counts = [int(rank == fields["root"]) for rank in range(comm.size)]
            # The sum has one row on the root and none elsewhere, where x does not affect the result.
            return comm.reduce_scatter_v(grad.unsqueeze(0), counts).sum(0)
        case _:
            return _return_rows(call, grad)


def _return_rows(call: _ForwardCall, grad: Tensor) -> Tensor:
    """Returns the gradients of an uneven exchange. A row of x may have been sent any number of times."""
    counts, displs = call.fields["send_counts"], call.fields["send_displs"]
    rows: Tensor = call.comm.all_to_all_v(
        grad, call.fields["recv_counts"], counts, send_displs=call.fields["recv_displs"]
    )
    row_count = call.shape[0] if call.shape else 1
    if len(rows) == row_count and displs == np.cumsum([0, *counts[:-1]]).tolist():
        return rows
    indices = np.concatenate([np.arange(count) + first for first, count in zip(displs, counts, strict=True)])
    zeros = rows.new_zeros((row_count, *rows.shape[1:]))
    return zeros.index_add(0, torch.from_numpy(indices).to(rows.device), rows)


def _differentiate_reduction(call: _ForwardCall, x: Tensor) -> Tensor:
    """Returns the derivative of prod, max or min by this rank's `x`. Tied ranks share it equally."""
    op, rank = call.fields["op"], call.comm.rank
    inputs: Tensor = call.comm.all_gather((x if op == "prod" else x.detach()).unsqueeze(0))
    if op == "prod":
        return inputs[:rank].prod(0) * inputs[rank + 1 :].prod(0)
    is_extreme = (inputs == (inputs.amax(0) if op == "max" else inputs.amin(0))).to(x.dtype)
    return is_extreme[rank] / is_extreme.sum(0)
