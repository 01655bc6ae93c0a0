"""Attaches the backward passes to results that dispatch and combine have computed. Imports PyTorch.

What a backward pass sends depends only on the descriptor of its forward call, never on which of a rank's
inputs require a gradient: a peer may need gradients that this rank does not.
"""

from typing import Any

import torch
from torch import Tensor

from .calls import GradientCall, Routing, run_dispatch_backward
from .descriptor_exchange import run_call
from .operands import to_tensor

type _Tensors = tuple[Tensor | None, ...]


def attach_dispatch_backward(routing: Routing, outputs: _Tensors, *inputs: Any) -> _Tensors:
    """`inputs` are x, weights and scales, and `outputs` their received forms."""
    attached: _Tensors = _apply_function(_Dispatch, routing, outputs, *inputs)
    return attached


def attach_combine_backward(routing: Routing, y: Tensor, expert_output: Tensor, weights: Any) -> Tensor:
    if weights is not None and not isinstance(weights, Tensor):
        weights = to_tensor(weights)
    attached: Tensor = _apply_function(_Combine, routing, (y,), expert_output, weights)
    return attached


def _apply_function(function: Any, *arguments: Any) -> Any:
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    with torch.enable_grad():  # An asynchronous call may finish in another mode than it started in.
        return function.apply(*arguments)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routing: Routing, outputs: _Tensors, *inputs: Any) -> _Tensors:
        ctx.routing, ctx.row_count = routing, outputs[0].shape[0]  # type: ignore[union-attr]
        ctx.devices = [each.device if isinstance(each, Tensor) else None for each in inputs]
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> _Tensors:
        _reject_second_derivative("dispatch")
        tokens, weights, scales = map(_select_summable, output_gradients)
        dx, dweights = run_dispatch_backward(
            ctx.routing, torch.empty(ctx.row_count, 0) if tokens is None else tokens, weights
        )
        dscales = None
        if scales is not None:
            dscales = run_dispatch_backward(ctx.routing, scales.unsqueeze(-1).flatten(1), None)[0]
            dscales = dscales.reshape(len(dscales), *scales.shape[1:])
        gradients = zip((dx, dweights, dscales), ctx.devices, ctx.needs_input_grad[2:], strict=True)
        return (
            None,
            None,
            *[_move_gradient(gradient, device) if needed else None for gradient, device, needed in gradients],
        )


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routing: Routing, outputs: tuple[Tensor], rows: Tensor, weights: Tensor | None
    ) -> Tensor:
        ctx.routing = routing
        # Something is always saved, so that under checkpointing all ranks recompute at the same point.
        saved_rows = rows if ctx.needs_input_grad[3] else torch.empty(0)
        ctx.save_for_backward(saved_rows, weights)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> _Tensors:
        _reject_second_derivative("combine")
        rows, weights = ctx.saved_tensors
        call = GradientCall(ctx.routing, dy, weights, rows if ctx.needs_input_grad[3] else None)
        return None, None, *run_call(ctx.routing.transport, call)


def _move_gradient(gradient: Any, device: torch.device) -> Any:
    return gradient if gradient.device == device else gradient.to(device)


def _select_summable(gradient: Tensor | None) -> Tensor | None:
    """Returns None for the placeholder gradient of an integer tensor, and widens fp8."""
    if gradient is None or not gradient.is_floating_point():
        return None
    return gradient.float() if gradient.element_size() == 1 else gradient


def _reject_second_derivative(operation: str) -> None:
    """`once_differentiable` would let a second derivative drop this call's terms without an error."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{operation} has no second derivative, so it cannot run with create_graph=True")
