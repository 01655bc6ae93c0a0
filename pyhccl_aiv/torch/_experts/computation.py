"""The forward and backward pass of the experts, on local weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...moe import TokenDispatcher
from ...moe._dispatch.operands import as_array, to_tensor
from ...moe._execution.layer import Backward, ExpertLayer, Saved
from .accelerator import run_on_accelerator
from .sharding import ExpertSharding


class ExpertComputation:
    """Selects by the device of the weights, at each call, because a module may be moved."""

    def __init__(self, sharding: ExpertSharding, clamp_limit: float | None) -> None:
        self.clamp_limit = clamp_limit
        self._sharding = sharding
        self._layer: ExpertLayer | None = None
        self._dispatcher: TokenDispatcher | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> ExpertComputation:
        return ExpertComputation(self._sharding, self.clamp_limit)

    def run(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        if w_up.is_meta:
            raise ValueError("w_up is on the meta device: call to_empty(), and then initialize or load it")
        if not w_up.is_cpu:
            if self._dispatcher is None:
                self._dispatcher = TokenDispatcher(self._sharding.group, self._sharding.num_experts)
            return run_on_accelerator(
                self._dispatcher, x, expert_ids, weights, w_up, w_down, self.clamp_limit
            )
        if self._layer is None:
            self._layer = ExpertLayer(self._sharding.group, w_up, w_down, clamp_limit=self.clamp_limit)
        y: Tensor = _LayerFunction.apply(self._layer, x, expert_ids, weights, w_up, w_down)
        return y


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: ExpertLayer,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        w_up: Tensor,
        w_down: Tensor,
    ) -> Tensor:
        layer.w_up, layer.w_down = w_up.detach(), w_down.detach()
        y, backward = layer.vjp(x, expert_ids, weights)
        ctx.layer, ctx.routing = layer, backward.routing
        # Autograd frees these after the backward pass, and detects weights that were modified before it.
        ctx.save_for_backward(w_up, w_down, *map(to_tensor, backward.saved[2:]))
        output: Tensor = to_tensor(y)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        # once_differentiable would let a second derivative drop this layer's terms without an error.
        if torch.is_grad_enabled():
            raise RuntimeError("MoEExperts has no second derivative, so it cannot run with create_graph=True")
        saved = Saved(*(as_array("a saved tensor", tensor) for tensor in ctx.saved_tensors))
        dx, dweights, dw_up, dw_down = map(to_tensor, Backward(ctx.layer, ctx.routing, saved)(dy))
        gradients = (None, dx, None, dweights, dw_up, dw_down)
        return tuple(
            gradient if is_needed else None
            for gradient, is_needed in zip(gradients, ctx.needs_input_grad, strict=True)
        )
