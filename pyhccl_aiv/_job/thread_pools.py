"""Keeps the ranks of a host from each starting one BLAS or OpenMP thread per core."""

import os
import sys

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def limit_thread_pools(rank_count: int) -> None:
    """Limits this process's pools to 1/`rank_count` of its cores, unless the user has set a thread count."""
    if rank_count <= 1 or any(os.environ.get(name) for name in _THREAD_VARIABLES):
        return
    thread_count = max(1, len(os.sched_getaffinity(0)) // rank_count)
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # OpenBLAS, MKL and PyTorch read it when they load.
    if "numpy" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits(thread_count)
