import functools
import os

import pytest

import pyhccl_aiv as aiv


@pytest.fixture
def spawn_on_cann(monkeypatch):
    """`spawn` on the hardware path, with the strict mock as the CANN install."""
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", "1")
    monkeypatch.setenv("ASCEND_HOME_PATH", os.fspath(aiv.mock.home()))
    return functools.partial(aiv.spawn, runtime="cann", timeout=60)


@pytest.fixture(params=["mock", "cann"])
def spawn(request):
    """`spawn` on the mock, and then on the hardware path."""
    if request.param == "cann":
        return request.getfixturevalue("spawn_on_cann")
    return functools.partial(aiv.spawn, runtime="mock", timeout=60)
