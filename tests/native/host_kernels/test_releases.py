"""Each release's kernels between real processes: their results, and the rule for tags and flag clearing."""

import itertools

import pytest

import pyhccl_aiv as aiv
from tests.native.host_kernels.raw_ranks import Case, start_job

OPS = sorted({kernel.op for kernel in aiv.kernels()})
A2, A3, SUPERPOD = {"device": "910B"}, {"device": "910_93"}, {"device": "910_93", "servers": 2}
ONE_SERVER, CROSS_NODE = Case("all_gather", "int8", 8), Case("all_gather", "int8", 8, SUPERPOD)


@pytest.mark.parametrize("release", ["8.5", "9.0", "9.1-early-102", "9.1-early", "9.2"])
def test_every_stem_matches_numpy(release):
    machines = [A2, A3, SUPERPOD, SUPERPOD | {"graph_mode": True}, A3 | {"deterministic": True}]
    with start_job(3, release) as job:
        cases = [
            Case(op, dtype, 100_001 if op == "reduce_scatter_v" else 301, machine)
            for machine, op, dtype in itertools.product(machines, OPS, ["float16", "float64"])
        ]
        launched = {job.run(case) for case in cases if job.is_supported(case)}
    kernels = aiv.kernels(dtype="float16", release=release)
    has_102_kernels = len(aiv.kernels(release=release)) == 102
    expected = {kernel.name for kernel in kernels if not (has_102_kernels and kernel.op == "broadcast")}
    assert {name for name in launched if name.endswith("_half")} == expected
    assert ("aiv_all_to_all_v_sp_uint32_t" if has_102_kernels else "aiv_all_to_all_v_sp_double") in launched


@pytest.mark.parametrize(
    ("release", "incomplete_sequences", "complete_sequence"),
    [
        ("8.5", [([1, 2], None), ([1], 1), ([2], None)], ([1, 2], 1)),
        ("9.1-early", [([1, 3], None), ([1, 2], None), ([2, 3], None)], ([1, 2, 3], None)),
    ],
)
def test_repeated_tag_is_rejected_without_complete_sync_sequence(
    release, incomplete_sequences, complete_sequence
):
    with start_job(2, release) as job:

        def run_tag_5_after(tags, copy_zeros_after):
            job.call_each("reset")
            assert job.call_each("run_with_tag", ONE_SERVER, 5) == [None, None]
            assert job.call_each("run_sync", tags, copy_zeros_after=copy_zeros_after) == [None, None]
            return job.call_each("run_with_tag", ONE_SERVER, 5)

        for sequence in [([], None), *incomplete_sequences]:
            assert all("tag is 5 after tag 5" in fault for fault in run_tag_5_after(*sequence)), sequence
        assert run_tag_5_after(*complete_sequence) == [None, None]

        # The launcher queues whatever clears the flags, in either form after either form.
        for first, second in itertools.product([ONE_SERVER, CROSS_NODE], repeat=2):
            assert job.call_each("run_with_tag", first, 1000) == [None, None]
            assert job.call_each("run_with_tag", second, 1) == [None, None]


def test_cross_node_broadcast_after_colliding_reduce_scatter_is_rejected():
    with start_job(2, "9.2") as job:
        scatter = Case("reduce_scatter", "int8", 28 << 10, SUPERPOD)
        assert job.call_each("run_with_tag", scatter, 1, numBlocks=4) == [None, None]
        for fault in job.call_each("run_with_tag", Case("broadcast", "int8", 8, SUPERPOD), 2):
            assert "numBlocks / step of 2 or 3" in fault
