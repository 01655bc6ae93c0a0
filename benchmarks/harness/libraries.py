"""Each library's fastest form of each collective, as a statement over `x` and `out`."""

import itertools
from typing import Any

import numpy as np

from .cases import Case, Mode


class Library:
    rank: int
    size: int
    comm: Any

    def empty(self, length: int, mode: Mode) -> Any:
        return np.empty(length, mode.dtype)

    def build_statement(self, collective: str, mode: Mode) -> str:
        """With `mode.allocates`, it makes a new `out` each time."""
        raise NotImplementedError

    def build_namespace(self, case: Case) -> dict[str, Any]:
        send, receive = case.matrix[self.rank], [row[self.rank] for row in case.matrix]
        namespace = {"comm": self.comm, "matrix": case.matrix, "length": case.out_length, "np": np}
        for name, counts in {"send": send, "receive": receive, "counts": case.counts}.items():
            namespace |= {name: counts, f"{name}_displs": [0, *itertools.accumulate(counts[:-1])]}
        return namespace

    def set_up(self, collective: str, mode: Mode, namespace: dict[str, Any]) -> None:
        """Adds to `namespace` what else the statement needs."""

    def barrier(self) -> None:
        self.comm.barrier()


class Aiv(Library):
    def __init__(self, **options: Any) -> None:
        import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)

        import pyhccl_aiv as aiv

        self.aiv, self.comm = aiv, aiv.init(**options)
        self.rank, self.size = self.comm.rank, self.comm.size

    def empty(self, length: int, mode: Mode) -> Any:
        array = self.comm.empty(length, mode.dtype) if mode.pooled else np.empty(length, mode.dtype)
        if mode.interface != "torch":
            return array
        import torch

        return torch.from_numpy(array)

    def build_statement(self, collective: str, mode: Mode) -> str:
        if collective == "broadcast":
            return "comm.broadcast(x, 0)"
        arguments = {
            "all_to_all_v": "x, send" if mode.interface == "omitted counts" else "x, send, receive",
            "all_to_all_vc": "x, matrix",
            "reduce_scatter_v": "x, counts",
            "all_gather_v": "x, counts",
        }.get(collective, "x")
        if mode.op != "sum":
            arguments += f", {mode.op!r}"
        if mode.allocates:
            return f"out = comm.{collective}({arguments})"
        return {
            "function": f"aiv.{collective}({arguments}, out=out)",
            "async": f"comm.{collective}({arguments}, out=out, async_op=True).wait()",
            "graph": "graph.replay()",
        }.get(mode.interface, f"comm.{collective}({arguments}, out=out)")

    def set_up(self, collective: str, mode: Mode, namespace: dict[str, Any]) -> None:
        namespace["aiv"] = self.aiv
        if mode.interface == "count arrays":
            namespace |= {name: np.array(namespace[name]) for name in ("send", "receive")}
        if mode.interface == "graph":
            with self.comm.capture() as namespace["graph"]:
                exec(self.build_statement(collective, mode._replace(interface="method")), namespace)


class Mpi(Library):
    def __init__(self) -> None:
        from mpi4py import MPI

        self.comm = MPI.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size
        self.float = MPI.FLOAT

    def barrier(self) -> None:
        self.comm.Barrier()

    def build_namespace(self, case: Case) -> dict[str, Any]:
        return super().build_namespace(case) | {"FLOAT": self.float}

    def build_statement(self, collective: str, mode: Mode) -> str:
        exchange = "Alltoallv((x, send, send_displs, FLOAT), (out, receive, receive_displs, FLOAT))"
        call = {
            "all_to_all_v": exchange,
            "all_to_all_vc": exchange,
            "all_to_all": "Alltoall(x, out)",
            "all_reduce": "Allreduce(x, out)",
            "reduce_scatter": "Reduce_scatter_block(x, out)",
            "reduce_scatter_v": "Reduce_scatter(x, out, counts)",
            "all_gather": "Allgather(x, out)",
            "all_gather_v": "Allgatherv(x, (out, counts, counts_displs, FLOAT))",
            "broadcast": "Bcast(x, 0)",
        }[collective]
        return f"{'out = np.empty(length, x.dtype); ' if mode.allocates else ''}comm.{call}"


class Gloo(Library):
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        self.comm, self.torch = dist, torch
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def empty(self, length: int, mode: Mode) -> Any:
        return self.torch.from_numpy(np.empty(length, mode.dtype))

    def build_statement(self, collective: str, mode: Mode) -> str:
        # Gloo gathers only equal lengths, and reduces only in place.
        ranks = self.size
        return {
            "all_to_all_v": "comm.all_to_all_single(out, x, receive, send)",
            "all_to_all_vc": "comm.all_to_all_single(out, x, receive, send)",
            "all_to_all": "comm.all_to_all_single(out, x)",
            "all_reduce": "comm.all_reduce(out.copy_(x))",
            "reduce_scatter": "comm.reduce_scatter_single(out, x)",
            "reduce_scatter_v": "comm.reduce_scatter(out, list(x.split(counts)))",
            "all_gather": "comm.all_gather_single(out, x)",
            "all_gather_v": f"comm.all_to_all_single(out, x.repeat({ranks}), counts, [len(x)] * {ranks})",
            "broadcast": "comm.broadcast(x, 0)",
        }[collective]
