"""Corrects or stops the tools of PyTorch that would take the experts on a `Communicator` for replicas."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._compat.replicated_tensors import wrap_replicated_tensor_functions
from .parameters import ExpertParameters, list_optimizer_parameters, live_experts
from .sharding import ExpertSharding
from .state_dicts import RankLocalTensor


@functools.cache
def install_plain_shard_hooks() -> None:
    wrap_replicated_tensor_functions(
        compute_total_norm=_compute_total_norm,
        unscale_gradients=_unscale_gradients,
        gather_state_dict=_gather_state_dict,
    )


def reject_broadcasting_optimizer(optimizer: Optimizer, experts: ExpertParameters) -> None:
    """`ZeroRedundancyOptimizer` updates a parameter on one rank, and broadcasts it to the others."""
    zero_type = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if experts._sharding.size > 1 and isinstance(optimizer, zero_type):
        raise TypeError(
            "ZeroRedundancyOptimizer would overwrite the weights of MoEExperts with those of another rank: "
            "give them an ordinary optimizer, whose state is already sharded with them"
        )


def _find_plain_shards() -> dict[Tensor, ExpertParameters]:
    """Returns the owner of each parameter that is a plain tensor with only this rank's experts."""
    owners = [each for each in live_experts if each._sharding.mesh is None and each._sharding.size > 1]
    return {parameter: experts for experts in owners for parameter in experts.parameters()}


def _compute_total_norm(
    compute_norm: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Replaces the gradients of each group's experts with the vector of its ranks' norms."""
    owners = _find_plain_shards()
    parameters = {each.grad: each for each in owners if each.grad is not None}
    others: list[Tensor] = []
    shards: dict[ExpertSharding, list[Tensor]] = defaultdict(list)
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        if (parameter := parameters.get(tensor)) is None:
            others.append(tensor)
        else:
            owners[parameter]._validate_gradient_scaling({parameter})
            shards[owners[parameter]._sharding].append(tensor)
    norms = [sharding.all_gather(compute_norm(each, norm_type).view(1)) for sharding, each in shards.items()]
    return compute_norm(others + norms, norm_type, *args, **kwargs)


def _unscale_gradients(
    unscale: Callable[..., dict[Any, Tensor]], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> dict[Any, Tensor]:
    """Returns the overflow flag of each device, reduced over the ranks of the optimizer's experts."""
    owners = _find_plain_shards()
    parameters = [each for each in list_optimizer_parameters(optimizer) if each in owners]
    for parameter in parameters:
        owners[parameter]._validate_gradient_scaling({parameter})
    flags = unscale(scaler, optimizer, *args, **kwargs)
    shardings = {owners[each]._sharding.group: owners[each]._sharding for each in parameters}
    for sharding in shardings.values():
        for flag in flags.values():
            flag.copy_(sharding.all_gather(flag.view(1)).max())
    return flags


def _gather_state_dict(gather: Callable[..., Any], state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    for name, value in state.items():
        if isinstance(value, RankLocalTensor):
            raise RuntimeError(
                f"full_state_dict=True would return only this rank's {name}, which is not a DTensor: create "
                "MoEExperts on a process group or device mesh, or torch.save the state_dict() of each rank"
            )
    return gather(state, *args, **kwargs)
