"""Raw launches: what reaches the runtime, and each result that the runtime can return."""

import contextlib
import ctypes
import random
import threading

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import launcher, mock

LAUNCH = "aclrtLaunchKernelWithHostArgs"
KERNEL = "aiv_all_gather_half"
ARGS = launcher.pack(KERNEL, rankSize=2, numBlocks=2)


@pytest.fixture
def stream(acl):
    """A capturing stream, so that what is launched on it never runs."""
    stream = acl.create_stream()
    acl.aclmdlRICaptureBegin(stream, 2)
    yield stream
    acl.aclmdlRIDestroy(acl.get_output("aclmdlRICaptureEnd", stream))


def launch(stream, kernel=KERNEL, args=ARGS, **options):
    launcher.launch(kernel, args, stream=stream, runtime="mock", **options)


def enable_op_info_cache(acl, stream):
    acl.aclrtSetStreamAttribute(stream, 4, (ctypes.c_uint32 * 4)(1))


def create_random_fields(kernel, rng):
    def draw(member):
        return rng.getrandbits(8 * member.itemsize - member.signed)

    members = kernel.layout.members.values()
    return {m.name: [draw(m) for _ in range(m.entries)] if m.entries else draw(m) for m in members}


def test_launch_makes_hccls_calls_with_its_attributes(stream):
    with mock.record() as recording:
        launch(stream, timeout=60)
    assert recording.names == [
        "aclrtGetResInCurrentThread",
        "aclrtGetOpTimeOutInterval",
        LAUNCH,
        "aclmdlRICaptureGetInfo",
        "aclrtGetStreamAttribute",
    ]
    [seen] = recording.launches
    assert (seen.kernel, seen.num_blocks, seen.args, seen.stream) == (KERNEL, 2, ARGS, stream)
    assert list(seen.attributes.items()) == [
        ("schedule_mode", 1),
        ("timeout_us", 60_000_000),
        ("engine_type", 1),
    ]


def test_every_member_of_every_kernel_passes_through(stream):
    rng = random.Random(0)
    sent = []
    with mock.record() as recording:
        for kernel in aiv.kernels():
            fields = create_random_fields(kernel, rng)
            fields |= {"dataType": kernel.data_type.code, "rank": 1, "rankSize": 2, "numBlocks": 48}
            sent.append((kernel.name, fields))
            launch(stream, kernel.stub_key, launcher.pack(kernel, **fields))
    assert [(seen.kernel, launcher.unpack(seen.args)) for seen in recording.launches] == sent


@pytest.mark.parametrize(
    ("device_name", "options"),
    [
        ("910B", {}),
        ("910B", {"graph_mode": True}),
        ("910_93", {"deterministic": True}),
        ("910_93", {"deterministic": True, "graph_mode": True}),
    ],
)
def test_explained_launch_runs_on_device_addresses(acl, device_name, options):
    mock.imitate(device_name)
    ranks, shares = range(2), np.arange(16, dtype=np.int32).reshape(2, 8) ** 2
    call = {"dtype": "int32", "size": 2, "count": 4, "device": device_name, "buffer_size": 1 << 20, **options}
    plans = [aiv.explain("reduce_scatter", rank=rank, **call) for rank in ranks]
    inputs, outputs = [acl.upload_array(share) for share in shares], [acl.allocate(16) for _ in ranks]
    data = inputs if plans[0].data_buffer == "input" else [acl.allocate(plan.buffer_size) for plan in plans]
    flags = [acl.allocate(4 << 20) for _ in ranks]
    info = acl.upload_array(np.array([data[0], flags[0], data[1], flags[1], 0, 0], np.uint64))
    cells = [acl.upload_array(np.array([0, 0, 1], np.int32)) for _ in ranks]
    streams = [acl.create_stream() for _ in ranks]
    for rank, plan in enumerate(plans):
        counters = [cells[rank] + offset for offset in (0, 4, 8)]
        bound = plan.with_addresses(
            input=inputs[rank], output=outputs[rank], data=data, flags=flags, info=info, counters=counters
        )
        launch(streams[rank], bound.kernel, bound.args, timeout=60)
    for rank in ranks:
        acl.aclrtSynchronizeStream(streams[rank])
        assert acl.read_array(outputs[rank], 4, np.int32).tolist() == shares.sum(0)[4 * rank :][:4].tolist()
        assert acl.read_array(cells[rank], 3, np.int32).tolist() == [1, 1, 1]


