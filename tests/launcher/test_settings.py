import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import _runtime as runtime
from pyhccl_aiv._core import dtypes, settings

MIB = 1 << 20


def test_settings_have_defaults():
    assert settings.resolve_settings() == settings.Settings(
        600.0, 200 * MIB, deterministic=False, op_counters=True
    )


@pytest.mark.parametrize(
    ("variable", "text", "member", "value"),
    [
        ("HCCL_EXEC_TIMEOUT", "30", "timeout", 30),
        ("HCCL_EXEC_TIMEOUT", "0.01", "timeout", 1),
        ("HCCL_EXEC_TIMEOUT", "0", "timeout", 2**31 - 1),
        ("HCCL_EXEC_TIMEOUT", "2147483647", "timeout", 2**31 - 1),
        ("HCCL_BUFFSIZE", "1", "buffer_size", MIB),
        ("HCCL_BUFFSIZE", "4294967295", "buffer_size", 4294967295 * MIB),
        ("HCCL_DETERMINISTIC", "True", "deterministic", True),
        ("HCCL_DETERMINISTIC", "STRICT", "deterministic", True),
        ("HCCL_DETERMINISTIC", "false", "deterministic", False),
        ("HCCL_DFS_CONFIG", "cluster_heartbeat:on, Stuck_Detection : OFF", "op_counters", False),
        ("HCCL_DFS_CONFIG", "cluster_heartbeat:off", "op_counters", True),
    ],
)
def test_environment_variable_sets_value(monkeypatch, variable, text, member, value):
    monkeypatch.setenv(variable, text)
    assert getattr(settings.resolve_settings(), member) == value


@pytest.mark.parametrize(
    ("variable", "texts"),
    [
        ("HCCL_EXEC_TIMEOUT", ["", "-1", "1.", "1.234", "1e3", "30s", "2147483648", "00000000001", "1\n"]),
        ("HCCL_BUFFSIZE", ["", "0", "200M", "1.5", "4294967296", "00000000001"]),
        ("HCCL_DETERMINISTIC", ["", "1", "yes"]),
        ("HCCL_DFS_CONFIG", ["stuck_detection:no"]),
    ],
)
def test_invalid_environment_variable_is_rejected(monkeypatch, variable, texts):
    for text in texts:
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=f"{variable} is '"):
            settings.resolve_settings()


def test_arguments_override_the_environment(monkeypatch):
    for variable in ("HCCL_EXEC_TIMEOUT", "HCCL_BUFFSIZE", "HCCL_DETERMINISTIC"):
        monkeypatch.setenv(variable, "unreadable")
    assert settings.resolve_settings(np.float32(0.25), np.int64(MIB), np.True_) == settings.Settings(
        0.25, MIB, True, True
    )
    assert settings.resolve_settings(math.inf, MIB, False).timeout == 2**31 - 1


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("timeout", 0, ValueError),
        ("timeout", math.nan, ValueError),
        ("timeout", "5", TypeError),
        ("timeout", True, TypeError),
        ("buffer_size", 200, ValueError),
        ("buffer_size", 2**60, ValueError),
        ("buffer_size", 2e8, TypeError),
        ("deterministic", "false", TypeError),
    ],
)
def test_invalid_setting_is_rejected(name, value, error):
    with pytest.raises(error, match=name):
        settings.resolve_settings(**{name: value})


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["bf16", " BF16", "torch.bfloat16", "HCCL_DATA_TYPE_BFP16", ml_dtypes.bfloat16]),
        ("float16", ["half", "fp16", np.float16, np.dtype("f2")]),
        ("float32", ["float", "np.float32"]),
        ("float64", ["double", float]),
    ],
)
def test_dtype_aliases_are_parsed(name, spellings):
    assert {dtypes.parse_dtype(spelling).name for spelling in spellings} == {name}


def test_kernels_applies_filters():
    assert len(aiv.kernels("AllToAllV")) == 24
    assert len(aiv.kernels(dtype="bf16")) == 13
    [kernel] = aiv.kernels("all-gather", np.float16, "ARGS_TYPE_SIMPLE")
    assert kernel.name == "aiv_all_gather_cn_half"
    assert pickle.loads(pickle.dumps(kernel)) is kernel
    with pytest.raises(ValueError, match="server, superpod or simple"):
        aiv.kernels(args_type=3)


@pytest.fixture
def npu_files(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_NPU_FILES", str(tmp_path / "davinci*"))
    return tmp_path


def test_auto_is_the_mock_without_an_npu(npu_files, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    chosen = runtime.select_runtime()
    assert (chosen.name, chosen.home) == ("mock", str(aiv.mock.home()))
    assert "no NPU" in chosen.reason


def test_auto_is_cann_with_an_npu(npu_files, monkeypatch):
    (npu_files / "davinci0").touch()
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann/")
    chosen = runtime.select_runtime()
    assert (chosen.name, chosen.home) == ("cann", "/opt/cann")
    assert runtime.select_runtime(requires_mock=True).name == runtime.select_runtime("mock").name == "mock"
    with pytest.raises(aiv.HcclError, match="/opt/cann/lib64"):
        aiv.launcher.register()


@pytest.mark.parametrize("empty", [False, True])
def test_unset_home_is_the_default_with_a_warning(empty, monkeypatch, caplog):
    if empty:
        monkeypatch.setenv("ASCEND_HOME_PATH", "")
    path = aiv.launcher.binary_path("aiv_all_reduce_half", runtime="cann")
    assert str(path) == "/usr/local/Ascend/cann/lib64/hccl_aiv_all_reduce_op.o"
    assert "ASCEND_HOME_PATH is not set" in caplog.text


def test_invalid_runtime_is_rejected():
    with pytest.raises(ValueError, match="'auto', 'mock' or 'cann'"):
        runtime.select_runtime("npu")
    with pytest.raises(ValueError, match="options of the mock"):
        runtime.select_runtime("cann", requires_mock=True)
