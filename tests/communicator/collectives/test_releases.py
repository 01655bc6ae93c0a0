"""The collectives on the strict mock of every CANN release, which rejects the unsafe launches."""

import os

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.collectives.reference import check_collectives

MIB = 1 << 20
SIZE = 4
TOPOLOGIES = [("910B", 1), ("910_93", 1), ("910_93", 2)]
TAG_COUNT = 1000


def reconnect(comm, device, servers, **options):
    comm.close()
    aiv.mock.imitate(device, server=comm.rank * servers // comm.size, vector_cores=options.pop("cores", 48))
    return aiv.init(**options)


def reduce_in_order(xs, order):
    a, b, c, d = xs
    return {"ranks": ((a + b) + c) + d, "adjacent": (a + b) + (c + d), "halving": (a + c) + (b + d)}[order]


def check_order(comm, operation, count, order):
    """`count` is that of the input, in float32 values whose sum depends on the order."""
    pattern = np.random.default_rng(0).standard_normal((SIZE, 101), np.float32)
    expected = np.resize(reduce_in_order(pattern, order), count)
    if operation == "reduce_scatter":
        expected = np.split(expected, SIZE)[comm.rank]
    assert getattr(comm, operation)(np.resize(pattern[comm.rank], count)).tobytes() == expected.tobytes()


def check_tag_wrap_and_replays(comm):
    x, y = comm.empty(SIZE, np.float32), comm.empty(3, np.int64)
    with comm.capture() as graph:
        total = comm.all_reduce(x)
        comm.broadcast(y, 1)
        block = comm.reduce_scatter(total)
    for step in range(TAG_COUNT + 10):
        x[:], y[:] = step, step + comm.rank
        assert comm.all_gather(y[:1]).tolist() == list(range(step, step + SIZE))
        if step % 100 == 0 or step > TAG_COUNT - 10:
            graph.replay()
            assert (block.tolist(), y.tolist()) == ([SIZE * SIZE * step], [step + 1] * 3)


def check_release(comm, release, device, servers):
    tree = "adjacent" if device == "910B" or release in ("8.5", "9.0") else "halving"

    comm = reconnect(comm, device, servers, buffer_size=MIB)
    for rows, dtype in [(2, "bfloat16"), (2, "int64"), (24_000, "float32")]:
        check_collectives(comm, rows, dtype)
    comm.barrier()
    check_order(comm, "reduce_scatter", SIZE * (MIB // 4 + 1), "ranks")
    # A short last pass over the buffer.
    assert (comm.broadcast(np.full(MIB + 1, comm.rank, np.int8), 2) == 2).all()
    check_tag_wrap_and_replays(comm)

    # The default kernel of a small all_reduce adds in arrival order, which differs between the ranks.
    if servers == 1 and (device, release) == ("910_93", "8.5"):
        check_order(comm, "all_reduce", 101, "ranks")
        assert comm.history()[-1].kernel.startswith("aiv_all_to_all_v_")  # Copies rank 0's result.
    else:
        check_order(comm, "all_reduce", 101, tree if servers == 1 else "ranks")

    comm = reconnect(comm, device, servers, deterministic=True)
    comm.barrier()
    for count in (104, 2 * MIB + SIZE):
        check_order(comm, "all_reduce", count, tree)
        check_order(comm, "reduce_scatter", count, tree)

    if device == "910_93":  # Fewer blocks than ranks.
        comm = reconnect(comm, device, servers, deterministic=True, buffer_size=MIB, cores=2)
        comm.barrier()
        check_order(comm, "all_reduce", 104, tree)
        gathered = comm.all_gather(np.full(MIB + 1, comm.rank, np.int8))
        assert (np.arange(SIZE) == gathered.reshape(SIZE, -1).T).all()
    return comm


@pytest.mark.parametrize("release", aiv.mock.RELEASES)
def test_collectives_give_the_documented_results(spawn_on_cann, monkeypatch, release):
    def body(comm):
        for device, servers in TOPOLOGIES:
            comm = check_release(comm, release, device, servers)
            assert (comm.device, comm.servers) == (device, servers)

    monkeypatch.setenv("ASCEND_HOME_PATH", os.fspath(aiv.mock.home(release)))
    spawn_on_cann(body, SIZE)
