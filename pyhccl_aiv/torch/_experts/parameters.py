"""The experts' parameters, and the state that keeps them correct under PyTorch's training tools."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.data_parallel import exclude_from_fully_shard, exclude_from_reducer
from .._groups import is_dtensor
from .gradients import FSDPTracker, GradientReduction, ProcessGradient, ScalingCheck, create_mean_reduction
from .sharding import ExpertSharding, get_local, get_splits
from .state_dicts import RankLocalTensor, convert_saved_tensor, validate_distinct_shards

WEIGHT_NAMES = ("w_up", "w_down")

# For the functions that are given parameters or an optimizer, and no model.
live_experts: weakref.WeakSet[ExpertParameters] = weakref.WeakSet()


class ExpertParameters(nn.Module):
    """The base class of `MoEExperts`, which owns `w_up` and `w_down`. Its methods are internal."""

    def __init__(self, sharding: ExpertSharding, local_w_up: Tensor, local_w_down: Tensor) -> None:
        super().__init__()
        self.w_up, self.w_down = (
            sharding.create_parameter(local_w_up),
            sharding.create_parameter(local_w_down),
        )
        self._sharding = sharding
        self._has_manual_reduction = False
        self._has_unverified_shard = False
        self._ddp: weakref.ref[DistributedDataParallel] | None = None
        self._ddp_reduction: GradientReduction | None = None
        self._fsdp_tracker = FSDPTracker()
        self._scaling_checks = {name: ScalingCheck(sharding.size) for name in WEIGHT_NAMES}
        self.register_state_dict_post_hook(_mark_rank_local_tensors)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_convert_state_dict)  # type: ignore[no-untyped-call]
        # fully_shard raises on a DTensor whose mesh overlaps its own, and would mix plain shards.
        has_no_replicas = sharding.mesh is None or sharding.size == dist.get_world_size()
        exclude_from_fully_shard(self if has_no_replicas else ExpertParameters)
        live_experts.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the weights and shares the group. The copy is under DDP only if DDP is copied too."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__dict__.update(copy.deepcopy(self.__dict__, memo))
        if self._ddp is not None and (ddp := memo.get(id(self._ddp()))) is not None:
            duplicate._ddp = weakref.ref(ddp)
        else:
            duplicate._ddp = duplicate._ddp_reduction = None
        live_experts.add(duplicate)
        return duplicate

    def _get_local_weights(self) -> tuple[Tensor, Tensor]:
        """Returns this rank's `w_up` and `w_down` for a forward pass, with their gradient reduction."""
        reduction = self._fsdp_tracker.get_reduction(self, self._sharding) or self._ddp_reduction
        w_up, w_down = (self._get_local_weight(name, reduction) for name in WEIGHT_NAMES)
        if self._has_unverified_shard:
            validate_distinct_shards(w_up, self._sharding)
            self._has_unverified_shard = False
        return w_up, w_down

    def _get_local_weight(self, name: str, reduction: GradientReduction | None) -> Tensor:
        parameter, sharding = getattr(self, name), self._sharding
        local = get_local(parameter)
        if local.requires_grad and (local is not parameter or reduction is not None):
            process = functools.partial(self._process_gradient, name, parameter, reduction)
            local = ProcessGradient.apply(local, [parameter], process)
        is_resharded = is_dtensor(parameter) and get_splits(parameter) != sharding.splits
        if is_resharded or len(local) != len(sharding.local_experts):
            raise ValueError(
                f"{name} must hold the {len(sharding.local_experts)} whole experts of rank {sharding.rank}, "
                f"but its local shard has the shape {list(local.shape)}"
            )
        return local

    def _process_gradient(
        self, name: str, parameter: Tensor, reduction: GradientReduction | None, gradient: Tensor
    ) -> None:
        if reduction is not None and not self._has_manual_reduction:
            reduction.reduce_in_place(gradient)
        elif reduction is not None and self._sharding.size > 1:
            self._scaling_checks[name].record(parameter, gradient)

    def _attach_to_ddp(self, ddp: DistributedDataParallel, root: nn.Module) -> None:
        """Takes over from `ddp`, which is being constructed, the broadcast and reduction of the experts."""
        self._has_manual_reduction |= exclude_from_reducer(ddp, root, self)
        sharding = self._sharding
        if sharding.mesh is not None and not is_dtensor(self.w_up):
            raise ValueError(
                "DistributedDataParallel(device_mesh=...) has replaced the DTensors of MoEExperts with plain "
                "tensors, which a checkpoint would lose: pass process_group= instead"
            )
        self._ddp = weakref.ref(ddp)
        if self._has_manual_reduction:
            self._ddp_reduction = GradientReduction()
            return
        if sharding.mesh is None and sharding.size > 1:
            raise RuntimeError(
                "DistributedDataParallel cannot manage MoEExperts on a Communicator: create it on a process "
                "group, or call MoEExperts.exclude_from_ddp(model) and divide its gradients by the number "
                "of ranks"
            )
        self._ddp_reduction = create_mean_reduction(sharding, [ddp.process_group])
        self._ddp_reduction.synchronize_replicas(self)

    def _validate_gradient_scaling(self, parameters: set[Tensor]) -> None:
        """Raises RuntimeError if a weight among `parameters` has a gradient that the user had to divide."""
        for name, check in self._scaling_checks.items():
            if (parameter := getattr(self, name)) in parameters:
                check.validate(parameter)

    def _convert_optimizer_state(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """Gives the loaded optimizer state of each weight the layout of that weight, in place."""
        for name, parameter in self.named_parameters():
            state = states.get(parameter, {})
            for key, value in state.items():
                if is_expert_tensor(value) and not _has_same_layout(value, parameter):
                    description = f"the optimizer's {key} of {name}"
                    converted = convert_saved_tensor(description, value, parameter, self._sharding)
                    state[key] = converted.to(parameter.device)


def find_experts(model: nn.Module) -> list[ExpertParameters]:
    """Returns the `MoEExperts` in `model`, in the same order on every rank."""
    return [module for module in model.modules() if isinstance(module, ExpertParameters)]


def find_owners(parameters: Iterable[Tensor]) -> list[ExpertParameters]:
    """Returns the `MoEExperts` that have a weight among `parameters`, in no fixed order."""
    parameter_set = set(parameters)
    return [experts for experts in live_experts if not parameter_set.isdisjoint(experts.parameters())]


def list_optimizer_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_expert_tensor(value: object) -> TypeGuard[Tensor]:
    """Returns whether an entry of a state dict has the three axes of a weight, unlike a step count."""
    return isinstance(value, Tensor) and value.dim() == 3


def _has_same_layout(value: Tensor, parameter: Tensor) -> bool:
    meshes = [tensor.device_mesh if is_dtensor(tensor) else None for tensor in (value, parameter)]
    return meshes[0] is meshes[1] and len(value) == len(parameter)


def _mark_rank_local_tensors(module: ExpertParameters, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in WEIGHT_NAMES:
        if module._sharding.size > 1 and type(value := state.get(prefix + name)) is Tensor:
            state[prefix + name] = RankLocalTensor(value, requires_grad=False)


def _convert_state_dict(module: ExpertParameters, state: dict[str, Any], prefix: str, *args: Any) -> None:
    error_messages, sharding = args[-1], module._sharding
    for name in WEIGHT_NAMES:
        key = prefix + name
        if not is_expert_tensor(saved := state.get(key)):
            continue  # load_state_dict reports it.
        try:
            state[key] = convert_saved_tensor(key, saved, getattr(module, name), sharding)
        except ValueError as error:
            error_messages.append(str(error))
            state[key] = getattr(module, name)
        else:
            module._has_unverified_shard = not is_dtensor(saved) and len(saved) < sharding.num_experts
