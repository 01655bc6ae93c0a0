"""`capture` and `replay`."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyhccl_aiv as aiv


@pytest.mark.parametrize("size", [1, 3])
def test_the_thousandth_replay_between_ordinary_calls(spawn, size):
    def body(comm):
        x, y = comm.empty(size, np.float32), comm.empty(2, np.int16)
        x[:] = -1
        with comm.capture() as first:
            exchanged = comm.all_to_all_v(x, [1] * size, [1] * size)
            gathered = comm.all_gather(exchanged)
            comm.all_reduce(x, out=x)
        with comm.capture() as second:
            comm.broadcast(y, size - 1)
        assert (x == -1).all()
        ranks = np.arange(size)
        for iteration in range(1100):
            x[:], y[:] = iteration + 10 * comm.rank + ranks, iteration + comm.rank
            first.replay()
            if iteration % 3 == 0:
                assert comm.all_reduce(np.array([iteration], np.int32)) == size * iteration
            if iteration % 5 == 0:
                second.replay()
                assert (y == iteration + size - 1).all()
            assert gathered.tolist() == (iteration + 10 * ranks + ranks[:, None]).ravel().tolist()
            assert x.tolist() == (size * (iteration + ranks) + 10 * ranks.sum()).tolist()
        assert comm.history()[-1].operation == "replay"

    spawn(body, size)


def test_every_collective_is_captured_and_keeps_its_arrays(spawn):
    def body(comm):
        rows = 30_000
        x = comm.empty(2 * rows, np.int32)
        calls = [
            lambda x: comm.all_to_all_vc(x, [[rows, 5], [0, rows]]),
            comm.all_to_all,
            comm.all_reduce,
            comm.reduce_scatter,
            lambda x: comm.reduce_scatter_v(x, [7, 2 * rows - 7], "min"),
            lambda x: comm.all_gather_v(x[: 1 + comm.rank], [1, 2]),
        ]
        with comm.capture() as graph:
            results = [call(x) for call in calls]
            comm.all_gather(x)  # Only the graph keeps this result from being reused.
        gc.collect()
        unrelated = comm.empty(4 * rows, np.int32)
        unrelated[:] = 0
        for iteration in range(2):
            x[:] = np.arange(2 * rows) * (iteration + 1) + comm.rank
            graph.replay()
            assert all(np.array_equal(result, call(x)) for result, call in zip(results, calls, strict=True))
        assert not unrelated.any()

    spawn(body, 2)


def test_rejections_leave_the_communicator_usable(spawn):
    def body(comm):
        x, wide = comm.empty(4, np.float32), comm.empty(4, np.float64)
        for text, call in {
            "an ordinary array": lambda: comm.all_reduce(np.ones(4, np.float32)),
            "not contiguous": lambda: comm.all_reduce(x[::2]),
            "omits its receive counts": lambda: comm.all_to_all_v(x, [2, 2]),
            "no single kernel": lambda: comm.all_reduce(wide),
            "an average": lambda: comm.all_reduce(x, "avg"),
            "overlap": lambda: comm.all_to_all(x, out=x),
            "asynchronous": lambda: comm.all_reduce(x, async_op=True),
            "barrier": comm.barrier,
            "exchange_counts": lambda: comm.exchange_counts([1, 1]),
            "already capturing": lambda: comm.capture().__enter__(),
            "split": lambda: comm.split(0),
        }.items():
            with pytest.raises(aiv.UnsupportedError, match=text), comm.capture() as graph:
                call()
            with pytest.raises(aiv.HcclError, match="ended with an error"):
                graph.replay()
            x[:] = 1
            assert comm.all_reduce(x).tolist() == [2] * 4

    spawn(body, 2)


def test_capture_records_only_its_own_thread(spawn):
    def body(comm):
        x, y, out = (comm.empty(1, np.float32) for _ in range(3))
        x[:], y[:] = 1, 5
        started = threading.Event()

        def reduce_y():
            started.set()
            return comm.all_reduce(y, out=out).tolist()

        with ThreadPoolExecutor(1) as pool:
            with comm.capture() as graph:
                other_call = pool.submit(reduce_y)
                started.wait()
                total = comm.all_reduce(x)
            assert other_call.result() == [10]
        out[:] = -1
        graph.replay()
        assert (total[0], out[0]) == (2, -1)

    spawn(body, 2)


def test_replay_rejects_changed_counts(spawn):
    def body(comm):
        x, out = comm.empty(4, np.int32), comm.empty(8, np.int32)
        x[:] = comm.rank

        def exchange(**changed):
            comm.all_to_all_v(x, **{"send_counts": (1, 1), "recv_counts": (1, 1), **changed}, out=out)

        for text, counts, call in [
            (r"send_counts\[1\]", [1, 1], lambda counts: exchange(send_counts=counts)),
            (r"recv_counts\[1\]", np.ones(2, np.int32), lambda counts: exchange(recv_counts=counts)),
            (r"send_displs\[1\]", np.arange(2), lambda counts: exchange(send_displs=counts)),
            (r"recv_displs\[1\]", [0, 1], lambda counts: exchange(recv_displs=counts)),
            (r"counts\[1\]", [3, 1], lambda counts: comm.reduce_scatter_v(x, counts)),
            (r"counts\[1\]", [1, 1], lambda counts: comm.all_gather_v(x[:1], counts)),
            (r"count_matrix\[1\]\[0\]", np.ones((2, 2), int), lambda counts: comm.all_to_all_vc(x, counts)),
        ]:
            with comm.capture() as graph:
                call(counts)
            graph.replay()
            counts[1] = 2
            with pytest.raises(ValueError, match=f"{text} of a captured .* has changed from 1 to 2"):
                graph.replay()
            counts[1] = 1
            graph.replay()

        if comm.rank == 0:
            counts[1] = 2
        with pytest.raises(aiv.MismatchError if comm.rank else ValueError, match="has changed"):
            graph.replay()

    spawn(body, 2)


def test_replay_that_overwrites_its_counts_raises(spawn):
    def body(comm):
        counts, matrix, x = comm.empty(2, np.int64), comm.empty((2, 2), np.int64), comm.empty(4, np.int32)
        counts[:] = matrix[:] = 1
        with comm.capture() as graph:
            comm.all_gather(counts, out=matrix)
            comm.all_to_all_vc(x, matrix)
        graph.replay()
        counts[:] = 2
        with pytest.raises(ValueError, match="has changed from 1 to 2 during the replay"):
            graph.replay()
        comm.barrier()

    spawn(body, 2)


def test_ranks_must_replay_the_same_graph(spawn):
    def body(comm):
        x, graphs = comm.empty(4, np.float32), []
        for op in ("sum", "max"):
            with comm.capture() as graph:
                comm.all_reduce(x, op)
            graphs.append(graph)
        with pytest.raises(aiv.MismatchError):
            graphs[comm.rank].replay()
        comm.close()
        with pytest.raises(aiv.HcclError, match="closed"):
            graph.replay()

    spawn(body, 2)
