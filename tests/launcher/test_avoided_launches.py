"""A communicator returns the right result for the calls whose launch the planner changes or declines."""

import numpy as np
import pytest

import pyhccl_aiv as aiv

KiB, MiB = 1 << 10, 1 << 20


@pytest.fixture(params=["0", "1"], ids=["default", "strict"], autouse=True)
def mock_mode(request, monkeypatch):
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", request.param)


def create_values(rank, count):
    return np.resize(np.arange(rank, rank + 251, dtype=np.float32), count)


def run_one_server_calls(comm):
    ranks = range(comm.size)
    count = (MiB + 4) // 4
    assert np.array_equal(comm.broadcast(create_values(comm.rank, count), 1), create_values(1, count))
    for count, collective in ((4 * MiB + 1, comm.all_reduce), (3 * MiB, comm.reduce_scatter)):
        expected = sum(create_values(rank, count) for rank in ranks)
        if collective == comm.reduce_scatter:
            expected = np.split(expected, comm.size)[comm.rank]
        assert np.array_equal(collective(create_values(comm.rank, count)), expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_server_calls_match_numpy(deterministic):
    aiv.spawn(run_one_server_calls, 2, device="910B", buffer_size=MiB, deterministic=deterministic)


def run_cross_node_calls(comm):
    ranks = range(comm.size)
    for count in (
        comm.size * 7 * KiB,
        MiB // 4 - 1,
    ):  # Two blocks per peer; then a remainder at the buffer's end.
        expected = sum(create_values(rank, count) for rank in ranks)
        if count % comm.size == 0:
            share = np.split(expected, comm.size)[comm.rank]
            assert np.array_equal(comm.reduce_scatter(create_values(comm.rank, count)), share)
        assert np.array_equal(comm.all_reduce(create_values(comm.rank, count)), expected)
    count = MiB // 4 + 1
    expected = np.concatenate([create_values(rank, count) for rank in ranks])
    assert np.array_equal(comm.all_gather(create_values(comm.rank, count)).ravel(), expected)


def test_cross_node_calls_match_numpy():
    aiv.spawn(run_cross_node_calls, 4, device="910_93", servers=2, buffer_size=MiB)