def generate_random_plans(rng, tries):
    """Near the size thresholds, on each kind of machine."""
    edges_kib = (1, 28, 112, 190, 380, 512, 570, 700, 760, 1024, 2048, 8192, 16384)
    machines = [("910B", 2, 1), ("910B", 7, 1), ("910_93", 3, 1), ("910_93", 14, 1), ("910_93", 18, 2)]
    for op in rng.choices(sorted({kernel.op for kernel in aiv.kernels()}), k=tries):
        name, size, servers = rng.choice(machines)
        count = 1024 * rng.choice(edges_kib) // rng.choice([2, 2 * size]) + rng.choice([-1, 0, 1])
        call = {
            "all_to_all_v": {"send_counts": [count] * size, "recv_counts": [count] * size},
            "all_to_all_vc": {"send_count_matrix": [[count] * size] * size},
        }.get(op, {"counts": [count] * size} if op.endswith("_v") else {"count": count})
        call |= {"device": name, "size": size, "servers": servers, "cores": rng.choice([48, 40, 20, 9])}
        call |= {"deterministic": rng.random() < 0.3, "graph_mode": rng.random() < 0.3}
        with contextlib.suppress(aiv.UnsupportedError):
            yield aiv.explain(op, dtype="half", **call), call


def test_planned_launches_pass_kernel_validation(acl):
    """They check a launch by rules of their own. One that they accept waits for absent peers."""
    source, target, staging = (acl.allocate(1 << 30) for _ in range(3))
    flags = [acl.allocate(4 << 20), *[acl.allocate(4 << 20)] * 18]
    tables = {
        data: acl.upload_array(np.array([[data, flag] for flag in flags], np.uint64))
        for data in (source, staging)
    }
    stream = acl.create_stream()
    accepted = set()
    for plan, call in generate_random_plans(random.Random(0), 500):
        data, size = source if plan.data_buffer == "input" else staging, call["size"]
        output = source if plan.kernel.op == "broadcast" else target
        bound = plan.with_addresses(
            input=source, output=output, data=[data] * size, flags=flags[:size], info=tables[data]
        )
        mock.imitate(call["device"], vector_cores=call["cores"])
        launch(stream, bound.kernel, bound.args)
        waited = acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 1)
        assert waited in (0, 507046), (call, acl.take_message())
        acl.unchecked.aclrtStreamAbort(stream)
        acl.unchecked.aclrtSynchronizeStream(stream)
        acl.unchecked.aclrtMemset(flags[0], 4 << 20, 0, 4 << 20)
        accepted.add(plan.kernel)
    assert accepted == set(aiv.kernels(dtype="half"))


def test_default_stream_is_not_queried_for_capture(acl):
    with mock.record() as recording:
        launch(None)
    assert recording.names[-1] == LAUNCH
    assert recording.launches[0].attributes["timeout_us"] == 1_091_000_000
    assert acl.unchecked.aclrtSynchronizeStream(0) == 507035  # Its addresses are null.


def test_stale_handle_is_fetched_again_once(stream):
    with mock.record() as recording, mock.fail(LAUNCH, 107017):
        launch(stream)
        launch(stream)
    steps = [name for name in recording.names if name in (LAUNCH, "aclrtBinaryGetFunction")]
    assert steps == [LAUNCH, "aclrtBinaryGetFunction", LAUNCH, LAUNCH]
    assert len(recording.launches) == 2


@pytest.mark.parametrize(
    ("failures", "code", "message", "queued"),
    [
        ({"aclrtGetResInCurrentThread": 107002}, 15, "ACL_ERROR_RT_CONTEXT_NULL", 0),
        ({"aclrtGetOpTimeOutInterval": 507000}, 15, "ACL_ERROR_RT_INTERNAL_ERROR", 0),
        ({LAUNCH: 207001}, 15, f"cannot launch {KERNEL}: .*ACL_ERROR_RT_MEMORY_ALLOCATION", 0),
        ({LAUNCH: 107017}, 15, "ACL_ERROR_RT_INVALID_HANDLE", 0),
        ({LAUNCH: 107017, "aclrtBinaryGetFunction": 107000}, 6, "ACL_ERROR_RT_PARAM_INVALID", 0),
        ({"aclmdlRICaptureGetInfo": 507000}, 15, f"{KERNEL} is queued, but", 1),
        ({"aclrtGetStreamAttribute": 507000}, 15, f"{KERNEL} is queued, but", 1),
        ({"aclrtCacheLastTaskExtendInfo": 507000}, 15, f"{KERNEL} is queued, but", 1),
    ],
)
def test_acl_failure_reports_code_name_and_runtime_message(acl, stream, failures, code, message, queued):
    enable_op_info_cache(acl, stream)
    with contextlib.ExitStack() as stack:
        for function, result in failures.items():
            stack.enter_context(mock.fail(function, result, times=None, message=f"trouble in {function}"))
        recording = stack.enter_context(mock.record())
        with pytest.raises(aiv.HcclError, match=message) as raised:
            launch(stream, timeout=5, communicator="world")
    assert raised.value.code == code
    assert f"{function} failed" in str(raised.value) and str(raised.value).count("trouble in") == 1
    assert len(recording.launches) == queued
    assert recording.names.count(LAUNCH) <= 2


