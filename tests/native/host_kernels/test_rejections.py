"""Each launch that would hang or corrupt a device is rejected, with a message that names the cause."""

import re

import pytest

from tests.native.host_kernels.raw_device import DATA_BYTES, FLAG_BYTES, PRELOAD, GiB, KiB, MiB
from tests.native.host_kernels.raw_probe import At, Probe
from tests.support.processes import RemoteObject

NOWHERE = 0x1000
A3, SUPERPOD = {"device": "910_93"}, {"device": "910_93", "servers": 2}
GRAPH, DETERMINISTIC = {"graph_mode": True}, {"deterministic": True}


def call(op, *options, **keywords):
    """A good call of rank 1 of 4. Elements are bytes unless it says otherwise."""
    described = {
        "all_to_all_v": {"send_counts": [10] * 4, "recv_counts": [10] * 4},
        "all_to_all_vc": {"send_count_matrix": [[10] * 4] * 4},
        "reduce_scatter_v": {"counts": [10] * 4},
        "all_gather_v": {"counts": [10] * 4},
    }.get(op, {"count": 64})
    for option in (*options, keywords):
        described = described | option
    return {"op": op, "dtype": "int8", "size": 4, "rank": 1} | described


REDUCE, SCATTER, GATHER = call("all_reduce"), call("reduce_scatter"), call("all_gather")
BROADCAST, EXCHANGE = call("broadcast"), call("all_to_all")
EXCHANGE_V, EXCHANGE_VC = call("all_to_all_v"), call("all_to_all_vc")
SCATTER_V, GATHER_V = call("reduce_scatter_v"), call("all_gather_v")
LONG_SCATTER_V = call("reduce_scatter_v", counts=[3 * MiB] * 4)

