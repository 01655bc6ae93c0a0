from ctypes import byref, c_int32, c_uint64

import pytest

from pyhccl_aiv import mock
from tests.native.mock_acl.runtime import Runtime
from tests.support.acl import read_declarations

PARAMETER_FUNCTIONS = {"aclrtFunctionGetParamCount", "aclrtFunctionGetParamInfo"}
EXPECTED = {
    "8.5": ("8.5.0", 80500000, {*PARAMETER_FUNCTIONS, "aclrtCacheLastTaskExtendInfo"}),
    "9.0": ("9.0.0", 90000000, {*PARAMETER_FUNCTIONS, "aclrtCacheLastTaskExtendInfo"}),
    "9.1-early-102": ("9.0.0", 90100000, PARAMETER_FUNCTIONS),
    "9.1-early": ("9.1.0", 90100000, set()),
    "9.1-late": ("9.1.0", 90100000, set()),
    "9.2": ("9.2.0", 90200000, set()),
}


@pytest.mark.parametrize("release", mock.RELEASES)
def test_release_home_has_its_own_functions_and_the_shared_runtime(acl, release):
    version, version_number, missing = EXPECTED[release]
    home = mock.home(release=release)
    own = Runtime(acl.kernel_file, home)
    assert {name for name in read_declarations() if not hasattr(own.unchecked, name)} == missing
    assert f"Version={version}\n" in (home / "share/info/hcomm/version.info").read_text()
    assert own.get_output("aclsysGetVersionNum", b"runtime", ctype=c_int32) == version_number

    stream, log = acl.open_stream(), acl.allocate()
    with mock.record() as recording:
        assert own.run_kernel("append", stream, log, 5, blocks=3) == 0
    assert [(launch.kernel, launch.num_blocks) for launch in recording.launches] == [("append", 3)]
    assert acl.read_words(log, 2) == [1, 5]


def test_parameter_functions_return_the_kernel_file_metadata(acl):
    acl.open_stream()
    function, offset, size = acl.get_function("append"), c_uint64(), c_uint64()
    assert acl.get_output("aclrtFunctionGetParamCount", function, ctype=c_uint64) == 2
    for index, expected in enumerate([(0, 8), (8, 8)]):
        acl.aclrtFunctionGetParamInfo(function, index, byref(offset), byref(size))
        assert (offset.value, size.value) == expected
    assert acl.unchecked.aclrtFunctionGetParamInfo(function, 2, byref(offset), None) == 107000
    assert acl.unchecked.aclrtFunctionGetParamInfo(function, 0, None, None) == 100000
    assert acl.unchecked.aclrtFunctionGetParamCount(acl.get_function("never_end"), byref(size)) == 107000
