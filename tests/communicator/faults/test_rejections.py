"""Bad arguments: the call is rejected before any access, and consumes its sequence number."""

import re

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
from tests.communicator.faults.steps import COLLECTIVES, Call, Step
from tests.support.waiting import wait_until


def make_read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def generate_invalid_arguments(call):
    """Yields the arguments to change, the error type, and a pattern for its message."""
    given, name, rows = call.arguments, call.step.name, call.step.rows
    yield {"color": 1}, TypeError, "no argument 'color'"
    if "x" in given:
        yield {"x": "text"}, TypeError, "x must be an array"
        yield {"x": given["x"][:2].astype(object)}, TypeError, "Python objects"
    if "out" in given:
        yield {"out": make_read_only(given["out"])}, ValueError, "out is read-only"
        yield {"out": given["out"][:-1]}, ValueError, "out has shape"
        yield {"out": given["out"].view(np.int32)}, TypeError, "out has dtype int32, but x has float32"
    if "op" in given:
        yield {"op": "total"}, ValueError, "not 'total'"
    if name == "broadcast":
        yield {"root": 2}, ValueError, "root is 2, but the ranks are 0 to 1"
        yield {"root": -1}, ValueError, "root is -1"
        yield {"root": 1 - call.comm.rank, "x": make_read_only(given["x"])}, ValueError, "x is read-only"
    if name in ("all_to_all", "reduce_scatter"):
        yield {"x": given["x"][:-1]}, ValueError, "cannot share equally"
    if name in ("all_to_all_v", "all_to_all_vc", "reduce_scatter_v") or "counts" in given:
        yield {"x": given["x"][:-1]}, ValueError, f"x has (only )?{len(given['x']) - 1}"
    if name == "all_to_all_v":
        yield {"send_displs": [0, rows + 1]}, ValueError, f"need {2 * rows + 1} rows, but x has only"
        yield {"recv_displs": [0, rows + 1]}, ValueError, "out has shape"
        yield {"recv_displs": [0, rows - 1]}, ValueError, "recv_displs overlap"
    displacements = ["send_displs", "recv_displs"] if name == "all_to_all_v" else []
    for key in [key for key in given if "count" in key] + displacements:
        for counts, kind, pattern in [
            ([rows, -1], ValueError, "is -1, but must be from 0"),
            ([rows, 1.5], TypeError, "must be an integer, not 1.5"),
            ([rows, 2**63], ValueError, f"is {2**63}, but must be from 0 to"),
            (np.array([rows, 2**63], np.uint64), ValueError, "must be from 0 to"),
            ([rows], ValueError, "has 1 entries, but there are 2 ranks"),
            ([rows] * 3, ValueError, "has 3 entries"),
        ]:
            yield (
                {key: [[rows, rows], counts] if key == "count_matrix" else counts},
                kind,
                f"{key}.*{pattern}",
            )


def expect_rejection(call, changes, kind, pattern):
    valid = call.arguments
    call.arguments = {**valid, **changes}
    with pytest.raises(kind, match=pattern) as caught:
        call.run()
    call.arguments = valid
    record = call.comm.history()[-1]
    assert record.status == "refused"
    assert str(caught.value).startswith(
        f"rank {call.comm.rank} of 2: {call.step.name} (call {record.number})"
    )
    assert "out" not in valid or not valid["out"].any()


@pytest.mark.ranks(2, timeout=60)
def test_call_that_every_rank_rejects_leaves_the_communicator_usable(comm):
    for step in generate_variants(COLLECTIVES):
        call = Call(comm, step)
        for invalid_case in generate_invalid_arguments(call):
            with label_case((step, invalid_case[1:])):
                expect_rejection(call, *invalid_case)
        call.run()


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_rejected_call_is_never_paired_with_a_later_one():
    for index, step in enumerate(generate_variants(COLLECTIVES)):
        comm = recreate_communicator()
        call = Call(comm, step)
        choices = list(generate_invalid_arguments(call))
        changes, kind, pattern = choices[index % len(choices)]
        cause = rf"rank 1 rejected {step.name} \(call 2\): .*{pattern}.*Correct the arguments on rank 1"
        with label_case((step, pattern)):
            if comm.rank == 1:
                expect_rejection(call, changes, kind, pattern)
            # On rank 1 this is a second try, just like the call that rank 0 is making.
            assert re.search(cause, str(expect_failure(call, aiv.MismatchError)))
            assert_broken(comm, aiv.MismatchError, cause)


@pytest.mark.ranks(2, timeout=60)
def test_rejection_reaches_peers_without_a_further_call(tmp_path):
    for index, step in enumerate(generate_variants(["all_to_all_v", "all_gather_v?", "broadcast"])):
        comm = recreate_communicator()
        call = Call(comm, step)
        if comm.rank == 0:
            assert "rank 1 rejected" in str(expect_failure(call, aiv.MismatchError))
            continue
        expect_rejection(call, *list(generate_invalid_arguments(call))[3])
        if index % 2:
            wait_until(lambda comm=comm: comm.broken)
        comm.close()


@pytest.mark.ranks(2, timeout=60)
def test_many_consecutive_rejections_raise_mismatch_on_peers(comm):
    call = Call(comm, Step("all_reduce"))
    gate = comm.split(0)
    for _ in range(100 * comm.rank):
        expect_rejection(call, {"op": "total"}, ValueError, "total")
    gate.barrier()
    assert "rank 1 rejected" in str(expect_failure(call, aiv.MismatchError))


@pytest.mark.ranks(2, timeout=60)
def test_long_non_ascii_rejection_is_quoted(comm):
    call = Call(comm, Step("all_reduce"))
    if comm.rank == 1:
        expect_rejection(call, {"op": "和" * 1000}, ValueError, "和")
    assert "not '和和和" in str(expect_failure(call, aiv.MismatchError))


@pytest.mark.ranks(2, timeout=60)
def test_past_a_limit_the_rejection_gives_the_limit(comm):
    x = np.ones((2, 1), np.float32)
    with pytest.raises(ValueError, match=r"must be from 0 to \d+"):
        comm.all_to_all_v(x, [2**40, 0], [2**40, 0])
    with pytest.raises(ValueError, match=r"past the limit of \d+ elements"):
        comm.all_gather_v(np.ones((0, 2**20), np.int8), [0, 2**30][:: 1 - 2 * comm.rank])
    with pytest.raises(MemoryError, match=r"cannot allocate \d+ bytes: .*\d+ MiB"):
        comm.empty(2**50, np.uint8)
    Call(comm, Step("all_reduce")).run()


@pytest.mark.ranks(2, timeout=60)
def test_result_with_no_memory_is_a_rejection(comm):
    if comm.rank == 0:
        with pytest.raises(MemoryError):
            comm.all_gather_v(np.ones((0, 2**10), "V4096"), [0, 2**24])
    error = expect_failure(Call(comm, Step("barrier")), aiv.MismatchError)
    assert "rank 0 rejected all_gather_v (call 1)" in str(error)
