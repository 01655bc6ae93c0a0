import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int32, c_int64, c_uint32, c_uint64, c_void_p

import pytest

from pyhccl_aiv import mock


def test_init_and_version_query_return_cann_codes(acl):
    assert acl.unchecked.aclInit(b"/no/such/config.json") == 100003
    assert [acl.unchecked.aclInit(None), acl.unchecked.aclInit(None)] == [0, 100002]
    assert acl.get_output("aclsysGetVersionNum", b"runtime", ctype=c_int32) == 90100000
    assert acl.unchecked.aclsysGetVersionNum(b"toolkit", byref(c_int32())) == 100000


def test_messages_are_newest_first_bounded_and_per_thread(acl):
    for device in range(100, 200):
        assert acl.unchecked.aclrtSetDevice(device) == 107001
    assert ThreadPoolExecutor().submit(acl.take_message).result() == ""
    lines = acl.take_message().splitlines()
    assert lines[:2] == [f"aclrtSetDevice: there is no device {n}: 8 are visible" for n in (199, 198)]
    assert len(lines) == 8
    assert acl.unchecked.aclGetRecentErrMsg() is None


def test_contexts_are_counted_and_belong_to_threads(acl):
    assert acl.unchecked.aclrtGetCurrentContext(byref(c_void_p())) == 107002
    assert acl.unchecked.aclrtResetDevice(3) == 507007
    assert acl.unchecked.aclrtResetDevice(-1) == 107001
    stream = acl.open_stream(3)
    context = acl.get_output("aclrtGetCurrentContext")

    def adopt():
        assert acl.unchecked.aclrtGetDevice(byref(c_int32())) == 107002
        acl.aclrtSetCurrentContext(context)
        return acl.get_output("aclrtGetDevice", ctype=c_int32)

    assert ThreadPoolExecutor().submit(adopt).result() == 3
    acl.aclrtSetDevice(3)
    acl.aclrtResetDevice(3)
    acl.aclrtSynchronizeStream(stream)
    acl.aclrtResetDevice(3)
    assert acl.unchecked.aclrtGetDevice(byref(c_int32())) == 107002
    assert acl.unchecked.aclrtSetCurrentContext(context) == 107017
    acl.aclrtSetDevice(3)
    assert acl.unchecked.aclrtSynchronizeStream(stream) == 107017


@pytest.mark.parametrize(
    ("device", "cores", "name", "count"),
    [
        ("910B", 48, b"Ascend910B1", 8),
        ("910B", 40, b"Ascend910B3", 8),
        ("910_93", 48, b"Ascend910_9391", 16),
        ("910_93", 40, b"Ascend910_9372", 16),
        ("A3", 48, b"Ascend910_9391", 16),
        ("Ascend910B3", 40, b"Ascend910B3", 8),
    ],
)
def test_imitate_sets_device_properties(acl, device, cores, name, count):
    mock.imitate(device, server=2, vector_cores=cores, timeout_interval_us=500, master_ids=[0, 9])
    assert acl.unchecked.aclrtGetSocName() == name
    assert acl.get_output("aclrtGetDeviceCount", ctype=c_uint32) == count
    info = [acl.get_output("aclrtGetDeviceInfo", 1, attr, ctype=c_int64) for attr in (201, 401, 403, 404)]
    assert info == [cores, 9, 2 << 22 | 1, 2]
    assert acl.unchecked.aclrtGetDeviceInfo(count, 201, byref(c_int64())) == 107000
    assert acl.unchecked.aclrtGetDeviceInfo(0, 7777, byref(c_int64())) == 107000
    acl.aclrtSetDevice(count - 1)
    assert acl.get_output("aclrtGetResInCurrentThread", 1, ctype=c_uint32) == cores
    assert acl.unchecked.aclrtGetResInCurrentThread(2, byref(c_uint32())) == 107000
    assert acl.get_output("aclrtGetOpTimeOutInterval", ctype=c_uint64) == 500
    mock.imitate()
    assert acl.get_output("aclrtGetOpTimeOutInterval", ctype=c_uint64) == 4294967
    acl.aclrtResetDevice(count - 1)


