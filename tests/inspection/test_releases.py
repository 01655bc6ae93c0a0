"""The kernels, structs and plans of each CANN release. Counts are of int8 unless a test says otherwise."""

import pickle

import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import launcher

KiB, MiB = 1 << 10, 1 << 20
A3, SUPERPOD = {"device": "910_93"}, {"device": "910_93", "servers": 2}
BEFORE_9_1 = {"8.5", "9.0"}
WITH_102_KERNELS = {*BEFORE_9_1, "9.1-early-102"}


def explain(op, release, **options):
    return aiv.explain(op, release=release, **{"dtype": "int8", "size": 4} | options)


def test_releases_differ_in_their_kernels():
    default = {kernel.name for kernel in aiv.kernels()}
    narrow = {kernel.name for kernel in aiv.kernels() if kernel.dtype.itemsize < 8}
    cross_node = {kernel.name.replace("broadcast", "broadcast_cn") for kernel in aiv.kernels("broadcast")}
    expected = [narrow, narrow, narrow, default, default, default | cross_node]
    assert [{k.name for k in aiv.kernels(release=release)} for release in launcher.RELEASES] == expected
    assert [len(names) for names in expected] == [102, 102, 102, 126, 126, 138]
    assert tuple(aiv.mock.RELEASES) == launcher.RELEASES
    with pytest.raises(ValueError, match=r"release must be one of '8\.5', .*not 9\.0"):
        aiv.kernels(release=9.0)


def test_find_kernel_returns_the_record_of_a_release():
    old = launcher.find_kernel("aiv_all_reduce_half", release="8.5")
    assert (old.binary, old.layout.size) == ("hccl_aiv_op_ascend910B.o", 376)
    assert pickle.loads(pickle.dumps(old)) is old
    assert launcher.find_kernel("aiv_broadcast_cn_half").layout.name == "AivKernelArgsV3"
    with pytest.raises(ValueError, match=r"no kernel named 'aiv_all_gather_double' in CANN 9\.0"):
        launcher.find_kernel("aiv_all_gather_double", release="9.0")


@pytest.mark.parametrize(
    ("op", "options", "size", "offsets"),
    [
        ("all_reduce", {"count": 5}, 376, {"isOpBase": 304, "bufferSize": 312, "deterministic": 368}),
        ("all_gather_v", {"counts": [1, 2, 3, 4]}, 2944, {"recvCounts": 2680, "maxCount": 2936}),
        ("all_to_all_vc", SUPERPOD | {"send_count_matrix": [[1, 2, 3, 4]] * 4}, 24952, {"recvDispls": 18808}),
        ("all_gather", SUPERPOD | {"count": 5}, 136, {"isOpBase": 120, "step": 124, "deterministic": 128}),
    ],
)
def test_structs_of_8_5_lack_only_num_blocks_and_rma_info(op, options, size, offsets):
    old, new = explain(op, "8.5", **options), explain(op, "9.1-late", **options)
    assert (len(old.args), old.num_blocks) == (size, new.num_blocks)
    assert {name: old.kernel.layout.members[name].offset for name in offsets} == offsets
    assert old.fields == {name: v for name, v in new.fields.items() if name not in ("numBlocks", "rmaInfo")}
    assert launcher.unpack(old.args, release="8.5") == old.fields


@pytest.mark.parametrize("topology", [{}, A3, SUPERPOD, A3 | {"graph_mode": True}], ids=str)
def test_8_byte_types_are_planned_as_twice_as_many_uint32(topology):
    def list_calls(scale):
        counts, displs = [3 * scale, 0, scale, 2 * scale], [9 * scale, 0, 5 * scale, scale]
        yield "all_gather", {"count": 7 * scale}
        yield "all_to_all", {"count": 7 * scale}
        yield "all_to_all", {"count": 64 * KiB * scale}
        yield "all_to_all_vc", {"send_count_matrix": [counts] * 4}
        sides = {"send_counts": counts, "send_displs": displs, "recv_counts": counts, "recv_displs": displs}
        yield "all_to_all_v", sides
        if not topology:
            yield "all_gather_v", {"counts": counts, "displs": displs}

    for (op, call), (_, doubled_call) in zip(list_calls(1), list_calls(2), strict=True):
        launch = explain(op, "9.0", dtype="float64", **call, **topology)
        expected = explain(op, "9.0", dtype="uint32", **doubled_call, **topology)
        assert (launch.kernel, launch.args) == (expected.kernel, expected.args)
        assert "two uint32" in launch.deviation


