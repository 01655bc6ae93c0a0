"""The offset of each block of rows, given the number of rows that every rank sends to every expert."""

from typing import NamedTuple

import numpy as np

from .._records import Integers


class PutTables(NamedTuple):
    """The device's three tables, in rows, for all ranks: `[sender, destination, local expert]`."""

    source_offset: Integers
    target_offset: Integers
    size: Integers


class Tables:
    """A send buffer is sorted by expert. A receive buffer is dense, by local expert and then source rank.

    Attributes:
        puts: The tables of `"dispatch"` and of `"combine"`, which returns every block to its source.
        bounds: Local expert e of this rank has the received rows `bounds[e]` to `bounds[e + 1] - 1`.
        sent_rows, received_rows: The totals of this rank.
        max_block_rows, max_expert_rows: The most rows that any expert gets from one rank, and from all ranks.
    """

    def __init__(self, rows: Integers, rank: int) -> None:
        """`rows[q, g]` rows go from rank q to expert g."""
        ranks = len(rows)
        size = rows.reshape(ranks, ranks, -1)
        sent_ends = rows.cumsum(axis=1).reshape(size.shape)
        arriving = size.transpose(1, 2, 0)
        received_ends = arriving.reshape(ranks, -1).cumsum(axis=1).reshape(arriving.shape)
        sent, received = sent_ends - size, received_ends.transpose(2, 0, 1) - size
        self.puts = {
            "dispatch": PutTables(sent, received, size),
            "combine": PutTables(received.swapaxes(0, 1), sent.swapaxes(0, 1), size.swapaxes(0, 1)),
        }
        self.bounds: list[int] = [0, *received_ends[rank, :, -1].tolist()]
        self.sent_rows, self.received_rows = int(sent_ends[rank, -1, -1]), self.bounds[-1]
        self.max_block_rows, self.max_expert_rows = int(rows.max()), int(np.add.reduce(rows).max())
