"""One rank of a library's job. It blocks on a socket until the driver requests a timing."""

import json
import socket
import sys
import timeit
from collections.abc import Callable

import numpy as np

from .cases import Mode, make_case
from .libraries import Aiv, Gloo, Library, Mpi


def prepare_timer(library: Library, collective: str, size: int, mode: Mode) -> Callable[[int], float]:
    """Returns a function that validates one result, times `call_count` calls and returns seconds per call."""
    elements = size // np.dtype(mode.dtype).itemsize
    case = make_case(collective, mode.op, elements, library.rank, library.size)
    x = library.empty(case.x_length, mode)
    out = x if collective == "broadcast" else library.empty(case.out_length, mode)
    namespace = library.build_namespace(case) | {
        "x": x,
        "out": out,
        "preallocated": out,
        "source": np.asarray(x),
    }
    library.set_up(collective, mode, namespace)

    # The user's own work between calls. Its time alone is subtracted, which leaves the cost of the call.
    work = ["pass"]
    if mode.reads:
        namespace |= {"result": np.asarray(out), "sink": np.empty_like(np.asarray(out))}
        work.append("sink[...] = result")
    if mode.rewrites and (collective != "broadcast" or library.rank == 0):
        namespace["fresh"] = np.full(case.x_length, library.rank + 1, mode.dtype)
        work.append("source[...] = fresh")
    statement = library.build_statement(collective, mode)
    calls = timeit.Timer("; ".join([*work, statement]), "out = preallocated", globals=namespace)
    work_alone = timeit.Timer("; ".join(work), globals=namespace)

    def measure(call_count: int) -> float:
        np.asarray(out)[...] = 0
        np.asarray(x)[...] = library.rank + 1
        scope = dict(namespace)
        exec(statement, scope)
        case.validate_result(np.asarray(scope.pop("out")))
        overhead = min(work_alone.repeat(2, call_count)) if len(work) > 1 else 0
        calls.timeit(max(call_count // 8, 1))
        library.barrier()
        return (calls.timeit(call_count) - overhead) / call_count

    return measure


def main(kind: str, address: str, options: str) -> None:
    library = {"aiv": Aiv, "mpi": Mpi, "gloo": Gloo}[kind](**json.loads(options))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        prepared: dict[tuple[str, int, Mode], Callable[[int], float]] = {}
        for line in connection.makefile():
            collective, size, mode, call_count = json.loads(line)
            cell = (collective, size, Mode(*mode))
            prepared = {key: measure for key, measure in prepared.items() if key[:2] == cell[:2]}
            if cell not in prepared:
                prepared[cell] = prepare_timer(library, *cell)
            connection.sendall(f"{prepared[cell](call_count)}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
