"""`pyhccl-aiv kernels`."""

import json
import shutil
import struct
import subprocess

import pytest

import pyhccl_aiv as aiv
from tests.cli.in_process import invoke_cli, split_lines
from tests.launcher.fixtures import clear_hccl_variables  # noqa: F401


@pytest.fixture
def install(tmp_path):
    return shutil.copytree(aiv.mock.home(), tmp_path / "cann")


def test_kernels_lists_filtered_table():
    output = split_lines(invoke_cli("kernels --runtime mock --op alltoallv -d half"))
    assert output[1:3] == [
        "aiv_all_to_all_v_half float16 SERVER 0x80000300000 hccl_aiv_all_to_all_v_op.o",
        "aiv_all_to_all_v_sp_half float16 SUPERPOD 0x80000300001 hccl_aiv_all_to_all_v_op.o",
    ]
    assert output[-1].startswith("2 of the 126 kernels registered with the mock runtime")
    records = json.loads(invoke_cli("kernels --runtime mock --args-type simple --json"))
    assert len(records) == 24 and all(record["registered"] for record in records)


def test_complete_install_has_every_kernel(install):
    assert "126 of 126 kernels" in invoke_cli("kernels --cann", install)
    assert "6 of 6 kernels" in invoke_cli("kernels --op reduce_scatter_v --cann", install / "lib64")


def test_missing_and_extra_kernels_are_listed(install):
    """A file as Huawei builds it: for another machine, with mixed kernels and entry points for fusion."""
    names = [kernel.name for kernel in aiv.kernels("broadcast")]
    defined = [*names[2:], f"{names[1]}_mix_aiv", f"{names[2]}_1", "aiv_broadcast_new_half"]
    source = "".join(f"void {name}(void) {{}}\n" for name in defined)
    source += (
        f'__attribute__((visibility("hidden"))) void {names[0]}(void) {{}}\nstatic void local(void) {{}}\n'
    )
    path = install / "lib64" / "hccl_aiv_broadcast_op.o"
    subprocess.run(["cc", "-xc", "-c", "-", "-o", path], input=source, text=True, check=True)
    contents = path.read_bytes()
    path.write_bytes(contents[:18] + struct.pack("<H", 0x1029) + contents[20:])
    (install / "lib64" / "hccl_aiv_all_gather_op.o").write_bytes(contents[:100])
    (install / "lib64" / "hccl_aiv_all_reduce_op.o").rename(install / "lib64" / "hccl_aiv_op_[bold]\x1b.o")

    broadcast, all_reduce, all_gather, *_, combined = json.loads(
        invoke_cli("kernels --json --cann", install, status=1)
    )
    assert (broadcast["machine"], broadcast["missing"], broadcast["extra"]) == (
        "Ascend",
        names[:1],
        defined[-1:],
    )
    assert "cannot find" in all_reduce["problem"] and "not a readable ELF" in all_gather["problem"]
    assert len(combined["extra"]) == 12
    output = invoke_cli("kernels --cann", install, status=1)
    assert "89 of 126" in output and r"hccl_aiv_op_[bold]\x1b.o" in output
    assert f"missing {names[0]}" in split_lines(output)


@pytest.mark.parametrize(("release", "count"), [("8.5", 102), ("9.0", 102), ("9.1-early", 126), ("9.2", 138)])
def test_release_of_install_is_named(release, count):
    home = aiv.mock.home(release)
    output = split_lines(invoke_cli("kernels --cann", home))
    assert f"{count} of {count} kernels are in {home}" in output
    assert any(line.startswith(f"release {release} (hcomm ") for line in output)
    records = json.loads(invoke_cli("kernels --json --cann", home))
    assert {(record["release"], *record["missing"], *record["extra"]) for record in records} == {(release,)}


def test_directory_without_kernel_files_is_rejected(tmp_path):
    assert f"{tmp_path} is not a supported CANN release" in invoke_cli("kernels --cann", tmp_path, status=1)
