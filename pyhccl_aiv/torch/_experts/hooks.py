"""Process-wide hooks, through which the experts learn of a wrapper or an optimizer step."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._compat.dtensor import allow_mixed_unscale, swap_implicit_replication
from .._compat.wrapping import wrap_function
from .._groups import is_dtensor
from .parameters import find_experts, find_owners, list_optimizer_parameters
from .plain_shards import install_plain_shard_hooks, reject_broadcasting_optimizer
from .trainer import extend_trainer

_previous_replication: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()


def install_hooks(uses_dtensors: bool) -> None:
    """Called for each new `MoEExperts`, so that programs without one are not affected."""
    _register_torch_hooks()
    extend_trainer()
    if uses_dtensors:
        allow_mixed_unscale()
    else:
        install_plain_shard_hooks()


@functools.cache
def _register_torch_hooks() -> None:
    register_module_module_registration_hook(_handle_submodule_registration)
    register_optimizer_step_pre_hook(_prepare_optimizer_step)
    register_optimizer_step_post_hook(_finish_optimizer_step)
    wrap_function(Optimizer, "load_state_dict", _load_optimizer_state)


def _handle_submodule_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _attach_to_ddp(parent, child)
    elif type(parent).__name__ == "FullyShardedDataParallel" and find_experts(child):
        raise TypeError("FullyShardedDataParallel does not support MoEExperts: use fully_shard")


def _attach_to_ddp(ddp: DistributedDataParallel, root: nn.Module) -> None:
    if hasattr(ddp, "reducer"):  # A later assignment to `ddp.module`, such as of a compiled module.
        return
    found = find_experts(root)
    expert_parameters = {parameter for experts in found for parameter in experts.parameters()}
    others = set(root.parameters()) - expert_parameters
    if find_owners(others):
        raise ValueError(
            "DistributedDataParallel was given the weights of MoEExperts without their module, as by the "
            "composable replicate(), and would overwrite them with rank 0's: wrap the model itself"
        )
    if found and not any(parameter.requires_grad for parameter in others):
        raise ValueError(
            "DistributedDataParallel needs a trainable parameter outside MoEExperts, whose gradients already "
            "cover the tokens of all its ranks"
        )
    for experts in found:
        experts._attach_to_ddp(ddp, root)
        extend_trainer()  # The program may have imported Trainer after it built the model.


def _load_optimizer_state(load: Callable[..., None], optimizer: Optimizer, state_dict: Any) -> None:
    """Converts the experts' state before `load` casts it, which can relabel another rank's DTensor."""
    parameters = list_optimizer_parameters(optimizer)
    if owners := find_owners(parameters):
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        if len(keys) == len(parameters):  # Otherwise `load` reports the difference.
            saved = {key: copy.copy(state) for key, state in state_dict["state"].items()}
            states = {each: saved[key] for each, key in zip(parameters, keys, strict=True) if key in saved}
            for experts in owners:
                experts._convert_optimizer_state(states)
            state_dict = {**state_dict, "state": saved}
    load(optimizer, state_dict)


def _prepare_optimizer_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = set(list_optimizer_parameters(optimizer))
    owners = find_owners(parameters)
    for experts in owners:
        reject_broadcasting_optimizer(optimizer, experts)
        experts._convert_optimizer_state(optimizer.state)
        experts._validate_gradient_scaling(parameters)
    # A fused or foreach step passes DDP's plain tensors, which are replicated, in one list with the DTensors.
    if owners and len(set(map(is_dtensor, parameters))) == 2:
        _previous_replication.setdefault(optimizer, swap_implicit_replication(True))


def _finish_optimizer_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in _previous_replication:
        swap_implicit_replication(_previous_replication.pop(optimizer))
