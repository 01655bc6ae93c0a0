"""Detecting each CANN release, checking its parameter metadata, and what a launch sends to it."""

import struct
import subprocess

import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import launcher, mock
from pyhccl_aiv._inspection.install import inspect_install

MiB = 1 << 20
COMBINED_FILE = "hccl_aiv_op_ascend910B.o"
INFO = 0x7000
CROSS_NODE = {"device": "910_93", "servers": 2}


@pytest.fixture
def use_release(acl, monkeypatch):
    """Makes `runtime="cann"` a release's mock install, and registers its kernels."""

    def use(release):
        monkeypatch.setenv("ASCEND_HOME_PATH", str(mock.home(release)))
        launcher.unregister(runtime="cann")
        launcher.register(runtime="cann")

    yield use
    launcher.unregister(runtime="cann")


def compile_kernel_file(path, kernel_names, source=""):
    source += "".join(f"void {name}(void) {{}}\n" for name in kernel_names)
    subprocess.run(["cc", "-xc", "-shared", "-fPIC", "-", "-o", path], input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("release", "file_count", "sync_kernels"),
    [
        ("8.5", 1, ["hccl_aiv_sync", "hccl_aiv_sync_cn"]),
        ("9.0", 1, []),
        ("9.1-early-102", 10, ["hccl_aiv_sync"]),
        ("9.1-early", 10, ["hccl_aiv_sync"]),
        ("9.1-late", 9, []),
        ("9.2", 9, []),
    ],
)
def test_release_is_detected_and_its_kernels_are_registered(use_release, release, file_count, sync_kernels):
    with mock.record() as recording:
        use_release(release)
    assert launcher.detect_release(runtime="cann") == release
    assert recording.names.count("aclrtBinaryLoadFromFile") == file_count
    kernels = aiv.kernels(release=release)
    fetched = [call.args["kernelName"] for call in recording.calls if call.name == "aclrtBinaryGetFunction"]
    assert fetched == [kernel.name for kernel in kernels] + sync_kernels
    assert launcher.binary_path("aiv_all_gather_half", runtime="cann").exists()
    assert launcher.find_kernel("aiv_broadcast_cn_half").registered == (release == "9.2")
    install = inspect_install(mock.home(release))
    assert (len(install.files), install.kernel_count) == (file_count, len(kernels))


@pytest.mark.parametrize(
    ("file_name", "kernel_names", "reason"),
    [
        (COMBINED_FILE, ["hccl_aiv_sync", "hccl_aiv_sync_cn", "hccl_aiv_sync_rdma"], r"9\.0\.0-beta\.1"),
        (COMBINED_FILE, ["hccl_aiv_sync"], "defines hccl_aiv_sync$"),
        ("hccl_aiv_op_ascend910_9391.o", ["aiv_all_reduce_half"], r"files are hccl_aiv_op_ascend910_9391\.o"),
    ],
)
def test_unsupported_release_is_rejected(install, run_python, file_name, kernel_names, reason):
    for path in install.glob("lib64/hccl_aiv_*.o"):
        path.unlink()
    compile_kernel_file(install / "lib64" / file_name, kernel_names)
    with pytest.raises(aiv.HcclError, match=f"{install}/lib64 is not a supported CANN release.*{reason}"):
        launcher.detect_release(runtime="cann")
    done = run_python("import pyhccl_aiv as aiv; aiv.launcher.register(runtime='cann')", status=1)
    assert "is not a supported CANN release" in done.stderr


def declare_records(kernel_name, parameters, total_size):
    """Returns C source for the parameter records that the device compiler emits."""
    records = struct.pack("<HHI", 1, 4, 3) + struct.pack("<HHIQ", 16, 12, len(parameters), total_size)
    for ordinal, (offset, size) in reversed(list(enumerate(parameters))):
        records += struct.pack("<HH4I16x", 17, 32, 0, ordinal, offset, size)
    attributes = f'__attribute__((used, section(".ascend.meta.{kernel_name}")))'
    return (
        f"{attributes} static const unsigned char meta_{kernel_name}[] = {{{','.join(map(str, records))}}};\n"
    )


def declare_size(kernel_name, size):
    return f'__attribute__((weak, section("__CCE_KernelArgSize"))) const unsigned {kernel_name}__ = {size};\n'


def lay_out(sizes):
    """Returns the offset and size of naturally aligned parameters."""
    parameters, end = [], 0
    for size in sizes:
        end += -end % min(size, 8)
        parameters.append((end, size))
        end += size
    return parameters


# The parameter sizes of the device kernels' signatures, from CANN 9.0.
PLAIN_SIZES = [*[8] * 34, 4, 4, 8, 4, 4, 4, 4, 4, 1, 8, 4, 1, 4, 4, 8, 8, 8, 4, 1, 4, 8]
V3_SIZES = [*[8] * 11, 4, 4, 8, 4, 4, 4, 4, 4, 1, 4, 4]
PARAMETER_SIZES = {
    "AivKernelArgs": PLAIN_SIZES,
    "AivExtraKernelArgs": [*PLAIN_SIZES, 2568],
    "AivExtraKernelArgsV2": [*PLAIN_SIZES, 24576],
    "AivKernelArgsV3": V3_SIZES,
}


