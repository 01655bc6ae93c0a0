"""Start-up waits: they sleep in Python, so Ctrl-C ends them at once, and they have a deadline."""

import time
from collections.abc import Iterable, Iterator

from ..errors import CollectiveTimeout

POLL_SECONDS = 0.05
# The minimum timeout for loading that does not depend on the user's code: that of `spawn`'s function, and of
# MPI. A short `timeout` must not fail a job just because the machine is busy.
LOADING_SECONDS = 10.0
_MAX_LISTED_RANKS = 8


def poll_with_backoff(timeout: float) -> Iterator[None]:
    """Yields at once, then after increasingly long sleeps, until `timeout` seconds have passed."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(max(elapsed / 8, 0.001), POLL_SECONDS))
        yield


def format_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    omitted_count = len(numbers) - _MAX_LISTED_RANKS
    more = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"ranks {', '.join(numbers[:_MAX_LISTED_RANKS])}{more}"


def create_join_timeout(awaited: str, timeout: float, rank: int | None = None) -> CollectiveTimeout:
    prefix = "" if rank is None else f"rank {rank}: "
    return CollectiveTimeout(
        f"{prefix}waited {timeout:g} s for {awaited} to join. "
        "Check that every rank creates the same communicators in the same order, or raise timeout=."
    )
