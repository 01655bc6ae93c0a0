"""What only an NPU needs, against the strict mock. The other files run their suites there too."""

import os
import shutil
import time

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.support.hosts import connect_as_two_hosts


def list_arguments(recording, function):
    return [call.args for call in recording.calls if call.name == function]


def test_host_arrays_are_staged_through_device_memory(spawn_on_cann):
    def body(comm):
        assert comm.runtime == "cann" and aiv.mock.is_strict()
        with aiv.mock.record() as recording:
            x = comm.empty(8, np.float32)
            x[:] = 1
            assert comm.all_reduce(x).tolist() == [2] * 8
        fields = aiv.launcher.unpack(recording.launches[0].args)
        copy_in, copy_out = list_arguments(recording, "aclrtMemcpyAsync")
        assert (copy_in["src"], copy_in["dst"]) == (x.ctypes.data, fields["input"])
        assert copy_out["src"] == fields["output"]

    spawn_on_cann(body, 2)


def test_peer_access_is_enabled_between_masters_only(spawn_on_cann):
    def body(comm):
        aiv.mock.imitate("910B", master_ids=[0, 0, 1, 1, 2, 2, 2, 2])
        with aiv.mock.record() as recording, comm.split(0) as group:
            assert group.all_reduce(np.ones(1, np.float32)) == 3
        return [call["peerDeviceId"] for call in list_arguments(recording, "aclrtDeviceEnablePeerAccess")]

    assert spawn_on_cann(body, 3) == [[2], [2], [0, 1]]


@pytest.mark.parametrize("lists", [("3,4", "3,4"), ("3,5", "2,4")])
def test_peer_access_between_devices_whose_indices_are_not_physical(spawn_on_cann, lists):
    def body(store):
        store.close()
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = lists[store.rank]
        aiv.mock.imitate("910B", master_ids=[0, 0, 0, 0, 1, 1, 1, 1])
        return float(aiv.init(timeout=10).all_reduce(np.float32(1)))

    assert spawn_on_cann(body, 2) == [2, 2]


def test_a_long_kernel_expires_no_wait(spawn_on_cann):
    """CANN would log each expiry as an error."""

    def body(comm):
        x = np.ones(16 << 20, np.float16)
        if comm.rank == 1:  # Delays the kernel that rank 0's kernel waits for.
            aiv.launcher.set_profiler(lambda event: time.sleep(0.1))
        with aiv.mock.record() as recording:
            assert (comm.all_reduce(x) == 2).all()
        return {call.result for call in recording.calls if call.name == "aclrtSynchronizeStreamWithTimeout"}

    assert spawn_on_cann(body, 2) == [{0}, {0}]


def find_used_devices(comm):
    with aiv.mock.record() as recording, comm.split(0) as group:
        assert group.all_reduce(np.ones(1, np.float32)) == comm.size
    return {call["deviceId"] for call in list_arguments(recording, "aclrtGetDeviceInfo")}


def test_the_device_is_the_local_rank(spawn_on_cann, monkeypatch):
    assert spawn_on_cann(find_used_devices, 3) == [{0}, {1}, {2}]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    assert spawn_on_cann(find_used_devices, 2) == [{0}, {1}]
    with pytest.raises(aiv.UnsupportedError, match="local rank 2 needs a device of its own, but only 2"):
        spawn_on_cann(find_used_devices, 3)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4")
    with pytest.raises(aiv.UnsupportedError, match="would share a device"):
        spawn_on_cann(find_used_devices, 2)


def test_each_rank_may_see_only_its_own_device(spawn_on_cann):
    def body(store):
        store.close()
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = str(2 + store.rank)
        return find_used_devices(aiv.init())

    assert spawn_on_cann(body, 2) == [{0}, {0}]


@pytest.mark.parametrize("visible", ["", "3", "4,6", "12,13"])
def test_a_job_on_the_mock_ignores_which_npus_are_visible(monkeypatch, visible):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert aiv.spawn(find_used_devices, 3, runtime="mock", timeout=60) == [{0}, {1}, {2}]


def test_an_old_install_is_an_error_that_names_the_function(monkeypatch, tmp_path):
    library = shutil.copytree(aiv.mock.home(), tmp_path / "cann") / "lib64" / "libacl_rt.so"
    library.write_bytes(library.read_bytes().replace(b"aclrtIpcMemImportByKey", b"aclrtIpcMemImportByKez"))
    monkeypatch.setenv("ASCEND_HOME_PATH", os.fspath(tmp_path / "cann"))
    with pytest.raises(
        aiv.HcclError, match=rf"CANN 8\.5\.0 or later.*{library} lacks aclrtIpcMemImportByKey"
    ):
        aiv.spawn(lambda comm: None, 2, runtime="cann")


def test_a_missing_install_is_an_error_that_names_the_searched_path(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", os.fspath(tmp_path))
    with pytest.raises(aiv.HcclError, match=f"{tmp_path}/lib64/libacl_rt.so"):
        aiv.spawn(lambda comm: None, 2, runtime="cann")


def test_a_job_on_two_hosts(spawn_on_cann):
    def body(store):
        with connect_as_two_hosts(store, "910_93") as comm:
            me = comm.rank
            assert comm.servers == 2
            assert find_used_devices(comm) == {me % 2}
            for dtype in (np.float32, np.int64):
                assert (comm.all_reduce(np.full(70_000, me, dtype)) == 6).all()
            assert comm.all_to_all_v(np.full(4 * me, me), [me] * 4).tolist() == [1, 2, 2, 3, 3, 3]
            assert comm.broadcast(np.array([me]), 3) == 3
            for colors in ([0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1], [0, None, 0, None], [0, 0, None, None]):
                if group := comm.split(colors[me], key=-me):
                    with group:
                        members = [rank for rank in (3, 2, 1, 0) if colors[rank] == colors[me]]
                        assert group.all_gather(np.array([me])).tolist() == members

    spawn_on_cann(body, 4)


def test_the_910b_cannot_span_hosts(spawn_on_cann):
    with pytest.raises(aiv.UnsupportedError, match=r"only within a 910_93 superpod.*torch\.distributed"):
        spawn_on_cann(connect_as_two_hosts, 4, "910B")
