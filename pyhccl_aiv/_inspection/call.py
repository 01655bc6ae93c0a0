"""Converts the arguments of `explain` to the planner's input."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from .._core import dtypes
from .._core.validation import MAX_UINT32, validate_integer, validate_integers
from ..errors import UnsupportedError

REDUCE_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3}
NO_REDUCE_OP = 255

# What describes each collective: the keys that it needs, and those that it may also have.
_KEYS = {
    "all_reduce": (["count"], ["reduce_op"]),
    "reduce_scatter": (["count"], ["reduce_op"]),
    "all_gather": (["count"], []),
    "broadcast": (["count"], ["root"]),
    "all_to_all": (["count"], []),
    "all_to_all_v": (["send_counts", "recv_counts"], ["send_displs", "recv_displs"]),
    "all_to_all_vc": (["send_count_matrix"], []),
    "reduce_scatter_v": (["counts"], ["displs", "reduce_op"]),
    "all_gather_v": (["counts"], ["displs"]),
}


@dataclass(frozen=True)
class Call:
    """The native planner reads these members by name."""

    command: int
    dtype: int
    device: int
    size: int
    rank: int
    servers: int
    cores: int
    buffer_size: int
    deterministic: int
    graph_mode: bool
    release: str
    count: int = 0
    reduce_op: int = REDUCE_OPS["sum"]
    root: int = 0
    send_counts: list[int] = field(default_factory=list)
    send_displs: list[int] = field(default_factory=list)
    recv_counts: list[int] = field(default_factory=list)
    recv_displs: list[int] = field(default_factory=list)
    count_matrix: list[int] = field(default_factory=list)


def parse_dtype_code(dtype: Any) -> int:
    try:
        return dtypes.parse_dtype(dtype).code
    except ValueError as error:
        if any(kind in str(dtype) for kind in ("bool", "complex", "float8", "fp8")):
            raise UnsupportedError(str(error)) from None
        raise


def parse_call_keys(op: str, size: int, keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the members of `Call` for the `keys` that are not None."""
    given = {key: value for key, value in keys.items() if value is not None}
    needed, optional = _KEYS[op]
    if extra := [key for key in given if key not in needed + optional]:
        raise ValueError(f"{op} is described by {', '.join(needed + optional)}, not by {', '.join(extra)}")
    if missing := [key for key in needed if key not in given]:
        raise ValueError(f"{op} needs {' and '.join(missing)}")

    members: dict[str, Any] = {}
    if "count" in given:
        members["count"] = validate_integer("count", given["count"])
    if "root" in given:
        members["root"] = validate_integer("root", given["root"], 0, MAX_UINT32)
    if "reduce_op" in given:
        members["reduce_op"] = _parse_reduce_op(given["reduce_op"])
    if "send_count_matrix" in given:
        members["count_matrix"] = _flatten_matrix(given["send_count_matrix"], size)
    own_side = "recv_" if op == "all_gather_v" else "send_"
    for prefix, side in (("", own_side), ("send_", "send_"), ("recv_", "recv_")):
        if f"{prefix}counts" in given:
            counts = _validate_per_rank(f"{prefix}counts", given[f"{prefix}counts"], size)
            displs = given.get(f"{prefix}displs", list(accumulate(counts, initial=0))[:-1])
            members |= {
                f"{side}counts": counts,
                f"{side}displs": _validate_per_rank(f"{prefix}displs", displs, size),
            }
    return members


def _parse_reduce_op(reduce_op: str) -> int:
    name = str(reduce_op).strip().lower()
    if name == "avg":
        return NO_REDUCE_OP  # The planner says why no kernel supports it.
    if name not in REDUCE_OPS:
        raise ValueError(f"reduce_op must be sum, max, min, prod or avg, not {reduce_op!r}")
    return REDUCE_OPS[name]


def _validate_per_rank(name: str, values: Any, size: int) -> list[int]:
    entries = validate_integers(name, values)
    if len(entries) != size:
        raise ValueError(f"{name} needs one entry for each of {size} ranks, but has {len(entries)}")
    return entries


def _flatten_matrix(matrix: Any, size: int) -> list[int]:
    if not hasattr(matrix, "__len__") or len(matrix) != size:
        raise ValueError(f"send_count_matrix needs one row for each of {size} ranks")
    return [
        count
        for i, row in enumerate(matrix)
        for count in _validate_per_rank(f"send_count_matrix[{i}]", row, size)
    ]
