"""A communicator on the hardware path, with each CANN release's strict mock as the install."""

import functools

import numpy as np
import pytest

import pyhccl_aiv as aiv

MiB = 1 << 20
TOPOLOGIES = [("910B", 1), ("910_93", 1), ("910_93", 2)]


@pytest.fixture(params=aiv.launcher.RELEASES)
def release(request, monkeypatch):
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", "1")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(aiv.mock.home(request.param)))
    return request.param


def run_on_each_topology(world, body, *args):
    for device, servers in TOPOLOGIES:
        aiv.mock.imitate(device, server=world.rank % servers)
        with world.split(0) as comm:
            body(comm, device, servers, *args)


def check_collectives(comm, device, servers, release):
    rank, size = comm.rank, comm.size
    counts = np.arange(size) + 1
    for dtype, count in ((np.float32, 12), (np.int64, 12), (np.float32, size * (MiB // 4 + 1))):
        inputs = [(np.arange(count) % 97 + 100 * sender).astype(dtype) for sender in range(size)]
        x, total = inputs[rank], sum(inputs)
        assert np.array_equal(comm.all_reduce(x), total)
        assert np.array_equal(comm.reduce_scatter(x), np.split(total, size)[rank])
        assert np.array_equal(comm.all_gather(x), np.concatenate(inputs))
        assert np.array_equal(comm.all_to_all(x), np.concatenate([np.split(i, size)[rank] for i in inputs]))
        assert np.array_equal(comm.broadcast(x.copy(), 1), inputs[1])
        if servers > 1:
            assert ("broadcast_cn" in comm.history()[-1].kernel) == (release == "9.2")

        own = slice(counts[:rank].sum(), counts[: rank + 1].sum())
        received = np.concatenate([each[own] for each in inputs])
        x = x[: counts.sum()]
        assert np.array_equal(comm.all_to_all_v(x, counts), received)
        assert np.array_equal(comm.all_to_all_vc(x, [counts] * size), received)
        assert np.array_equal(comm.reduce_scatter_v(x, counts), total[own])
        gathered = np.concatenate([each[:length] for each, length in zip(inputs, counts, strict=True)])
        assert np.array_equal(comm.all_gather_v(x[: counts[rank]]), gathered)
    comm.barrier()

    # On one server of 910_93 this graph alternates one-server and cross-node kernels.
    x = comm.empty(2, np.float32)
    with comm.capture() as graph:
        total = comm.all_reduce(comm.all_gather(x))
    for step in range(2):
        x[:] = step + rank
        graph.replay()
        assert total.tolist() == [size * (step + sender) for sender in range(size) for _ in range(2)]


def test_collectives_match_numpy(release):
    aiv.spawn(run_on_each_topology, 3, check_collectives, release, runtime="cann", timeout=60)


def check_tag_cycles(comm, device, servers):
    x, root_value = comm.empty(2, np.float32), comm.empty(1, np.int64)
    with comm.capture() as graph:
        comm.all_reduce(x, out=x)
        comm.broadcast(root_value, 1)
        gathered = comm.all_gather(x)
    for step in range(2100):
        assert comm.all_reduce(np.array([step], np.int32)) == 2 * step
        if step % 100 == 0:
            x[:], root_value[:] = step, step + comm.rank
            graph.replay()
            assert (gathered.tolist(), root_value.tolist()) == ([2 * step] * 4, [step + 1])


def test_tags_wrap_between_graph_replays(release):
    aiv.spawn(run_on_each_topology, 2, check_tag_cycles, runtime="cann", timeout=60)


def check_deterministic_order(comm, device, servers, release):
    inputs = np.random.default_rng(0).standard_normal((3, 300)).astype(np.float32)
    is_adjacent_first = device == "910B" or release in ("8.5", "9.0")
    expected = functools.reduce(np.add, inputs[[0, 1, 2] if is_adjacent_first else [0, 2, 1]])
    assert np.array_equal(comm.all_reduce(inputs[comm.rank]), expected)
    own = np.split(expected, 3)[comm.rank]
    assert np.array_equal(comm.reduce_scatter(inputs[comm.rank]), own)
    assert np.array_equal(comm.reduce_scatter_v(inputs[comm.rank], [100] * 3), own)  # Reduced on the host.
    comm.barrier()


def test_deterministic_sums_follow_the_order_of_the_release(release):
    options = {"runtime": "cann", "timeout": 60, "deterministic": True}
    aiv.spawn(run_on_each_topology, 3, check_deterministic_order, release, **options)