@pytest.mark.parametrize(
    ("op", "options", "declining_releases"),
    [
        ("reduce_scatter", A3 | {"count": MiB}, set()),
        ("reduce_scatter", A3 | {"count": MiB + 1}, BEFORE_9_1),
        ("reduce_scatter", A3 | {"count": 2 * MiB}, BEFORE_9_1),
        ("reduce_scatter", A3 | {"count": 2 * MiB + 1}, set()),
        ("reduce_scatter", {"count": 2 * MiB}, set()),
        ("broadcast", {"count": 1}, WITH_102_KERNELS),
        ("broadcast", SUPERPOD | {"count": 1}, set(launcher.RELEASES) - {"9.2"}),
        ("reduce_scatter_v", {"counts": [190 * KiB] * 4}, WITH_102_KERNELS),
        ("reduce_scatter_v", {"counts": [190 * KiB + 1] * 4}, set()),
        ("all_reduce", {"count": 1, "deterministic": True}, set()),
        ("all_reduce", A3 | {"count": 1, "deterministic": True}, {"8.5"}),
        ("reduce_scatter", A3 | {"count": 1, "deterministic": True, "cores": 3}, BEFORE_9_1),
        ("all_gather", A3 | {"count": 1, "deterministic": True}, set()),
    ],
)
def test_call_is_declined_only_on_releases_with_the_defect(op, options, declining_releases):
    for release in launcher.RELEASES:
        if release in declining_releases:
            with pytest.raises(aiv.UnsupportedError, match=r"release|CANN 9\.2"):
                explain(op, release, **options)
        else:
            assert explain(op, release, **options).deviation is None


@pytest.mark.parametrize(("op", "one_pass"), [("all_gather", MiB), ("reduce_scatter", MiB // 4)])
def test_several_passes_use_one_block_per_peer_before_9_1(op, one_pass):
    for release in launcher.RELEASES:
        launches = [
            explain(op, release, count=c, buffer_size=MiB, **SUPERPOD) for c in (one_pass, one_pass + 1)
        ]
        assert [launch.num_blocks for launch in launches] == [16, 4 if release in BEFORE_9_1 else 16]


@pytest.mark.parametrize(
    ("size", "cores", "block_count", "deviates"),
    [(2, 48, 1, False), (8, 48, 7, False), (8, 6, 6, False), (8, 5, 4, True), (768, 48, 48, False)],
)
def test_cross_node_broadcast_has_one_block_per_receiver(size, cores, block_count, deviates):
    launch = explain("broadcast", "9.2", count=9, root=1, size=size, cores=cores, servers=min(size, 48), **A3)
    assert (launch.kernel.name, launch.num_blocks) == ("aiv_broadcast_cn_int8_t", block_count)
    assert (launch.fields["step"], launch.fields["root"], launch.fields["reduceOp"]) == (-1, 1, 255)
    assert (launch.deviation is not None) == deviates


def test_cross_node_broadcast_stays_within_its_buffer():
    options = SUPERPOD | {"buffer_size": MiB}
    assert explain("broadcast", "9.2", count=9 * MiB, size=6, **options).buffer_size == MiB
    assert explain("broadcast", "9.2", count=MiB, size=7, **options).buffer_size == MiB
    with pytest.raises(aiv.UnsupportedError, match="overruns"):
        explain("broadcast", "9.2", count=MiB + 1, size=7, **options)
    scratch = explain("broadcast", "9.2", count=20 * MiB, graph_mode=True, **options)
    assert (scratch.data_buffer, scratch.buffer_size) == ("scratch", 20 * MiB)
