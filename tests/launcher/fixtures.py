"""Fixtures for the tests of the launcher, of inspection and of their commands."""

import shutil

import pytest

import pyhccl_aiv as aiv


@pytest.fixture(autouse=True)
def clear_hccl_variables(monkeypatch):
    for suffix in ("EXEC_TIMEOUT", "BUFFSIZE", "DETERMINISTIC", "DFS_CONFIG"):
        monkeypatch.delenv(f"HCCL_{suffix}", raising=False)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A private copy of the mock's install, which `runtime="cann"` finds. A test may damage it."""
    home = shutil.copytree(aiv.mock.home(), tmp_path / "cann")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    return home
