"""Calls are compared between the hosts of a superpod, which share no host memory."""

from dataclasses import replace

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import assert_broken, expect_failure, label_case
from tests.communicator.faults.steps import COLLECTIVES, Call, Step
from tests.support.hosts import connect_as_two_hosts

pytestmark = [pytest.mark.ranks(4, timeout=60, runtime="cann"), pytest.mark.usefixtures("either_mode")]


def test_call_that_differs_on_another_host_raises_mismatch_on_all_ranks(comm):
    exchange = Step("all_to_all_v")
    counts = exchange.get_count_matrix(4)
    counts[1, 2] += 1
    for step, other, cause in [
        (Step("all_reduce"), Step("all_reduce", dtype="int32"), "dtype=float32, but rank 2 with dtype=int32"),
        (Step("barrier"), Step("all_gather"), "rank 0 called barrier, but rank 2 called all_gather"),
        (Step("broadcast", rows=0), Step("broadcast"), r"x.shape=\(0, 4\), but rank 2 with x.shape=\(2, 4\)"),
        (
            exchange,
            replace(exchange, counts=counts.tolist()),
            "rank 1 sends 2 rows to rank 2, which expects 3",
        ),
    ]:
        with label_case(cause), connect_as_two_hosts(comm) as group:
            expect_failure(Call(group, other if group.rank >= 2 else step), aiv.MismatchError)
            assert_broken(group, aiv.MismatchError, cause)


def test_rejection_on_all_hosts_is_recoverable_and_on_one_raises_mismatch(comm):
    with connect_as_two_hosts(comm) as group:
        with pytest.raises(ValueError, match="total"):
            group.all_reduce(np.ones(1), "total")
        for name in COLLECTIVES:
            Call(group, Step(name)).run()

        x = group.empty(1, np.int32)
        x[:] = 1
        with group.capture() as graph:
            total = group.all_reduce(x)
        graph.replay()
        assert total == 4

        with pytest.raises(ValueError if group.rank == 3 else aiv.MismatchError, match="total"):
            group.all_reduce(x, "total" if group.rank == 3 else "sum")
        assert_broken(group, aiv.MismatchError, "rank 3 rejected the call: .*total")
