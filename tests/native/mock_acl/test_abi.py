import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from pyhccl_aiv import mock

HERE = Path(__file__).parent
LIB = mock.home() / "lib64"
LINK = [f"-L{LIB}", "-lacl_rt", f"-Wl,-rpath,{LIB}"]


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
def test_headers_match_cann_values_and_layouts(compile_source, tmp_path, suffix):
    cann = json.loads((HERE.parents[1] / "vectors" / "acl_abi.json").read_text())
    types = (mock.home() / "include/acl/types.h").read_text()
    codes = (mock.home() / "include/acl/error_codes.h").read_text()
    values = cann["error_codes"] | cann["constants"] | {"ACL_IPC_KEY_SIZE": 65, "ACL_IPC_PIDS_PER_CALL": 31}
    for members in cann["enums"].values():
        values |= members

    names = re.findall(r"\b(ACL_\w+) = \d", types) + re.findall(r"X\((ACL_\w+), \d", codes)
    expected = {name: values[name] for name in names}
    for name in re.findall(r"typedef (?:enum|void\*|int32_t) (\w+)", types):
        expected[f"sizeof({name})"] = cann["type_sizes"][name]
    for name in re.findall(r"typedef (?:struct|union) (\w+)", types):
        layout = cann["structs"][name]
        expected |= {f"sizeof({name})": layout["size"], f"__alignof__({name})": layout["align"]}
        for field, member in layout["fields"].items():
            expected[f"offsetof({name}, {field})"] = member["offset"]
            expected[f"sizeof((({name}*)0)->{field})"] = member["size"]
    assert len(expected) > 300

    source = tmp_path / f"expected{suffix}"
    checks = "".join(
        f'static_assert({expression} == {value}, "");\n' for expression, value in expected.items()
    )
    source.write_text(f'#include <assert.h>\n#include "acl/functions.h"\n{checks}')
    compile_source(source, "-c")


@pytest.mark.parametrize("strict", [0, 1])
def test_c_program_links_and_exits_with_a_running_kernel(compile_source, kernel_file, strict):
    environment = os.environ | {"PYHCCL_AIV_MOCK_STRICT": str(strict)}
    output = subprocess.check_output(
        [compile_source(HERE / "program.c", *LINK), kernel_file], env=environment, text=True
    )
    assert output.splitlines() == [
        f"Ascend910B1: 42, host memory {1 - strict}",
        "at exit: 100000, aclrtFree: devPtr is null",
    ]


def test_library_soname_differs_from_cann():
    from elftools.elf.elffile import ELFFile

    with (LIB / "libacl_rt.so").open("rb") as file:
        (tag,) = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_SONAME")
        assert tag.soname == "libpyhccl_aiv_mock_acl.so"


def test_stress_program_survives_invalid_arguments_and_races(compile_source, kernel_file, monkeypatch):
    program = compile_source(HERE / "stress.cpp", "-pthread", *LINK)
    for strict in "01":
        monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", strict)
        assert subprocess.check_output([program, kernel_file, "2000"], text=True) == "survived\n"
