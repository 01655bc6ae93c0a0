"""Validation and counting of the expert ids that a router produces."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.validation import MAX_INT32, validate_integer
from .._native.moe import Permutation
from ._records import Integers

_NATIVE_ID_TYPES = (np.dtype(np.int64), np.dtype(np.int32))


def count_rows(expert_ids: ArrayLike, all_expert_num: int) -> Integers:
    """Counts the token rows that this rank routes to each expert.

    Args:
        expert_ids: Global expert indices, integers of shape [num_tokens, top_k]. -1 selects no expert.
        all_expert_num: Number of experts over all ranks.

    Returns:
        Row counts, int64 of shape [all_expert_num].

    Raises:
        TypeError: If `expert_ids` does not have an integer dtype.
        ValueError: If `expert_ids` is not 2-D, an index is out of range, or a token selects an expert twice.
            A schedule has capacity for only one row per token and expert.
    """
    expert_count = validate_integer("all_expert_num", all_expert_num, 1, MAX_INT32)
    return Permutation(convert_expert_ids(np.asarray(expert_ids)), expert_count).get_group_sizes()


def convert_expert_ids(expert_ids: NDArray[Any]) -> NDArray[Any]:
    """Returns `expert_ids` in a dtype and layout that the native code reads. That code checks the values."""
    if expert_ids.ndim != 2:
        raise ValueError(f"expert_ids must have the shape [tokens, top_k], not {list(expert_ids.shape)}")
    flags = expert_ids.flags
    if expert_ids.dtype in _NATIVE_ID_TYPES and flags.c_contiguous and flags.aligned:
        return expert_ids
    kind = expert_ids.dtype.kind
    if expert_ids.size and kind not in "iu":
        raise TypeError(f"expert_ids must be integers, not {expert_ids.dtype}")
    return expert_ids.astype(np.uint64 if kind == "u" else np.int64, order="C")
