import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import pytest

import pyhccl_aiv as aiv
from tests.native.mock_acl.runtime import pack_words


def test_record_collects_calls_and_launches_of_every_thread(acl):
    stream = acl.open_stream()
    function = acl.get_function("append")
    with aiv.mock.record() as outer:
        log = acl.allocate(100)
        with aiv.mock.record() as inner:
            ThreadPoolExecutor().submit(acl.unchecked.aclrtSetDevice, 99).result()
        acl.launch_kernel(function, stream, log, 2**64 - 1, blocks=3, attributes=[(1, 1), (8, 2**33), (3, 1)])
        assert outer.names == ["aclrtMalloc", "aclrtSetDevice", "aclrtLaunchKernelWithHostArgs"]
        key = acl.export_memory(log, 100, to=[1, 2]).decode()
        acl.unchecked.aclInit(b'/no/"such"\n\xff\xc3\xa9')
    acl.aclrtFree(log)

    assert inner.calls == [("aclrtSetDevice", 107001, {"deviceId": 99})]
    assert outer.calls[0] == ("aclrtMalloc", 0, {"devPtr": log, "size": 100, "policy": 0})
    assert outer.calls[-2].args == {"key": key, "pid": [1, 2], "num": 2}
    assert outer.calls[-1].args == {"configPath": os.fsdecode(b'/no/"such"\n\xff\xc3\xa9')}
    attributes = {"schedule_mode": 1, "timeout_us": 2**33, "engine_type": 1}
    assert outer.launches == [("append", 3, attributes, pack_words(log, 2**64 - 1), stream, False)]


def test_injection_counts_calls_and_ends_with_its_block(acl):
    acl.open_stream()

    def allocate():
        return acl.unchecked.aclrtMalloc(byref(c_void_p()), 8, 0)

    with aiv.mock.fail("aclrtMalloc", "ACL_ERROR_RT_DEVICE_OOM", after=1, times=2, message="full") as failure:
        assert [allocate() for _ in range(4)] == [0, 207018, 207018, 0]
    assert failure.count == 2
    assert acl.take_message() == "aclrtMalloc: full\naclrtMalloc: full"
    with aiv.mock.fail("aclrtMalloc", 5, times=None):
        assert {allocate() for _ in range(50)} == {5}
    assert allocate() == 0
    assert aiv.mock.resources().allocations == 3


def test_every_function_can_be_failed_and_recorded(acl):
    names = [
        name
        for name in vars(acl.unchecked)
        if name.startswith(("acl", "rt")) and name != "aclGetRecentErrMsg"
    ]
    assert len(names) > 45
    for name in names:
        function = getattr(acl.unchecked, name)
        with aiv.mock.record() as recording, aiv.mock.fail(name, 507000):
            assert function(*[0] * len(function.argtypes)) == (None if name == "aclrtGetSocName" else 507000)
        (call,) = recording.calls
        assert (call.name, call.result, len(call.args)) == (name, 507000, len(function.argtypes))


def test_resources_counts_live_objects(acl):
    stream = acl.open_stream()
    acl.export_memory(acl.allocate())
    acl.get_output("aclrtMallocHost", after=(8,))
    acl.load_binary(acl.kernel_file)
    acl.aclmdlRICaptureBegin(stream, 0)
    acl.create_event()
    assert aiv.mock.resources() == aiv.mock.Resources(1, 1, 1, 0, 1, 1, 1, 1)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: aiv.mock.imitate("310P"), "device must be .* not '310P'"),
        (lambda: aiv.mock.imitate(server=-1), "server must be from 0"),
        (lambda: aiv.mock.imitate(vector_cores=0), "vector_cores must be from 1"),
        (lambda: aiv.mock.imitate(master_ids=[0] * 17), "master ids must be from 0 to 16"),
        (lambda: aiv.mock.home("9.1"), "release must be one of '8.5', .* not '9.1'"),
        (lambda: aiv.mock.override_link(0, 1, "NVLink").__enter__(), "link must be one of 'HCCS'"),
        (
            lambda: aiv.mock.override_link(0, 16, "PIX").__enter__(),
            "physical id must be from 0 to 15, not 16",
        ),
        (lambda: aiv.mock.block_stream(8).__enter__(), "is not a live stream"),
        (lambda: aiv.mock.fail("aclrtMaloc", 1).__enter__(), "'aclrtMaloc' is not an ACL function"),
        (lambda: aiv.mock.fail("aclrtMalloc", "OOM").__enter__(), "unknown ACL error 'OOM'"),
        (lambda: aiv.mock.fail("aclrtMalloc", 0).__enter__(), "means success"),
    ],
)
def test_invalid_control_argument_names_the_cause(use, message):
    with pytest.raises(ValueError, match=message):
        use()
