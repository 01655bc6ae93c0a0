"""Index arithmetic that the planner, the verifier and the executor share."""

import numpy as np

from ._records import Integers


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def concatenate_ranges(starts: Integers, stops: Integers) -> Integers:
    """Returns `arange(start, stop)` for each pair, concatenated."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
