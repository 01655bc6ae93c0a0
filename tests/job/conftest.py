import textwrap

import pytest

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
SCRIPT_IMPORTS = "import os, signal, subprocess, sys, time\nimport pyhccl_aiv as aiv\n"


@pytest.fixture
def default_threads(monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def write_program(write_script):
    """Like `write_script`, with two lines of common imports before the source."""
    return lambda source, name="script.py": write_script(SCRIPT_IMPORTS + textwrap.dedent(source), name)
