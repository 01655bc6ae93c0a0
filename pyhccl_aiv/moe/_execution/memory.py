"""The worst-case memory use of a layer, computed from its topology."""

from dataclasses import dataclass
from typing import Any

from ..._communicator.dtypes import resolve_dtype
from ..._core.settings import MIB
from ..._core.validation import MAX_UINT32, validate_integer
from .._dispatch.operands import validate_float_type
from .._graphs.topology import TaskSplitValue
from .._indexing import ceil_divide

_MIN_CCL_BYTES_PER_RANK = 95 * 1024


@dataclass(frozen=True)
class MemoryNeeds:
    """The worst case for one rank: every token of every rank selects as many of its experts as possible.

    Attributes:
        buffer_size: The `buffer_size`, in bytes, whose share for one peer holds the longest message. A
            smaller one also works.
        received_rows: The number of rows that the dispatch delivers.
        receive_bytes: The size of those rows.
        pass_bytes: The size of all row buffers that one pass, forward or backward, allocates.
        saved_bytes: The size of the buffers that `vjp` keeps for the backward pass.
    """

    buffer_size: int
    received_rows: int
    receive_bytes: int
    pass_bytes: int
    saved_bytes: int


def memory_needs(
    *,
    ep: int,
    tokens: int,
    all_expert_num: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    dtype: Any = "float32",
) -> MemoryNeeds:
    """Computes the worst-case memory use of an `ExpertLayer`, without its weights and their gradients.

    Args:
        ep: Number of ranks.
        tokens: Largest number of tokens on one rank.
        all_expert_num: Number of experts over all ranks.
        top_k: Number of experts that a token selects.
        hidden_size: Width of a token, H.
        intermediate_size: Width of an expert's activation, I.
        dtype: The dtype of `x` and of the experts, or its name.

    Returns:
        The sizes for one rank.

    Raises:
        TypeError: If a size is not an integer, or `dtype` is not a floating-point type of the layer.
        ValueError: If a size is out of range, or `ep` does not divide `all_expert_num`.
    """
    tsv = TaskSplitValue(1, ep, validate_integer("tokens", tokens, 1, MAX_UINT32), all_expert_num, top_k)
    validate_float_type("dtype", resolved := resolve_dtype(dtype))
    row_bytes = validate_integer("hidden_size", hidden_size, 1, MAX_UINT32) * resolved.itemsize
    inner_width = validate_integer("intermediate_size", intermediate_size, 1, MAX_UINT32)
    inner_row_bytes = 3 * inner_width * max(4, resolved.itemsize)
    received, sent = tsv.max_received_rows * row_bytes, tsv.per_rank_seq * row_bytes
    saved = received + tsv.max_received_rows * inner_row_bytes + sent
    return MemoryNeeds(
        buffer_size=ceil_divide(tsv.ep * max(tsv.seq_size * row_bytes, _MIN_CCL_BYTES_PER_RANK), MIB) * MIB,
        received_rows=tsv.max_received_rows,
        receive_bytes=received,
        pass_bytes=saved + received + sent,
        saved_bytes=saved,
    )
