import ctypes
import sys
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import pyhccl_aiv as aiv

USER_TESTS = """
    import unittest, warnings
    import conftest
    import pytest

    @pytest.mark.ranks(2)
    class TestCase(unittest.TestCase):
        def test_unittest(self):
            pass

    @pytest.mark.ranks(3)
    def test_one_rank_fails(comm):
        doubled = 2 * comm.rank
        assert doubled != 4
        comm.barrier()

    @pytest.mark.ranks(2)
    def test_each_rank_fails(comm):
        comm.barrier()
        assert comm.rank == 5

    @pytest.mark.ranks(2)
    def test_skips_on_one_rank(comm):
        if comm.rank == 1:
            pytest.skip("not today")
        comm.barrier()

    @pytest.mark.ranks(2)
    def test_a_skip_hides_no_failure(comm):
        assert comm.rank == 0
        pytest.skip()

    @pytest.mark.ranks(1)
    def test_xfails(comm):
        pytest.xfail("known")

    @pytest.mark.ranks(1)
    @pytest.mark.xfail(raises=KeyError, reason="by type")
    def test_xfails_by_type(comm):
        raise KeyError

    @pytest.mark.ranks(1)
    def test_uses_a_rewritten_module(comm):
        conftest.check_even(comm.size)

    @pytest.mark.ranks(1)
    async def test_coroutine(comm):
        pass

    @pytest.mark.ranks(1)
    def test_unpicklable_fixture(comm, capsys):
        pass

    @pytest.mark.ranks(1)
    @pytest.mark.filterwarnings("error", "ignore:harmless")
    def test_warns(comm):
        warnings.warn("harmless")
        warnings.warn("careful")

    @pytest.mark.ranks(2)
    def test_unawaited_failure(comm):
        import numpy as np

        comm.all_reduce(np.ones(2 + comm.rank), async_op=True)

    @pytest.fixture
    def share(comm):
        return comm.rank

    @pytest.mark.ranks(1)
    def test_fixture_uses_comm(share):
        pass
"""


def test_reports_show_each_outcome(write_script, run_command, tmp_path):
    write_script(USER_TESTS, "test_user.py")
    write_script("def check_even(number): assert number % 2 == 0", "conftest.py")
    run_command(sys.executable, "-m", "pytest", "--strict-markers", "--junit-xml=report.xml", status=1)
    reports = {
        case.get("name").partition("[")[0]: (part.tag, f"{part.get('message')}\n{part.text}")
        for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase")
        for part in case
    }
    expected = {
        "test_one_rank_fails": ("failure", "rank 2 of 3", "doubled != 4", "4 != 4", "then rank 0"),
        "test_each_rank_fails": ("failure", "rank 0 of 2", "assert 0 == 5", "rank 1 of 2", "assert 1 == 5"),
        "test_skips_on_one_rank": ("skipped", "not today", "test_user.py"),
        "test_a_skip_hides_no_failure": ("failure", "assert 1 == 0"),
        "test_xfails": ("skipped", "known"),
        "test_xfails_by_type": ("skipped", "by type"),
        "test_uses_a_rewritten_module": ("failure", "(1 % 2) == 0"),
        "test_unittest": ("error", "cannot mark"),
        "test_coroutine": ("failure", "must be a plain function"),
        "test_unpicklable_fixture": ("failure", "cannot send"),
        "test_unawaited_failure": ("failure", "MismatchError", "never waited"),
        "test_warns": ("failure", "UserWarning: careful"),
        "test_fixture_uses_comm": ("error", "only in the test's body"),
    }  # fmt: skip
    for name, (kind, *texts) in expected.items():
        assert reports[name][0] == kind, name
        for text in texts:
            assert text in reports[name][1], name


def test_plugin_import_loads_no_numpy_or_native_code(run_command):
    code = "import sys, pyhccl_aiv.testing._pytest_plugin; print(*sys.modules)"
    loaded = {
        name
        for name in run_command(sys.executable, "-c", code).stdout.split()
        if "aiv." in name or name in ("numpy", "torch")
    }
    assert loaded == {f"pyhccl_aiv.testing{name}" for name in ("", "._npu_stub", "._pytest_plugin")}


@pytest.fixture
def rank_files(tmp_path, request):
    """Checks, back in pytest's process, that the body ran once on each rank."""
    yield tmp_path
    size = int(request.node.name.partition("ranks=")[2][0])
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{rank}-of-{size}" for rank in range(size)]


@pytest.mark.parametrize("dtype", [np.int32, np.float16])
@pytest.mark.ranks(1, 3)
def test_marked_body_runs_on_every_rank(comm, dtype, rank_files):
    assert comm.all_reduce(np.ones(1, dtype))[0] == comm.size
    (rank_files / f"{comm.rank}-of-{comm.size}").touch(exist_ok=False)


@pytest.mark.ranks(2)
class TestMarkedClass:
    def test_method_without_comm_runs_on_every_rank(self, rank_files):
        (rank_files / f"{aiv.init().rank}-of-{aiv.init().size}").touch(exist_ok=False)


@pytest.mark.ranks(2)
def test_mock_fixtures_act_on_each_rank(comm, mock_record, mock_fail):
    with mock_record() as recording:
        comm.all_reduce(np.ones(4, np.float32))
    assert [launch.kernel for launch in recording.launches] == ["aiv_all_reduce_float"]
    with (
        mock_fail("aclrtLaunchKernelWithHostArgs", "ACL_ERROR_RT_INTERNAL_ERROR"),
        pytest.raises(aiv.HcclError),
    ):
        comm.all_reduce(np.ones(4, np.float32))


def test_mock_fixtures_work_in_unmarked_test(mock_record, mock_fail):
    acl = ctypes.CDLL(str(aiv.mock.home() / "lib64" / "libacl_rt.so"))
    with mock_record() as recording, mock_fail("aclrtSetDevice", 107001):
        assert acl.aclrtSetDevice(0) == 107001
    assert recording.names == ["aclrtSetDevice"]
