"""How SwiGLU treats a sharded tensor.

SwiGLU halves one axis into gate and up, and each rank does so on its own shard. If that axis is sharded, the
result is right only when every shard holds matching halves, which `interleave_gate_up` arranges.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from .._core.validation import MAX_UINT32, validate_integer
from ._indexing import ceil_divide

MeshAxis = str | int


@dataclass(frozen=True)
class Layout:
    """How a tensor is distributed over a device mesh.

    Attributes:
        mesh: The size of each mesh axis, by name or number.
        tensor_map: For each dimension: None, the mesh axis that shards it, or several, outermost first.
        partial: Mesh axes over which the values still have to be reduced.
    """

    mesh: Mapping[MeshAxis, int]
    tensor_map: Sequence[MeshAxis | Sequence[MeshAxis] | None]
    partial: Sequence[MeshAxis] = ()

    def __post_init__(self) -> None:
        mesh = {
            name: validate_integer(f"the size of mesh axis {name!r}", size, 1, MAX_UINT32)
            for name, size in self.mesh.items()
        }
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "tensor_map", tuple(map(_normalize_mesh_axes, self.tensor_map)))
        object.__setattr__(self, "partial", _normalize_mesh_axes(self.partial))
        used = [name for axes in (*self.tensor_map, self.partial) for name in _normalize_mesh_axes(axes)]
        for name in used:
            if name not in mesh:
                raise ValueError(f"unknown mesh axis {name!r}; the mesh has {list(mesh)}")
            if used.count(name) > 1:
                raise ValueError(f"mesh axis {name!r} is used more than once")

    def count_shards(self, dim: int) -> int:
        """Returns the number of shards of dimension `dim`."""
        return math.prod(self.mesh[name] for name in _normalize_mesh_axes(self.tensor_map[dim]))

    def compute_local_shape(
        self, shape: Sequence[int], coordinate: Mapping[MeshAxis, int] | None = None
    ) -> tuple[int, ...]:
        """Returns the shape of one shard. Uneven sizes follow `torch.chunk`.

        Args:
            shape: The global shape.
            coordinate: The shard's index on each mesh axis, 0 by default.
        """
        indices = dict.fromkeys(self.mesh, 0) | dict(coordinate or {})
        for name, index in indices.items():
            if name not in self.mesh:
                raise ValueError(f"the coordinate names {name!r}, but the mesh has {list(self.mesh)}")
            validate_integer(f"the coordinate on mesh axis {name!r}", index, 0, self.mesh[name] - 1)
        local = []
        for size, axes in zip(shape, self.tensor_map, strict=True):
            for name in _normalize_mesh_axes(axes):
                shard_size = ceil_divide(size, self.mesh[name])
                size = min(shard_size, max(size - indices[name] * shard_size, 0))
            local.append(size)
        return tuple(local)


@dataclass(frozen=True)
class SwiGLUSharding:
    """The sharding of SwiGLU's output.

    Attributes:
        layout: That of the input.
        shape: The global shape.
        local_shape: The shape of one shard.
        axis: The halved axis, counted from 0.
        shards: The number of shards of that axis.
    """

    layout: Layout
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    axis: int
    shards: int

    @property
    def needs_pairing(self) -> bool:
        """Whether the input must have been interleaved for the local results to be right."""
        return self.shards > 1


def swiglu_sharding(
    layout: Layout,
    shape: Sequence[int],
    axis: int = -1,
    dim: int | None = None,
    *,
    coordinate: Mapping[MeshAxis, int] | None = None,
) -> SwiGLUSharding:
    """Derives the sharding of SwiGLU's output from that of its input.

    Args:
        layout: The input's layout.
        shape: The input's global shape.
        axis: The axis that holds the gate and up halves.
        dim: Another name for `axis`, which overrides it.
        coordinate: The mesh coordinate for `local_shape`, the first by default.

    Returns:
        The output's layout and shapes.

    Raises:
        ValueError: If the input is partial, `axis` is out of range, or its shards cannot each be halved.
    """
    if layout.partial:
        raise ValueError(
            f"the input of SwiGLU cannot be partial; reduce it over {list(layout.partial)} first"
        )
    if len(shape) != len(layout.tensor_map):
        raise ValueError(f"the shape {list(shape)} does not have the layout's {len(layout.tensor_map)} axes")
    sizes = [validate_integer("a dimension", size, 0, 2**63) for size in shape]
    axis = _normalize_axis(sizes, axis if dim is None else dim)
    shards = layout.count_shards(axis)
    _validate_halves(sizes[axis], axis, shards)
    sizes[axis] //= 2
    return SwiGLUSharding(layout, tuple(sizes), layout.compute_local_shape(sizes, coordinate), axis, shards)


def interleave_gate_up[Array](x: Array, shards: int, axis: int = -1) -> Array:
    """Reorders `[gate, up]` to `[gate 0, up 0, gate 1, up 1, ...]`, so that each shard holds a pair.

    Applied once to the columns of the up projection's weight, it pairs that projection's output too.

    Args:
        x: An array or tensor.
        shards: The number of shards of `axis`.
        axis: The axis that holds the two halves.

    Returns:
        An array of the same kind and shape.

    Raises:
        ValueError: If the size of `axis` is not a multiple of `2 * shards`.
    """
    return _swap_blocks(x, axis, shards, (2, shards))


def deinterleave_gate_up[Array](x: Array, shards: int, axis: int = -1) -> Array:
    """Inverts `interleave_gate_up`, with the same arguments: for gradients and checkpoints."""
    return _swap_blocks(x, axis, shards, (shards, 2))


def _swap_blocks[Array](x: Array, axis: int, shards: int, grid: tuple[int, int]) -> Array:
    array = cast(Any, x)
    shape = tuple(array.shape)
    axis = _normalize_axis(shape, axis)
    _validate_halves(shape[axis], axis, validate_integer("shards", shards, 1, MAX_UINT32))
    blocks = array.reshape(*shape[:axis], *grid, shape[axis] // (2 * shards), *shape[axis + 1 :])
    return cast(Array, blocks.swapaxes(axis, axis + 1).reshape(shape))


def _normalize_mesh_axes(axes: MeshAxis | Sequence[MeshAxis] | None) -> tuple[MeshAxis, ...]:
    if axes is None:
        return ()
    return (axes,) if isinstance(axes, MeshAxis) else tuple(axes)


def _normalize_axis(shape: Sequence[int], axis: int) -> int:
    if not shape:
        raise ValueError("SwiGLU cannot split a tensor that has no axes")
    return validate_integer("axis", axis, -len(shape), len(shape) - 1) % len(shape)


def _validate_halves(size: int, axis: int, shards: int) -> None:
    if size % 2:
        raise ValueError(f"axis {axis} must have an even size to be halved into gate and up, not {size}")
    if size % (2 * shards):
        raise ValueError(
            f"axis {axis} of size {size} is cut into {shards} shards that cannot each be halved into gate "
            f"and up; its size must be a multiple of {2 * shards}"
        )
