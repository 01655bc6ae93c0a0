import os

import pytest

import pyhccl_aiv as aiv

pytest.register_assert_rewrite(
    *(f"tests.communicator.faults.{name}" for name in ("checks", "programs", "steps"))
)


@pytest.fixture(params=["default", "strict"])
def either_mode(request, monkeypatch):
    """Runs the test's jobs on the default mock, and again in strict mode, which takes the hardware path."""
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", str(int(request.param == "strict")))
    monkeypatch.setenv("ASCEND_HOME_PATH", os.fspath(aiv.mock.home()))


@pytest.fixture
def strict_mode(monkeypatch):
    """Runs the test's jobs in strict mode, with the mock's home as the CANN install."""
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", "1")
    monkeypatch.setenv("ASCEND_HOME_PATH", os.fspath(aiv.mock.home()))
