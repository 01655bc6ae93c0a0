"""Loading a runtime, and registering its kernels."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import launcher, mock

BINARIES = list(dict.fromkeys(kernel.binary for kernel in aiv.kernels()))


@pytest.fixture
def unregistered(acl):
    launcher.unregister(runtime="mock")


def rename_symbol(library, old, new):
    """Renames a symbol or the SONAME."""
    contents = library.read_bytes()
    assert old.encode() + b"\0" in contents and len(new) <= len(old)
    library.write_bytes(contents.replace(old.encode() + b"\0", new.encode().ljust(len(old) + 1, b"\0")))


def test_register_loads_each_binary_and_kernel_once(unregistered):
    with mock.record() as recording:
        launcher.register(runtime="mock")
        launcher.register(runtime="mock")
    steps = [
        call.args.get("kernelName") or os.path.basename(call.args["binPath"])
        for call in recording.calls
        if call.name.startswith("aclrtBinary")
    ]
    assert steps == list(dict.fromkeys(name for k in aiv.kernels() for name in (k.binary, k.name)))


def test_registered_follows_the_runtime(run_python):
    run_python("""
        import pyhccl_aiv as aiv
        kernel = aiv.kernels()[0]
        assert not kernel.registered
        aiv.launcher.register(runtime="mock")
        assert kernel.registered
        aiv.launcher.unregister(runtime="mock")
        aiv.launcher.unregister(runtime="mock")
        assert not kernel.registered and aiv.mock.resources().binaries == 0
    """)


@pytest.mark.parametrize(
    ("function", "after", "names"),
    [
        ("aclrtBinaryLoadFromFile", 0, BINARIES[0]),
        ("aclrtBinaryLoadFromFile", 8, BINARIES[8]),
        ("aclrtBinaryGetFunction", 0, "aiv_broadcast_half"),
        ("aclrtBinaryGetFunction", 12, "aiv_all_reduce_float"),
        ("aclrtBinaryGetFunction", 125, "aiv_reduce_scatter_v_bfloat16_t"),
    ],
)
def test_failed_registration_leaves_nothing_loaded(unregistered, function, after, names):
    loaded = mock.resources().binaries
    with (
        mock.fail(function, 107000, after=after, message="out of luck"),
        pytest.raises(aiv.HcclError) as raised,
    ):
        launcher.register(runtime="mock")
    for part in (names, f"{function} failed with ACL_ERROR_RT_PARAM_INVALID (107000)", "out of luck"):
        assert part in str(raised.value)
    assert raised.value.code == 15
    assert mock.resources().binaries == loaded
    plan = aiv.explain("broadcast", dtype="half", size=2, count=1)
    with pytest.raises(aiv.HcclError, match="not registered"):
        launcher.launch(plan.kernel, plan.args, runtime="mock")
    launcher.register(runtime="mock")
    assert mock.resources().binaries == loaded + 9


def test_unregister_unloads_everything_and_reports_the_first_failure(acl):
    with mock.record() as recording, mock.fail("aclrtBinaryUnLoad", 507000, after=2, times=2):
        with pytest.raises(aiv.HcclError, match=f"unloading {BINARIES[2]}.*ACL_ERROR_RT_INTERNAL_ERROR"):
            launcher.unregister(runtime="mock")
        launcher.unregister(runtime="mock")
    assert recording.names.count("aclrtBinaryUnLoad") == 9
    for call in recording.calls:
        if call.result == 507000:
            acl.aclrtBinaryUnLoad(call.args["binHandle"])


def test_concurrent_registration_loads_once(unregistered):
    with mock.record() as recording, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: launcher.register(runtime="mock"), range(8)))
    assert recording.names.count("aclrtBinaryLoadFromFile") == 9


@pytest.mark.parametrize("function", ["aclInit", "aclrtSetDevice"])
def test_device_failure_names_the_acl_function(acl, function):
    with (
        mock.fail(function, 999),
        pytest.raises(aiv.HcclError, match=f"{function} failed with an unknown ACL error"),
    ):
        launcher.register(device=0, runtime="mock")


def test_missing_install_names_each_library_path(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    with pytest.raises(aiv.HcclError) as raised:
        launcher.register(runtime="cann")
    for part in (f"{tmp_path}/lib64/libacl_rt.so", f"{tmp_path}/lib64/libascendcl.so", "set_env.sh"):
        assert part in str(raised.value)


def test_missing_acl_function_is_named(install):
    rename_symbol(install / "lib64" / "libacl_rt.so", "aclrtGetOpTimeOutInterval", "gone")
    with pytest.raises(
        aiv.HcclError, match=rf"{install}/lib64/libacl_rt.so lacks aclrtGetOpTimeOutInterval$"
    ):
        launcher.register(runtime="cann")


def test_leftover_combined_file_is_ignored(install, run_python):
    (install / "lib64" / "hccl_aiv_op_ascend910B.o").touch()
    run_python("import pyhccl_aiv as aiv; aiv.launcher.register(runtime='cann')")


def test_older_library_name_and_missing_optional_functions_are_accepted(install, run_python):
    library = (install / "lib64" / "libacl_rt.so").rename(install / "lib64" / "libascendcl.so")
    rename_symbol(library, "aclrtCacheLastTaskExtendInfo", "gone")
    run_python(f"""
        import ctypes, os, pyhccl_aiv as aiv
        before = dict(os.environ)
        aiv.launcher.register(runtime="cann")
        assert str(aiv.launcher.library_path(runtime="cann")) == {str(library)!r}
        assert dict(os.environ) == before
        acl, stream = ctypes.CDLL({str(library)!r}), ctypes.c_void_p()
        assert acl.aclrtCreateStream(ctypes.byref(stream)) == 0
        assert acl.aclrtSetStreamAttribute(stream, 4, (ctypes.c_uint32 * 4)(1)) == 0
        assert acl.aclmdlRICaptureBegin(stream, 2) == 0
        plan = aiv.explain("broadcast", dtype="half", size=2, count=1)
        aiv.launcher.launch(plan.kernel, plan.args, stream=stream.value, communicator="world", runtime="cann")
    """)


def test_already_loaded_runtime_is_reused(install, run_python, monkeypatch):
    """As when torch_npu has loaded it. The mock stays apart."""
    library = install / "lib64" / "libacl_rt.so"
    rename_symbol(library, "libpyhccl_aiv_mock_acl.so", "libacl_rt.so")
    rename_symbol(library, "aclmockKernelsAddressHostMemory", "gone")
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/another")
    run_python(f"""
        import ctypes, pyhccl_aiv as aiv
        ctypes.CDLL({str(library)!r})
        assert str(aiv.launcher.library_path(runtime="cann")) == {str(library)!r}
        assert aiv.launcher.library_path(runtime="mock") != aiv.launcher.library_path(runtime="cann")
    """)


def test_binaries_load_lazily_and_a_refetched_handle_is_kept(install, run_python):
    here = Path(__file__).parent
    build = [
        "cc",
        "-shared",
        "-fPIC",
        f"-I{here.parents[1] / 'third_party'}",
        here / "stale_handle_runtime.c",
    ]
    lib64 = mock.home() / "lib64"
    link = ["-Wl,--no-as-needed", lib64 / "libacl_rt.so", f"-Wl,-rpath,{lib64}"]
    subprocess.run([*build, *link, "-o", install / "lib64" / "libacl_rt.so"], check=True)
    done = run_python("""
        import pyhccl_aiv as aiv
        aiv.launcher.register(runtime="cann")
        plan = aiv.explain("broadcast", dtype="half", size=2, count=1)
        for _ in range(2):
            aiv.launcher.launch(plan.kernel, plan.args, runtime="cann")
    """)
    loads = ["load with 1 option: 1 = 1"] * 9
    assert done.stdout.splitlines() == [*loads, "launch handle 1", "launch handle 127", "launch handle 127"]


def test_damaged_kernel_file_is_named(install, run_python):
    run_python("""
        import pathlib, pytest, pyhccl_aiv as aiv
        path = aiv.launcher.binary_path("aiv_all_gather_half", runtime="cann")
        whole = path.read_bytes()
        foreign = path.with_name("hccl_aiv_broadcast_op.o").read_bytes()
        for contents in (None, b"", whole[:64], whole[: len(whole) // 2], b"text" * 50, foreign):
            path.unlink(missing_ok=True)
            if contents is not None:
                path.write_bytes(contents)
            with pytest.raises(aiv.HcclError, match=str(path)):
                aiv.launcher.register(runtime="cann")
            assert not aiv.kernels()[0].registered
    """)


def test_read_binary_returns_file_contents():
    path = launcher.binary_path("hccl_aiv_all_reduce_op.o", runtime="mock")
    assert path == mock.home() / "lib64" / "hccl_aiv_all_reduce_op.o"
    assert launcher.read_binary(path) == path.read_bytes()


def test_read_binary_rejects_unusable_files(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 100 << 20)
    os.mkfifo(tmp_path / "pipe")
    for name, code, reason in [
        ("absent", 6, "No such file"),
        ("empty", 10, "holds 0 bytes"),
        ("huge", 10, "under 100 MiB"),
        ("pipe", 10, "not a regular file"),
        (".", 10, "not a regular file"),
    ]:
        with pytest.raises(aiv.HcclError, match=f"{tmp_path / name}: .*{reason}") as raised:
            launcher.read_binary(tmp_path / name)
        assert raised.value.code == code