@pytest.mark.parametrize("function", ["aclmdlRICaptureGetInfo", "aclrtCacheLastTaskExtendInfo"])
def test_launch_succeeds_without_op_info_cache(acl, stream, function):
    enable_op_info_cache(acl, stream)
    with mock.record() as recording, mock.fail(function, 207000) as failure:
        launch(stream, communicator="world")
    assert (failure.count, len(recording.launches)) == (1, 1)


def test_op_info_is_cached_only_under_capture_when_enabled(acl, stream):
    idle = acl.create_stream()
    enable_op_info_cache(acl, idle)
    with mock.record() as recording:
        launch(idle, communicator="not captured")
        launch(stream, communicator="not asked")
        enable_op_info_cache(acl, stream)
        launch(stream, communicator="world")
    [call] = [call for call in recording.calls if call.name == "aclrtCacheLastTaskExtendInfo"]
    assert (call.result, call.args["infoSize"]) == (0, len("world"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dataType": 4}, "needs dataType 3, not 4"),
        ({"rank": 2}, "rank below rankSize 2"),
        ({"rankSize": 0}, "rankSize from 1 to 16"),
        ({"rankSize": 17}, "rankSize from 1 to 16"),
        ({"rankSize": 769, "aivRdmaStep": 0}, "rankSize from 1 to 768"),
        ({"numBlocks": 0}, "numBlocks from 1 to 48"),
        ({"numBlocks": 65538}, "numBlocks from 1 to 48"),
        ({"numBlocks": 41}, "may use 40 vector cores"),
    ],
)
def test_arguments_that_would_hang_a_device_are_rejected(stream, change, reason):
    mock.imitate(vector_cores=40)
    with mock.record() as recording, pytest.raises(ValueError, match=reason):
        launch(stream, args=launcher.pack(KERNEL, **launcher.unpack(ARGS) | change))
    assert LAUNCH not in recording.names


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        ({"kernel": "aiv_all_gather_cn_half"}, ValueError, "takes 136 bytes of arguments, not 384"),
        ({"kernel": "aiv_allgather_half"}, ValueError, f"did you mean {KERNEL}"),
        ({"kernel": 7}, ValueError, "stub key 0x7"),
        ({"kernel": None}, TypeError, "a name or a stub key"),
        ({"args": b""}, ValueError, "0 bytes are not"),
        ({"args": "text"}, TypeError, "bytes-like"),
        ({"stream": -1}, ValueError, "stream must be"),
        ({"stream": 0xDEADBEEF}, aiv.HcclError, "ACL_ERROR_RT_INVALID_HANDLE"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"communicator": 3}, TypeError, "communicator"),
    ],
)
def test_launch_rejects_invalid_parameters(stream, change, error, reason):
    with pytest.raises(error, match=reason):
        launch(**{"stream": stream} | change)


@pytest.mark.parametrize(
    ("fields", "error", "reason"),
    [
        ({"step": 1}, TypeError, "no member 'step'"),
        ({"rank": 2**32}, ValueError, "rank must be from 0 to 4294967295"),
        ({"tag": 2**31}, ValueError, "tag must be from -2147483648"),
        ({"buffersIn": [0] * 17}, ValueError, "holds 16 entries"),
        ({"buffersIn": 5}, TypeError, "sequence"),
        ({"buffersIn": [1.5]}, TypeError, r"buffersIn\[0\]"),
    ],
)
def test_pack_rejects_invalid_members(fields, error, reason):
    with pytest.raises(error, match=reason):
        launcher.pack(KERNEL, **fields)


def test_fuzzed_arguments_are_launched_exactly_or_rejected(stream):
    rng = random.Random(1)
    accepted = []
    with mock.record() as recording:
        for kernel in rng.choices(aiv.kernels(), k=600):
            args = bytearray(launcher.pack(kernel, rankSize=4, numBlocks=4))
            for _ in range(rng.choice([1, 8, 64])):
                args[rng.randrange(min(len(args), 512))] = rng.randrange(256)
            fields = launcher.unpack(args)
            assert launcher.unpack(launcher.pack(kernel, **fields)) == fields
            with contextlib.suppress(ValueError):
                launch(stream, kernel, args)
                accepted.append(args)
                assert fields["rank"] < fields["rankSize"] <= 768 and 0 < fields["numBlocks"] <= 48
    assert [seen.args for seen in recording.launches] == accepted
    assert 100 < len(accepted) < 600


def test_concurrent_registration_never_exposes_partial_table(stream):
    def toggle_registration():
        for _ in range(30):
            launcher.register(runtime="mock")
            launcher.unregister(runtime="mock")
        launcher.register(runtime="mock")

    with mock.record() as recording:
        thread = threading.Thread(target=toggle_registration)
        thread.start()
        while thread.is_alive():
            try:
                launch(stream)
            except aiv.HcclError as error:
                assert "not registered" in str(error)
        launch(stream)
    assert {call.result for call in recording.calls if call.name == LAUNCH} == {0}
