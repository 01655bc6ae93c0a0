"""Gradient clipping for a model whose parameters are sharded in different ways."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._groups import is_dtensor
from .parameters import live_experts
from .sharding import ExpertSharding


def clip_grad_norm_(
    model: nn.Module | Iterable[Tensor] | Tensor,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips the gradients of a whole model in place, by the norm that one process would compute.

    Unlike `torch.nn.utils.clip_grad_norm_`, it accepts any mix of plain tensors, DTensors on different
    meshes, and the weights of `MoEExperts` on a `Communicator`. Every rank must call it, after the gradients
    of the replicated parameters have been reduced.

    Args:
        model: A module, or its parameters in the same order on every rank.
        max_norm: The largest norm of all gradients, viewed as one vector.
        norm_type: The order p > 0 of the norm. It may be `math.inf`.
        error_if_nonfinite: Whether to raise if the norm is NaN or infinite.

    Returns:
        The norm before clipping, as a plain scalar tensor with the same value on every rank.

    Raises:
        ValueError: If `norm_type` is not positive.
        RuntimeError: If the norm is not finite and `error_if_nonfinite` is set, or if the gradients of
            experts that were passed to `MoEExperts.exclude_from_ddp` have not been divided.
    """
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    if isinstance(model, nn.Module):
        model = model.parameters()
    parameters = [each for each in ([model] if isinstance(model, Tensor) else model) if each.grad is not None]
    if not parameters:
        return torch.tensor(0.0)

    shardings: dict[Tensor, ExpertSharding] = {}
    parameter_set = set(parameters)
    for experts in live_experts:
        experts._validate_gradient_scaling(parameter_set)
        shardings |= dict.fromkeys(experts.parameters(), experts._sharding)
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        layout = (parameter.device_mesh, parameter.placements) if is_dtensor(parameter) else None
        groups[layout or shardings.get(parameter)].append(parameter)

    with torch.no_grad():
        norms = [_compute_norms(layout, group, norm_type) for layout, group in groups.items()]
        total_norm = torch.linalg.vector_norm(
            torch.cat([norm.to(norms[0].device) for norm in norms]), norm_type
        )
    if error_if_nonfinite and not total_norm.isfinite():
        raise RuntimeError(
            f"the gradients cannot be clipped: their norm of order {norm_type} is {total_norm}"
        )
    for group in groups.values():
        nn.utils.clip_grads_with_norm_(group, max_norm, total_norm)
    return total_norm  # type: ignore[no-any-return]


def _compute_norms(layout: object, parameters: list[Tensor], norm_type: float) -> Tensor:
    """Returns a vector, equal on all ranks, that has the norm of the gradients of `parameters`."""
    norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], norm_type)
    if isinstance(layout, ExpertSharding):
        return layout.all_gather(norm.view(1))
    return (norm.full_tensor() if is_dtensor(norm) else norm).view(1)
