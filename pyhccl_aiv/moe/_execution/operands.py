"""Validation of the arrays that a layer is given."""

import math
from typing import Any

from .._dispatch.operands import Array, as_array, validate_float_type


def as_float_array(name: str, operand: Any) -> Array:
    array = as_array(name, operand)
    validate_float_type(name, array.dtype)
    return array


def validate_expert_weights(w_up: Any, w_down: Any) -> tuple[Array, Array]:
    up, down = as_float_array("w_up", w_up), as_float_array("w_down", w_down)
    if down.ndim != 3 or not down.size or up.shape != (len(down), down.shape[2], 2 * down.shape[1]):
        raise ValueError(
            "w_up and w_down must have the shapes [experts, hidden, 2 * intermediate] and "
            f"[experts, intermediate, hidden], with no size 0, not {list(up.shape)} and {list(down.shape)}"
        )
    return up, down


def flatten_tokens(x: Array, expert_ids: Array, weights: Array, hidden: int) -> tuple[Array, Array, Array]:
    """Validates the shapes, and returns the three arrays with a single token axis."""
    if x.ndim < 2 or x.shape[-1] != hidden:
        raise ValueError(f"x must have the shape [tokens, {hidden}], not {list(x.shape)}")
    tokens = math.prod(x.shape[:-1])
    if expert_ids.shape[:-1] not in (x.shape[:-1], (tokens,)):
        raise ValueError(
            f"expert_ids must have the shape [tokens, top_k] for the {tokens} tokens of x, "
            f"not {list(expert_ids.shape)}"
        )
    if weights.shape != expert_ids.shape:
        raise ValueError(
            f"weights must have the shape of expert_ids, {list(expert_ids.shape)}, not {list(weights.shape)}"
        )
    choices = (tokens, expert_ids.shape[-1])
    return x.reshape(tokens, hidden), expert_ids.reshape(choices), weights.reshape(choices)
