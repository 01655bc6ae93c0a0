"""SwiGLU for plain tensors and DTensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..moe._sharding import Layout, swiglu_sharding
from ._groups import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def swiglu(x: Tensor, dim: int = -1, *, paired: bool = False) -> Tensor:
    """Computes `silu(gate) * up`, where `gate` and `up` are the two halves of axis `dim`.

    Args:
        x: A tensor or a DTensor. Partial values of a DTensor are reduced first.
        dim: The axis to halve. If it is sharded, `x` is redistributed, since a rank needs `gate` and `up`
            from different shards.
        paired: Whether each shard of `dim` holds matching halves, as after `moe.interleave_gate_up`. No
            redistribution is then needed.

    Returns:
        A tensor with the shape of `x`, except that axis `dim` is halved. A DTensor keeps its sharding.

    Raises:
        ValueError: If `dim` is out of range or has an odd size, or if `paired` is set and the shards of
            `dim` are strided or cannot hold equal halves.
    """
    if is_dtensor(x):
        return _compute_sharded_swiglu(x, dim, paired)
    axis = swiglu_sharding(Layout({}, [None] * x.dim()), x.shape, dim).axis
    gate, up = x.tensor_split(2, axis)
    return torch.nn.functional.silu(gate) * up


def _compute_sharded_swiglu(x: DTensor, dim: int, paired: bool) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = x.device_mesh
    axis = swiglu_sharding(Layout({}, [None] * x.dim()), x.shape, dim).axis
    # A strided shard, which FSDP over tensor parallel makes, is not a plain Shard.
    sharding_dims = {index for index, each in enumerate(x.placements) if getattr(each, "dim", None) == axis}
    if paired and any(type(x.placements[index]) is not Shard for index in sharding_dims):
        raise ValueError(f"paired=True needs plain shards on axis {axis}, not {x.placements}")
    output_placements = [Replicate() if each.is_partial() else each for each in x.placements]
    compute_placements = [
        Replicate() if index in sharding_dims and not paired else each
        for index, each in enumerate(output_placements)
    ]

    tensor_map = [
        [index for index, each in enumerate(compute_placements) if each.is_shard(tensor_axis)]
        for tensor_axis in range(x.dim())
    ]
    shape = swiglu_sharding(Layout(dict(enumerate(mesh.shape)), tensor_map), x.shape, axis).shape
    local = swiglu(x.redistribute(mesh, compute_placements).to_local(), axis).contiguous()
    stride = torch.empty(shape, device="meta").stride()
    result = DTensor.from_local(local, mesh, compute_placements, shape=torch.Size(shape), stride=stride)
    return result.redistribute(mesh, output_placements)
