"""Drives the mock through its C ABI. A test with the `acl` fixture runs in a fork, with a new runtime."""

import os
import subprocess
from pathlib import Path

import pytest

from pyhccl_aiv import mock
from tests.native.mock_acl.runtime import Runtime
from tests.support.processes import run_in_process


@pytest.fixture(scope="session")
def compile_source(tmp_path_factory):
    """Compiles a source file against the mock's headers, as a user would."""

    def compile_source(source, *flags):
        output = tmp_path_factory.mktemp("built") / source.stem
        is_c = source.suffix == ".c"
        compiler = [os.getenv("CC", "cc"), "-std=c11"] if is_c else [os.getenv("CXX", "c++"), "-std=c++20"]
        include = f"-I{mock.home() / 'include'}"
        subprocess.run([*compiler, "-Wall", "-Werror", include, source, *flags, "-o", output], check=True)
        return output

    return compile_source


@pytest.fixture(scope="session")
def kernel_file(compile_source):
    return compile_source(Path(__file__).with_name("kernels.cpp"), "-shared", "-fPIC")


@pytest.fixture
def acl(kernel_file, monkeypatch):
    for name in ("PYHCCL_AIV_MOCK_STRICT", "PYHCCL_AIV_MOCK_NO_PEER_READS", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return Runtime(kernel_file)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "acl" not in pyfuncitem.funcargs:
        return None
    code = pyfuncitem.obj.__code__
    arguments = [pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]]
    run_in_process(lambda: pyfuncitem.obj(*arguments))
    return True