def test_visible_devices_variable_selects_devices(acl):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2, 5"
    assert acl.get_output("aclrtGetDeviceCount", ctype=c_uint32) == 2
    assert acl.get_output("aclrtGetDeviceInfo", 1, 403, ctype=c_int64) == 5
    assert acl.unchecked.aclrtSetDevice(2) == 107001
    for setting in ("1,1", "3,2", "", "all", "-1", "8"):
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = setting
        assert acl.unchecked.aclrtGetDeviceCount(byref(c_uint32())) == 207004


def test_peer_access_is_per_direction_and_limited_to_8_peers(acl):
    mock.imitate("910_93")
    acl.aclrtSetDevice(1)
    acl.aclrtSetDevice(0)
    assert acl.get_output("aclrtDeviceCanAccessPeer", after=(0, 1), ctype=c_int32) == 1
    assert acl.unchecked.aclrtDeviceCanAccessPeer(None, 0, 1) == 107000
    assert [acl.unchecked.aclrtDeviceEnablePeerAccess(*args) for args in [(1, 1), (0, 0), (16, 0)]] == [
        200006,
        100000,
        107001,
    ]
    assert [acl.unchecked.aclrtDeviceEnablePeerAccess(peer, 0) for peer in range(1, 10)] == [0] * 8 + [507899]
    status = [acl.get_output("aclrtDevicePeerAccessStatus", 0, peer, ctype=c_int32) for peer in (1, 2, 9)]
    assert status == [0, 1, 0]
    acl.aclrtSetDevice(1)
    acl.aclrtDeviceEnablePeerAccess(0, 0)
    assert acl.get_output("aclrtDevicePeerAccessStatus", 0, 1, ctype=c_int32) == 1


def test_peer_access_status_takes_a_physical_peer_id(acl):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2,5"
    assert acl.unchecked.aclrtDevicePeerAccessStatus(0, 5, byref(c_int32())) == 107002
    acl.aclrtSetDevice(0)
    acl.aclrtDeviceEnablePeerAccess(1, 0)
    assert [acl.get_output("aclrtDevicePeerAccessStatus", 0, peer, ctype=c_int32) for peer in (1, 5)] == [
        0,
        1,
    ]
    assert acl.unchecked.aclrtDevicePeerAccessStatus(0, 64, byref(c_int32())) == 107000


def test_topology_takes_visible_indices_and_pair_info_physical_ids(acl):
    def get_mask(device, other):
        return acl.get_output("aclrtGetDevicesTopo", device, other, ctype=c_uint64)

    def get_link(device, other):
        return acl.get_output("rtGetPairPhyDevicesInfo", device, other, 0, ctype=c_int64)

    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2,3,5"
    assert [acl.get_output("aclrtGetPhyDevIdByLogicDevId", n, ctype=c_int32) for n in range(3)] == [2, 3, 5]
    assert [get_mask(0, 1), get_mask(0, 2), get_link(0, 7)] == [1, 1, 0]
    with mock.override_link(5, 2, "PHB"):
        mock.imitate("910_93")
        with mock.override_link(2, 5, "SYS"):
            assert get_link(5, 2) == 4
        assert [get_mask(0, 2), get_mask(2, 0), get_link(2, 5)] == [8, 8, 3]
    assert [get_mask(0, other) for other in range(3)] == [1, 32, 64]

    output = byref(c_int64())
    assert [acl.unchecked.aclrtGetPhyDevIdByLogicDevId(n, output) for n in (-1, 3)] == [107000, 107001]
    assert acl.unchecked.aclrtGetDevicesTopo(0, 3, output) == 107001
    assert acl.unchecked.rtGetPairPhyDevicesInfo(0, 16, 0, output) == 107001
