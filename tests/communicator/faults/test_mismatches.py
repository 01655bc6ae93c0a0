"""Ranks whose calls differ."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import (
    assert_broken,
    expect_failure,
    generate_variants,
    label_case,
    recreate_communicator,
)
from tests.communicator.faults.steps import COLLECTIVES, REDUCTIONS, WITH_DATA, Call, Step
from tests.support.waiting import wait_until

GUARD = 99


def expect_mismatch(case, make_call, cause, unaffected_ranks=()):
    with label_case(case):
        comm = recreate_communicator()
        call = make_call(comm)
        number = comm.history()[-1].number + 1
        error = expect_failure(call, aiv.MismatchError, may_finish=comm.rank in unaffected_ranks)
        assert re.search(cause, str(error)), error
        assert comm.rank in unaffected_ranks or f"{call.step.name} (call {number}): " in str(error)
        assert "Rank states:" in str(error)
        assert_broken(comm, aiv.MismatchError, cause)
        assert all((rows == GUARD).all() for rows in getattr(call, "guard_rows", ()))


def add_guard_rows(call):
    """Surrounds the array that the call writes with rows that it must leave alone."""
    name = "x" if call.step.name == "broadcast" else "out"
    if name in call.arguments:
        array = call.arguments[name]
        guard = np.full((64, *array.shape[1:]), GUARD, array.dtype)
        whole = call.copy_array(np.concatenate([guard, array, guard]))
        call.arguments[name] = whole[64:-64]
        call.guard_rows = whole[:64], whole[-64:]
    return call


def expect_difference(step, other, cause):
    """The last rank makes `other`."""
    expect_mismatch(
        (step, other),
        lambda comm: add_guard_rows(Call(comm, other if comm.rank == comm.size - 1 else step)),
        cause,
    )


@pytest.mark.ranks(3, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_send_count_that_differs_from_recv_count_raises_mismatch():
    for step, extra in itertools.product(generate_variants(["all_to_all_v"]), [-1, 1]):
        counts = step.get_count_matrix(3)
        counts[0, 1] += extra
        sender = replace(step, counts=counts.tolist())
        expect_mismatch(
            step,
            lambda comm, step=step, sender=sender: add_guard_rows(
                Call(comm, step if comm.rank == 1 else sender)
            ),
            f"rank 0 sends {step.rows + extra} rows to rank 1, which expects {step.rows}. Make recv_counts",
            unaffected_ranks=[2],
        )


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_different_lengths_raise_mismatch():
    for step in generate_variants([name for name in WITH_DATA if "?" not in name and name != "all_to_all_v"]):
        rows = step.rows * (2 if step.name in ("all_to_all", "reduce_scatter") else 1)
        more = rows + rows // step.rows
        expect_difference(
            step,
            replace(step, rows=step.rows + 1),
            rf"rank 0 called {step.name} with .*=\(?{rows}\b.*, but rank 1 with .*=\(?{more}\b",
        )


@pytest.mark.ranks(2, timeout=60)
def test_different_dtypes_raise_mismatch():
    for step, dtype in itertools.product(generate_variants(WITH_DATA), ["int32", "float16"]):
        cause = f"rank 0 called {step.name} with dtype=float32, but rank 1 with dtype={dtype}. dtype must be"
        expect_difference(step, replace(step, dtype=dtype), cause)


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_different_collectives_raise_mismatch():
    for index, step in enumerate(generate_variants(COLLECTIVES)):
        others = [name for name in COLLECTIVES if name.rstrip("?") != step.name]
        other = replace(step, collective=others[index % len(others)])
        expect_difference(step, other, f"rank 0 called {step.name}, but rank 1 called {other.name}. Every")


@pytest.mark.ranks(3, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_different_roots_raise_mismatch():
    for step in generate_variants(["broadcast"]):
        for root in (1, 2):
            expect_difference(step, replace(step, root=root), f"with root=0, but rank 2 with root={root}")


@pytest.mark.ranks(3, timeout=60)
def test_different_ops_raise_mismatch():
    for index, step in enumerate(generate_variants(REDUCTIONS)):
        op = ["max", "avg", "prod"][index % 3]  # Another kernel, the same kernel, and none.
        expect_difference(step, replace(step, op=op), f"with op=sum, but rank 2 with op={op}")


@pytest.mark.ranks(2, timeout=60)
def test_different_row_shapes_raise_mismatch():
    for index, step in enumerate(generate_variants(WITH_DATA)):
        shape, text = [((5,), "5"), ((2, 2), "2, 2"), ((0,), "0")][index % 3]
        cause = rf"with x.shape\S*=\((\d+, )?4,?\), but rank 1 with x.shape\S*=\((\d+, )?{text},?\)"
        expect_difference(step, replace(step, row_shape=shape), cause)


@pytest.mark.ranks(2, timeout=60)
def test_recv_counts_omitted_on_one_rank_raises_mismatch():
    for step in generate_variants(["all_to_all_v", "all_gather_v"]):
        other = replace(step, collective=step.name + "?")
        expect_difference(step, other, r"rank 0 called \w+ with \w*counts\S+, but rank 1 with \w*counts=None")


@pytest.mark.ranks(2, timeout=60)
def test_calls_that_launch_nothing_are_compared():
    for name in ["all_reduce", "all_gather", "broadcast"]:
        empty = Step(name, rows=0)
        expect_difference(empty, replace(empty, dtype="int8"), "dtype=float32, but rank 1 with dtype=int8")
        expect_difference(empty, Step(name), r"shape=\(0, 4\), but rank 1 with x.shape=\(2, 4\)")


@pytest.mark.ranks(3, timeout=60)
def test_mismatch_is_reported_without_waiting_for_a_late_rank(comm, tmp_path):
    if comm.rank == 0:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    error = expect_failure(
        Call(comm, Step("all_reduce", op=["sum", "max", "min"][comm.rank])), aiv.MismatchError
    )
    (tmp_path / str(comm.rank)).touch()
    assert "rank 1 called all_reduce with op=max, but rank 2 with op=min" in str(error)
    assert "rank 0: has made no call" in str(error)
    assert [(call.operation, call.status) for call in comm.history()] == [("all_reduce", "failed")]
