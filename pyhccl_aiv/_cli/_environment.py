"""The part of `doctor`'s report that needs no job. It loads no runtime into this process."""

import glob
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from .._communicator import Options
from .._inspection.install import inspect_install
from .._job.failures import describe_exit_status
from ..errors import HcclError
from ._output import format_size

_PACKAGES = ("pyhccl_aiv", "numpy", "ml_dtypes", "torch", "torch_npu", "mpi4py")
_SYSTEM_DIRECTORY = Path("/usr/local/Ascend")
_RUNTIME_LIBRARIES = ("libacl_rt.so", "libascendcl.so")
# Listed by name, because users publish this report.
_REPORTED_VARIABLES = (
    "ASCEND_HOME_PATH",
    "ASCEND_RT_VISIBLE_DEVICES",
    "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC",
    "HCCL_DFS_CONFIG",
    "HCCL_EXEC_TIMEOUT",
    "PER_STREAM_QUEUE",
    "PYHCCL_AIV_MOCK_NO_PEER_READS",
    "PYHCCL_AIV_MOCK_STRICT",
    "PYHCCL_AIV_NPU_STUB",
    "PYHCCL_AIV_SKIP_LAYOUT_CHECK",
    "TASK_QUEUE_ENABLE",
)


def count_npus() -> int:
    if visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        return len(re.findall(r"[0-9]+", visible))
    return len(glob.glob("/dev/davinci[0-9]*"))


def describe_environment(options: Options, probe_timeout: float) -> dict[str, dict[str, object]]:
    """Returns the report's sections by title. A value is None if it was not found."""
    runtime, settings = options.chosen_runtime, options.settings
    versions: dict[str, object] = {name: _get_package_version(name) for name in _PACKAGES}
    sections: dict[str, dict[str, object]] = {
        "runtime": {"name": runtime.name, "reason": runtime.reason, "home": runtime.home}
    }
    sections["runtime"] |= _describe_install(runtime.home)
    if runtime.name == "cann":
        sections["devices"] = _probe_devices(Path(runtime.home, "lib64"), probe_timeout)
        versions["CANN"] = _read_version(Path(runtime.home, "share/info/runtime"))
        versions["hcomm"] = _read_version(Path(runtime.home, "share/info/hcomm"))
        versions |= {name: _read_version(_SYSTEM_DIRECTORY / name) for name in ("driver", "firmware")}
    sections["versions"] = versions | {"Python": platform.python_version(), "system": platform.platform()}
    sections["settings"] = {
        "timeout": f"{settings.timeout:.10g} s",
        "buffer_size": format_size(settings.buffer_size),
        "deterministic": settings.deterministic,
        "cores": len(os.sched_getaffinity(0)),
        **{name: os.environ[name] for name in _REPORTED_VARIABLES if name in os.environ},
    }
    return sections


def _get_package_version(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def _read_version(directory: Path) -> str | None:
    with suppress(OSError):
        text = (directory / "version.info").read_text(errors="replace")
        if match := re.search(r"^Version=(.*)", text, re.MULTILINE):
            return match[1]
    return None


def _describe_install(home: str) -> dict[str, object]:
    try:
        install = inspect_install(home)
    except (OSError, HcclError) as error:
        return {"release": None, "kernels": str(error), "argument_layout": "unverified: no supported release"}
    lines = [f"{install.kernel_count} of {install.expected_kernel_count}"]
    lines += [
        file.problem or f"{file.path.name} lacks {len(file.missing)}"
        for file in install.files
        if file.missing
    ]
    return {
        "release": install.release,
        "kernels": "\n".join(lines),
        "argument_layout": install.argument_layout,
    }


def _probe_devices(lib64: Path, timeout: float) -> dict[str, object]:
    libraries = [lib64 / name for name in _RUNTIME_LIBRARIES if (lib64 / name).exists()]
    if not libraries:
        return {"error": f"{lib64} has no {' or '.join(_RUNTIME_LIBRARIES)}"}
    command = [sys.executable, "-I", str(Path(__file__).with_name("_device_probe.py")), str(libraries[0])]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"the runtime did not answer within {timeout:g} s"}
    for line in probe.stdout.splitlines():  # The runtime may print its log there too.
        if line.startswith("{"):
            with suppress(ValueError):
                return dict(json.loads(line))
    last_line = probe.stderr.strip().rpartition("\n")[2]
    return {"error": f"the query {describe_exit_status(probe.returncode)}. {last_line}".strip()}
