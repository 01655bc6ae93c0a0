import json

import numpy as np

import pyhccl_aiv as aiv
from pyhccl_aiv._inspection.install import inspect_install

OPS = {kernel.op for kernel in aiv.kernels()}


def test_report_describes_installation_and_runs_every_kernel(run_cli, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "64")
    report = json.loads(run_cli("doctor --runtime mock --json").stdout)
    assert report["runtime"] == {
        "name": "mock",
        "reason": "the mock was requested",
        "home": str(aiv.mock.home()),
        "release": "9.1-late",
        "kernels": "126 of 126",
        "argument_layout": inspect_install(aiv.mock.home()).argument_layout,
    }
    assert report["versions"]["numpy"] == np.__version__
    assert (report["settings"]["buffer_size"], report["settings"]["HCCL_BUFFSIZE"]) == ("64 MiB", "64")
    used = {name for check in report["checks"] for name in check["kernels"]}
    assert used == {kernel.name for kernel in aiv.kernels(args_type="server")}
    assert report["ok"] and report["ranks"] == 4


def test_cann_report_names_release_and_device_and_checks_tensors(run_cli, npu_stub, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(aiv.mock.home("9.0")))
    monkeypatch.setenv("API_TOKEN", "not-for-the-report")
    output = run_cli("doctor --runtime cann -n 2 --timeout 100").stdout
    fields = {words[0]: words[1:] for words in map(str.split, output.splitlines()) if words}
    assert fields["release"] == ["9.0"]
    assert "verified:" in " ".join(fields["argument_layout"])
    assert fields["soc"][0].startswith("Ascend910B")
    assert (fields["count"], fields["vector_cores"]) == (["8"], ["48"])
    assert fields["npu_tensors"] == ["4", "1", "ok"]
    assert "not-for-the-report" not in output


def test_one_wrong_byte_fails_doctor(run_cli, faulty_cann):
    version = faulty_cann("SHORT_COPIES") / "share/info/runtime/version.info"
    version.parent.mkdir(parents=True)
    version.write_text("Version=8.5.1\n")
    lines = [line.split() for line in run_cli("doctor --runtime cann -n 2", status=1).stdout.splitlines()]
    assert ["CANN", "8.5.1"] in lines
    assert {line[0] for line in lines if "wrong" in line and line[0] in OPS} == OPS
    assert lines[-1] == ["The", "check", "failed."]


def test_crash_is_attributed_to_its_collectives(run_cli, faulty_cann):
    faulty_cann("CRASHES_ON_A_COUNT_MATRIX")
    report = json.loads(run_cli("doctor --runtime cann -n 2 --json", status=1).stdout)
    assert "status 9" in report["error"]
    passed = {check["collective"] for check in report["checks"] if not check["problems"]}
    assert passed == OPS - {"all_to_all", "all_to_all_vc"}


def test_missing_install_is_reported_after_environment(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    environment, _, failure = run_cli("doctor --runtime cann -n 2", status=1).stdout.partition(
        "The job failed"
    )
    assert "ASCEND_HOME_PATH names the install" in environment
    assert f"{tmp_path}/lib64/libacl_rt.so" in failure
