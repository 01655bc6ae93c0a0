"""The private names of DDP and FSDP2 that `MoEExperts` needs. PyTorch has no public equivalent."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn.parallel import DistributedDataParallel


class FSDPGroup(NamedTuple):
    """Parameters that FSDP2 reduces together, and the value of `set_gradient_divide_factor`, if any."""

    mesh: DeviceMesh
    divide_factor: float | None


def exclude_from_reducer(ddp: DistributedDataParallel, root: nn.Module, module: nn.Module) -> bool:
    """Excludes the parameters of `module` from a `ddp` whose constructor is assigning `ddp.module = root`.

    The constructor has neither broadcast the parameters nor built its reducer at that point. Returns
    whether the user had already excluded them.
    """
    paths = [path for path, child in root.named_modules(remove_duplicate=False) if child is module]
    names = {name for path in paths for name, _ in module.named_parameters(path, remove_duplicate=False)}
    was_excluded = names <= ddp.parameters_to_ignore
    ddp.parameters_to_ignore |= names
    excluded = set(module.parameters())
    ddp._module_parameters = [parameter for parameter in ddp._module_parameters if parameter not in excluded]
    return was_excluded


def exclude_from_fully_shard(target: nn.Module | type[nn.Module]) -> None:
    """Makes `fully_shard` skip a module, as it skips those that the composable `replicate` manages.

    For a class, only `fully_shard` of an enclosing module skips the instances: a direct call gives the
    instance a registry of its own, which shadows that of the class.
    """
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    setattr(target, REGISTRY_KEY, {"replicate": RegistryItem()})


def get_fsdp_modules() -> list[nn.Module]:
    """Returns each live module to which `fully_shard` has been applied, in the order of the calls."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    return [module for module in _module_state_mapping if isinstance(module, fsdp.FSDPModule)]


def get_fsdp_groups(module: Any) -> list[FSDPGroup]:
    """Returns the parameter groups that `fully_shard(module)` created, which may be none."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [FSDPGroup(group.mesh_info.mesh, group.gradient_divide_factor) for group in groups if group]
