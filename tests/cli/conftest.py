import subprocess
from pathlib import Path

import pytest

import pyhccl_aiv as aiv


@pytest.fixture
def run_cli(run_command):
    """Runs `pyhccl-aiv` with the given words in `tmp_path`, and checks its exit status."""
    return lambda words, status=0: run_command("pyhccl-aiv", *words.split(), status=status)


@pytest.fixture
def faulty_cann(tmp_path, monkeypatch):
    """Makes `runtime="cann"` load the strict mock, with one fault of `faulty_runtime.c`."""

    def install_fault(fault):
        mock, lib64 = aiv.mock.home(), tmp_path / "cann" / "lib64"
        lib64.mkdir(parents=True)
        for file in (mock / "lib64").glob("*.o"):
            (lib64 / file.name).symlink_to(file)
        source = Path(__file__).with_name("faulty_runtime.c")
        links = [f"-L{mock}/lib64", f"-Wl,--no-as-needed,-rpath,{mock}/lib64", "-lacl_rt", "-ldl"]
        build = ["cc", "-shared", "-fPIC", f"-D{fault}", f'-DMOCK="{mock}/lib64/libacl_rt.so"']
        subprocess.run(
            [*build, f"-I{mock}/include", source, *links, "-o", lib64 / "libacl_rt.so"], check=True
        )
        monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", "1")
        monkeypatch.setenv("ASCEND_HOME_PATH", str(lib64.parent))
        return lib64.parent

    return install_fault