def test_matching_metadata_verifies_the_layout(tmp_path):
    kernels, path = aiv.kernels(release="9.0"), tmp_path / COMBINED_FILE
    sources = {
        "unverified": [],
        "partly verified": [declare_size(kernel.name, kernel.layout.size) for kernel in kernels],
        "verified": [
            declare_records(kernel.name, lay_out(PARAMETER_SIZES[kernel.layout.name]), kernel.layout.size)
            for kernel in kernels
        ],
    }
    for status, declarations in sources.items():
        compile_kernel_file(path, [kernel.name for kernel in kernels], "".join(declarations))
        assert inspect_install(tmp_path).argument_layout.partition(":")[0] == status


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            declare_size("aiv_all_reduce_half", 388),
            "392 as the size of its arguments, but AivKernelArgs has 384",
        ),
        (
            declare_records("aiv_all_reduce_cn_half", lay_out([*V3_SIZES[:18], *V3_SIZES[19:]]), 132),
            "21 as its parameter count, but AivKernelArgsV3 has 22",
        ),
        (
            declare_records("aiv_all_reduce_cn_half", lay_out([*V3_SIZES[:18], 1, 1, 4, 4]), 136),
            "121 as the offset of isOpBase, but AivKernelArgsV3 has 124",
        ),
    ],
    ids=["size", "count", "offset"],
)
def test_mismatching_metadata_fails_registration_unless_skipped(install, run_python, source, reason):
    names = [kernel.name for kernel in aiv.kernels("all_reduce")]
    compile_kernel_file(install / "lib64" / "hccl_aiv_all_reduce_op.o", names, source)
    assert reason in inspect_install(install).argument_layout
    run_python(f"""
        import os, pytest, pyhccl_aiv as aiv
        with pytest.raises(aiv.HcclError, match="aiv_all_reduce_(cn_)?half records {reason}"):
            aiv.launcher.register(runtime="cann")
        os.environ["PYHCCL_AIV_SKIP_LAYOUT_CHECK"] = "1"
        aiv.launcher.register(runtime="cann")
    """)


def record_launch(acl, release, tag, **topology):
    """Returns the recording of rank 1's all_gather. The stream captures, so nothing runs."""
    flags = [acl.allocate(4 * MiB) for _ in range(3)]
    plan = aiv.explain("all_gather", dtype="int8", size=3, rank=1, count=MiB, release=release, **topology)
    plan = plan.with_addresses(input=1, output=2, data=[3, 4, 5], flags=flags, info=INFO, tag=tag)
    stream = acl.create_stream()
    acl.aclmdlRICaptureBegin(stream, 2)
    with mock.record() as recording:
        launcher.launch(plan.kernel, plan.args, num_blocks=plan.num_blocks, stream=stream, runtime="cann")
    acl.aclmdlRIDestroy(acl.get_output("aclmdlRICaptureEnd", stream))
    assert (recording.launches[-1].args, recording.launches[-1].num_blocks) == (plan.args, plan.num_blocks)
    return recording, flags


@pytest.mark.parametrize(
    ("release", "topology", "sync_kernel", "tags"),
    [
        ("8.5", {}, "hccl_aiv_sync", [1, 2]),
        ("8.5", CROSS_NODE, "hccl_aiv_sync_cn", [1, 2]),
        ("9.0", {}, None, []),
        ("9.1-early", {}, "hccl_aiv_sync", [1, 2, 3]),
        ("9.1-early", CROSS_NODE, None, []),
    ],
)
def test_sync_sequence_precedes_tag_1(acl, use_release, release, topology, sync_kernel, tags):
    use_release(release)
    assert len(record_launch(acl, release, 2, **topology)[0].launches) == 1
    events = []
    launcher.set_profiler(events.append)
    recording, flags = record_launch(acl, release, 1, **topology)
    launcher.set_profiler(None)
    assert [(event.kernel.name, event.tag) for event in events[:-1]] == [(sync_kernel, tag) for tag in tags]

    buffers = [flags[1], INFO] if topology else flags
    for seen, tag in zip(recording.launches[:-1], tags, strict=True):
        kernel = launcher.find_kernel(sync_kernel, release=release)
        fields = {"buffersIn": buffers, "buffersOut": buffers, "rank": 1, "rankSize": 3, "tag": tag}
        fields |= {"reduceOp": 255, "isOpBase": 1, "bufferSize": 200 * MiB}
        optional = {"serverNum": 1, "devType": 2, "numBlocks": 3}
        fields |= {name: value for name, value in optional.items() if name in kernel.layout.members}
        assert (seen.kernel, seen.num_blocks, seen.args) == (sync_kernel, 3, launcher.pack(kernel, **fields))

    tasks = [call for call in recording.calls if call.name.startswith(("aclrtLaunch", "aclrtMemcpy"))]
    assert len(tasks) == len(tags) + 1 + (release == "8.5")
    if release == "8.5":
        copy = tasks[1].args
        assert (copy["dst"], copy["src"], copy["count"]) == (flags[1], flags[1] + MiB, MiB)


def test_launch_rejects_arguments_of_another_release(use_release):
    use_release("8.5")
    call = {"dtype": "half", "size": 2, "count": 1}
    old, new = (aiv.explain("all_gather", release=r, **call, **CROSS_NODE) for r in ("8.5", "9.1-late"))
    for kernel, args, options, reason in [
        (old.kernel, old.args, {}, "have no numBlocks, so pass num_blocks"),
        (old.kernel, old.args, {"num_blocks": 49}, "numBlocks from 1 to 48"),
        (new.kernel, new.args, {"num_blocks": 2}, r"release='8\.5'"),
        ("aiv_all_gather_half", aiv.explain("all_gather", **call).args, {}, "takes 376 bytes"),
        ("aiv_all_gather_cn_double", old.args, {}, r"CANN 8\.5 has no kernel"),
    ]:
        with pytest.raises(ValueError, match=reason):
            launcher.launch(kernel, args, runtime="cann", **options)
    with pytest.raises(ValueError, match="num_blocks is 4, but the arguments have numBlocks 2"):
        launcher.launch(new.kernel, new.args, num_blocks=4, runtime="mock")