# By name: a good call, the change to its launch, and a pattern of the message.
MEMBERS = {
    "short struct": (REDUCE, {"args_bytes": 136}, "136 bytes long.*AivKernelArgs, of 384"),
    "long struct": (REDUCE | SUPERPOD, {"args_bytes": 384}, "384 bytes long.*AivKernelArgsV3, of 136"),
    "no extras": (EXCHANGE_V, {"args_bytes": 384}, "AivExtraKernelArgs, of 2952"),
    "server extras": (EXCHANGE_V | SUPERPOD, {"args_bytes": 2952}, "AivExtraKernelArgsV2, of 24960"),
    "data type": (REDUCE, {"dataType": 4}, "dataType is 4, but this kernel's is 0"),
    "prod": (REDUCE, {"reduceOp": 1}, "reduceOp is 1"),
    "prod across servers": (SCATTER | SUPERPOD, {"reduceOp": 1}, "reduceOp is 1"),
    "no op": (SCATTER_V, {"reduceOp": 255}, "reduceOp is 255"),
    "tag 0": (REDUCE, {"tag": 0}, "tag is 0, outside 1 to 1000"),
    "tag 1001": (REDUCE, {"tag": 1001}, "tag is 1001"),
    "no ranks": (REDUCE, {"rankSize": 0}, "rankSize is 0"),
    "17 ranks": (REDUCE | A3, {"rankSize": 17}, "rankSize is 17, outside 1 to 16"),
    "769 ranks": (REDUCE | SUPERPOD, {"rankSize": 769}, "rankSize is 769, outside 1 to 768"),
    "9 ranks on 910B": (call("all_reduce", A3, size=9), {"devType": 2}, "rankSize is 9, but a 910B"),
    "9 ranks of _v": (GATHER_V, {"devType": 4, "rankSize": 9}, "rankSize is 9, but this kernel"),
    "rank": (REDUCE, {"rank": 4}, "rank is 4, but rankSize is 4"),
    "root": (BROADCAST, {"root": 4}, "root is 4"),
    "rdma": (REDUCE, {"aivRdmaStep": 0}, "aivRdmaStep is 0"),
    "device": (REDUCE, {"devType": 3}, "devType is 3"),
    "superpod on 910B": (EXCHANGE_V | SUPERPOD, {"devType": 2}, "only a 910_93"),
    "no servers": (REDUCE, {"serverNum": 0}, "serverNum is 0"),
    "two servers": (REDUCE | A3, {"serverNum": 2}, "serverNum is 2"),
    "two 910B servers": (EXCHANGE, {"serverNum": 2}, "serverNum is 2"),
    "op base": (REDUCE, {"isOpBase": 2}, "isOpBase is 2"),
    "strict level": (REDUCE, {"deterministic": 2}, "deterministic is 2"),
    "deterministic on 910_93": (REDUCE | A3, {"deterministic": 1}, "launch the _cn kernel"),
    "counter switch": (REDUCE | SUPERPOD, {"isEnableCounter": 256}, "isEnableCounter is 256"),
    "counter size": (REDUCE, {"counterMemSize": 0}, "counterMemSize is 0"),
    "step": (GATHER | SUPERPOD, {"step": 0}, "step is 0, but a group has 4"),
    "large all_to_all": (EXCHANGE, {"len": 512 * KiB}, "launch all_to_all_vc"),
    "graph all_to_all on 910B": (EXCHANGE, {"isOpBase": 0}, "launch all_to_all_vc"),
    "graph all_gather_v": (GATHER_V, {"isOpBase": 0}, "no graph mode"),
    "graph reduce_scatter_v": (SCATTER_V, {"isOpBase": 0}, "no graph mode"),
}
BLOCKS = {
    "not those started": (REDUCE, {"blocks": 8}, "numBlocks is 4, but the launch started 8"),
    "past the cores": (REDUCE, {"cores": 3}, "numBlocks is 4, but only 3 vector cores"),
    "small all_reduce": (REDUCE, {"numBlocks": 8}, "numBlocks is 8, .* needs 4$"),
    "large all_reduce": (call("all_reduce", count=16 * MiB), {"numBlocks": 4}, "needs 8$"),
    "large reduce_scatter": (call("reduce_scatter", A3, count=MiB + 1), {"numBlocks": 4}, "needs 8$"),
    "large reduce_scatter_v": (LONG_SCATTER_V, {"numBlocks": 4}, "needs 8$"),
    "large all_gather": (call("all_gather", count=700 * KiB + 1), {"numBlocks": 4}, "needs 5$"),
    "broadcast": (BROADCAST, {"numBlocks": 3}, "needs 4$"),
    "all_to_all_v": (EXCHANGE_V, {"numBlocks": 4}, "needs 8$"),
    "all_to_all_vc": (EXCHANGE_VC | A3, {"numBlocks": 4}, "needs 8$"),
    "graph all_to_all_v": (EXCHANGE_V | GRAPH, {"numBlocks": 8}, "needs 4$"),
    "two thirds": (
        call("all_reduce", DETERMINISTIC, count=MiB),
        {"numBlocks": 8},
        "needs 12 or one per rank",
    ),
    "broken group": (EXCHANGE_V | A3, {"numBlocks": 6}, "needs 16 or a smaller multiple"),
    "broken shared group": (GATHER | SUPERPOD | {"count": MiB}, {"numBlocks": 6}, "needs 16 at most"),
    "odd": (REDUCE | SUPERPOD, {"numBlocks": 3}, "needs 4 or a smaller even number"),
    "21 peers each": (call("all_reduce", A3, size=41, servers=3), {"numBlocks": 2}, "at most 20"),
}
COUNTS = {
    "len": (REDUCE, {"len": 1 << 35}, "len is 34359738368, past"),
    "len that wraps": (GATHER | SUPERPOD, {"len": 1 << 62}, "len is 4611686018427387904, past"),
    "send count": (EXCHANGE_V, {"sendCounts": {2: 2**64 - 1}}, r"sendCounts\[2\] is 18446744073709551615"),
    "displacement": (EXCHANGE_V, {"recvDispls": {3: 2**64 - 8}}, r"recvDispls\[3\] is 18446744073709551608"),
    "matrix": (EXCHANGE_VC, {"sendCountMatrix": {14: 1 << 63}}, r"sendCountMatrix\[14\]"),
    "own counts": (EXCHANGE_V, {"recvCounts": {1: 9}}, r"sendCounts\[1\] is 10, .*recvCounts\[1\] is 9"),
    "largest count": (GATHER_V, {"maxCount": 9}, "maxCount is 9, but the largest count is 10"),
    "largest row": (EXCHANGE_VC, {"maxCount": 10}, "maxCount is 10, but the largest row sum is 40"),
    "receives overlap": (
        EXCHANGE_V,
        {"recvDispls": {3: 9}},
        r"recvDispls\[0\] is 0 and recvDispls\[3\] is 9",
    ),
    "gathers overlap": (GATHER_V, {"recvDispls": {2: 19}}, r"recvDispls\[1\] is 10 and recvDispls\[2\]"),
    "staged too far": (SCATTER_V, {"sendDispls": {3: 16 * MiB - 9}}, "reach byte 16777217"),
    "32-bit displacement": (LONG_SCATTER_V, {"sendDispls": {3: 1 << 31}}, r"sendDispls\[3\].*32-bit"),
    "32-bit gather": (call("all_gather", count=MiB), {"len": 2**31 // 3 + 1}, "32-bit"),
    "32-bit graph": (GATHER | GRAPH, {"len": 1 << 29, "bufferSize": 1 << 29}, "32-bit"),
    "batches": (call("reduce_scatter", count=3 * MiB), {"len": 3 * GiB}, "sub-tags"),
    "broadcast batches": (BROADCAST, {"len": 6 * GiB}, "sub-tags"),
    "passes": (SCATTER | SUPERPOD, {"len": 8 * MiB, "bufferSize": KiB}, "sub-tags"),
}
BUFFERS = {
    "CCL for DATA": (
        REDUCE,
        {"bufferSize": 200 * MiB},
        f"bufferSize is 209715200.*DATA buffer, of {DATA_BYTES}",
    ),
    "input for DATA": (REDUCE | A3 | GRAPH, {"bufferSize": 64}, "DATA buffer"),
    "DATA for input": (
        REDUCE | A3 | GRAPH,
        {"devType": 2},
        r"buffersIn\[1\] .* peers read this launch's input",
    ),
    "CCL for all_to_all": (EXCHANGE, {"bufferSize": 255}, "bufferSize is 255, .* needs 256 bytes of CCL"),
    "CCL for all_to_all_v": (EXCHANGE_V, {"bufferSize": 380 * KiB - 1}, "needs 389120 bytes of CCL"),
    "CCL for all_to_all_vc": (EXCHANGE_VC | A3, {"bufferSize": 380 * KiB - 1}, "needs 389120 bytes of CCL"),
    "no CCL": (BROADCAST, {"bufferSize": 0}, "bufferSize is 0"),
    "short input": (SCATTER | GRAPH, {"bufferSize": 255}, "needs 256 bytes of input"),
    "short scratch": (REDUCE | SUPERPOD | GRAPH, {"bufferSize": 152}, "needs 153 bytes of scratch"),
    "short tree": (SCATTER | A3 | GRAPH | DETERMINISTIC, {"bufferSize": 511}, "needs 512 bytes of scratch"),
}
ADDRESSES = {
    "null input": (REDUCE, {"input": 0}, "input is 0x0, where a kernel cannot read 64"),
    "null output": (EXCHANGE_V, {"output": 0}, "output is 0x0, where a kernel cannot write 40"),
    "short input": (SCATTER, {"input": At("input", 1)}, "input is .* cannot read 256"),
    "short output": (GATHER, {"output": At("output", 1)}, "output is .* cannot write 256"),
    "input that wraps": (REDUCE, {"input": 2**64 - 8}, "input is 0xfffffffffffffff8"),
    "data": (REDUCE, {"buffersIn": {2: NOWHERE}}, r"buffersIn\[2\] is 0x1000, where 37748736 bytes"),
    "short data": (BROADCAST, {"bufferSize": 200 * MiB + 1}, r"buffersIn\[0\] .* not mapped"),
    "data that wraps": (BROADCAST, {"bufferSize": 2**64 - 1}, r"buffersIn\[0\] .* not mapped"),
    "peer's input": (EXCHANGE_V | GRAPH, {"buffersIn": {3: 0}}, r"buffersIn\[3\] is 0x0"),
    "flag": (REDUCE, {"buffersOut": {3: 0}}, rf"buffersOut\[3\] is 0x0, where {FLAG_BYTES} bytes"),
    "short flag": (REDUCE, {"buffersOut": {0: At("buffersOut", 64, 0)}}, r"buffersOut\[0\] .* not mapped"),
    "odd flag": (REDUCE, {"buffersOut": {0: At("buffersIn", 8, 1)}}, "not aligned to 64"),
    "flag in data": (REDUCE, {"buffersOut": {0: At("buffersIn", 64, 0)}}, "that rank's data buffer"),
    "one flag twice": (REDUCE, {"buffersOut": {0: At("buffersOut", 0, 1)}}, "this rank's own FLAG"),
    "table": (REDUCE | SUPERPOD, {"buffersOut": {1: 0}}, "the INFO table, is 0x0"),
    "short table": (REDUCE | SUPERPOD, {"buffersOut": {1: At("buffersOut", 8, 1)}}, "where 80 bytes"),
    "odd table": (REDUCE | SUPERPOD, {"buffersOut": {1: At("buffersOut", 4, 1)}}, "not aligned to 8"),
    "another's table": (REDUCE | SUPERPOD, {"rank": 2}, "the INFO table gives this rank"),
    "data in table": (EXCHANGE | SUPERPOD, {"info": {4: NOWHERE}}, r"table's data buffer\[2\] is 0x1000"),
    "flag in table": (EXCHANGE_V | SUPERPOD, {"info": {7: 0}}, r"table's FLAG\[3\] is 0x0"),
    "head counter": (REDUCE, {"headCounterAddr": 0}, "headCounterAddr is 0x0"),
    "tail counter": (REDUCE, {"tailCounterAddr": At("tailCounterAddr", 1)}, "tailCounterAddr .* not aligned"),
    "add-one cell": (REDUCE | SUPERPOD, {"addOneAddr": NOWHERE}, "addOneAddr is 0x1000"),
}
SHIFTED = {"len": 8, "output": At("input", 4)}
OVERLAPS = {
    "all_reduce": (REDUCE, SHIFTED, "would corrupt"),
    "small graph all_reduce": (REDUCE | GRAPH, {"output": At("input")}, "would corrupt"),
    "reduce_scatter": (SCATTER, {"output": At("input")}, "would corrupt"),
    "large tree": (
        call("reduce_scatter", DETERMINISTIC, count=MiB // 4),
        {"output": At("input", MiB // 4)},
        "would corrupt",
    ),
    "reduce_scatter_v": (SCATTER_V, {"output": At("input")}, "would corrupt"),
    "all_gather": (GATHER, {"input": At("output")}, "would corrupt"),
    "all_gather_v": (GATHER_V, {"input": At("output", 11)}, "would corrupt"),
    "all_to_all": (EXCHANGE, {"output": At("input")}, "would corrupt"),
    "all_to_all_v": (EXCHANGE_V, {"output": At("input")}, "would corrupt"),
    "all_to_all_vc": (EXCHANGE_VC, {"output": At("input")}, "would corrupt"),
    "broadcast": (BROADCAST, SHIFTED, "a broadcast has one buffer"),
    "output in flag": (REDUCE, {"output": At("buffersOut", 64, 1)}, "output .* this rank's FLAG"),
    "input in flag": (REDUCE, {"input": At("buffersOut", 64, 1)}, "input .* this rank's FLAG"),
    "output in data": (REDUCE, {"output": At("buffersIn", 0, 1)}, "output .* this rank's data buffer"),
    "input in data": (REDUCE, {"input": At("buffersIn", 0, 1)}, "input .* this rank's data buffer"),
}
SMALL_CCL = {"buffer_size": MiB}
HAZARDS = {
    "deterministic reduce_scatter": (
        call("reduce_scatter", DETERMINISTIC, count=2 * MiB),
        {"len": 2 * MiB + 1},
        "deterministic is 1, len is 2097153 and rankSize is 4",
    ),
    "short last broadcast pass": (
        call("broadcast", SMALL_CCL, count=MiB + 380 * KiB + 1),
        {"len": MiB + 380 * KiB},
        "bufferSize is 1048576, so the last pass has 389120 bytes",
    ),
    "empty all_reduce slice": (
        call("all_reduce", count=16 * MiB + 288, buffer_size=16 * MiB),
        {"bufferSize": 16 * MiB},
        "last pass has 288 bytes, which leaves one of 4 ranks an empty slice",
    ),
    "zero pass size": (
        call("all_reduce", SUPERPOD, GRAPH, count=1),
        {"bufferSize": 127},
        "bufferSize is 127, .* is 0 elements",
    ),
    "zero deterministic pass size": (
        call("all_reduce", SUPERPOD, GRAPH, DETERMINISTIC, count=1),
        {"bufferSize": 32},
        "bufferSize is 32, .* is 0 elements",
    ),
    "more ranks than blocks": (
        call("all_gather", SUPERPOD, SMALL_CCL, count=MiB, cores=2),
        {"len": MiB + 1},
        "waits for rankSize 4 blocks, but step is 2",
    ),
}
GROUPS = {
    "hazard": HAZARDS,
    "member": MEMBERS,
    "blocks": BLOCKS,
    "count": COUNTS,
    "buffer": BUFFERS,
    "address": ADDRESSES,
    "overlap": OVERLAPS,
}
REJECTIONS = {f"{group}: {name}": row for group, rows in GROUPS.items() for name, row in rows.items()}

HARMLESS = {
    "sends overlap": (EXCHANGE_V, {"sendDispls": [0, 0, 0, 0]}),
    "an empty receive within another": (EXCHANGE_V, {"recvCounts": {0: 0}, "recvDispls": [25, 30, 20, 10]}),
    "nothing to move": (EXCHANGE_V, {"sendCounts": [], "recvCounts": [], "input": 0, "output": 0}),
    "interleaved buffers": (
        EXCHANGE_V,
        {"sendCounts": [5] * 4, "recvCounts": [5] * 4, "output": At("input", 5)},
    ),
    "large graph all_reduce in place": (REDUCE | GRAPH | {"count": 190 * KiB + 1}, {"output": At("input")}),
    "small tree in place": (SCATTER | DETERMINISTIC, {"output": At("input", 64)}),
    "one block per rank": (REDUCE | DETERMINISTIC, {"numBlocks": 4}),
    "last tag": (REDUCE, {"tag": 1000}),
    "staged to the end": (call("reduce_scatter_v", displs=[0, 10, 20, 16 * MiB - 10]), {}),
    "members that the kernel never reads": (EXCHANGE_V, {"root": 99, "reduceOp": 1, "len": 2**64 - 1}),
    "slots past the last rank": (REDUCE, {"rankSize": 3, "numBlocks": 3, "buffersOut": {3: NOWHERE}}),
    "counters off": (REDUCE, {"isEnableCounter": 0, "counterMemSize": 0, "headCounterAddr": 0}),
}


@pytest.mark.parametrize(("good", "changes", "pattern"), REJECTIONS.values(), ids=REJECTIONS)
def test_unsafe_launch_is_rejected(probe, good, changes, pattern):
    assert probe.call("try_plan", good) is None
    assert re.search(pattern, probe.call("try_plan", good, changes) or "accepted", re.MULTILINE)


@pytest.mark.parametrize(("good", "changes"), HARMLESS.values(), ids=HARMLESS)
def test_harmless_launch_is_accepted(probe, good, changes):
    assert probe.call("try_plan", good, changes) is None


def test_cross_node_all_reduce_needs_memory_up_to_its_last_write(probe):
    overrunning = call("all_reduce", SUPERPOD, SMALL_CCL, dtype="float32", count=MiB // 4 - 1)
    assert probe.call("try_plan", overrunning) is None
    assert f"where {MiB + 8} bytes of device memory" in probe.call("try_plan_without_padding", overrunning)
    assert probe.call("try_plan_without_padding", overrunning | {"count": MiB // 4 - 3}) is None


DEFAULT_PLAN = {"release": "9.1-late"}
UNCERTAIN_SCATTER = call("reduce_scatter", A3, DEFAULT_PLAN, count=MiB + 1)
LOOPING_GATHER = call("all_gather", SUPERPOD, SMALL_CCL, count=MiB + 1)
CROSS_NODE_BROADCAST = call("broadcast", SUPERPOD, size=8)
# By release: a call, the change to its launch, and a pattern of the message.
RELEASE_REJECTIONS = {
    "8.5": [
        (REDUCE, {"args_bytes": 384}, "384 bytes long.*AivKernelArgs, of 376"),
        (REDUCE | SUPERPOD, {"isOpBase": 4}, "isOpBase is 4"),
        (REDUCE | SUPERPOD, {"deterministic": 1}, "lack pipeline barriers"),
        (call("reduce_scatter", A3, count=3 * MiB), {"len": 2 * MiB}, "some builds"),
        (LOOPING_GATHER, {"blocks": 16}, "race in the last one"),
    ],
    "9.0": [
        (REDUCE, {"args_bytes": 376}, "376 bytes long.*AivKernelArgs, of 384"),
        (REDUCE | A3 | DETERMINISTIC, {"numBlocks": 2}, "reduces in another order"),
        (UNCERTAIN_SCATTER, {}, "some builds"),
        (
            call("reduce_scatter", SUPERPOD, SMALL_CCL, count=MiB // 4 + 1),
            {"numBlocks": 16},
            "race in the last",
        ),
        (BROADCAST | DEFAULT_PLAN, {}, "no pipeline barrier"),
    ],
    "9.1-early-102": [
        (BROADCAST | DEFAULT_PLAN, {}, "no pipeline barrier"),
        (SCATTER_V | DEFAULT_PLAN, {}, "no pipeline barrier"),
    ],
    "9.2": [
        (CROSS_NODE_BROADCAST, {"numBlocks": 8}, "needs 7 or fewer"),
        (CROSS_NODE_BROADCAST, {"numBlocks": 3}, "needs an even numBlocks"),
        (CROSS_NODE_BROADCAST | {"count": MiB + 1}, {"bufferSize": MiB}, "overruns the buffer"),
        (CROSS_NODE_BROADCAST | GRAPH, {"bufferSize": 63}, "needs 64 bytes of scratch"),
    ],
}


@pytest.mark.parametrize("release", RELEASE_REJECTIONS)
def test_launch_that_a_release_rules_out_is_rejected(release):
    with RemoteObject(Probe, release, preload=PRELOAD) as probe:
        for described, changes, pattern in RELEASE_REJECTIONS[release]:
            assert not changes or probe.call("try_plan", described) is None
            assert re.search(pattern, probe.call("try_plan", described, changes) or "accepted"), pattern
