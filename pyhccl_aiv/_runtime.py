"""Chooses between CANN and the mock ACL runtime."""

import glob
import logging
import os
from dataclasses import dataclass
from typing import Literal

from . import mock
from ._native import launcher as _native

DEFAULT_CANN_HOME = "/usr/local/Ascend/cann"
_NPU_FILES = "/dev/davinci*"

logger = logging.getLogger("pyhccl_aiv.launcher")


@dataclass(frozen=True)
class Runtime:
    name: Literal["mock", "cann"]
    home: str
    """The install's root. Its `lib64` holds the runtime and the kernel files."""
    reason: str
    """Why this runtime, and this install."""


def select_runtime(runtime: str = "auto", *, requires_mock: bool = False) -> Runtime:
    """`"auto"` is CANN where there is an NPU, else the mock. It loads nothing, and never falls back.

    `requires_mock` says that the caller gave an option that only the mock has, such as a device to emulate.
    """
    if runtime == "mock":
        return _select_mock("the mock was requested")
    if runtime == "cann":
        if requires_mock:
            raise ValueError(
                "runtime='cann' cannot be combined with options of the mock, such as device and servers"
            )
        return _select_cann("CANN was requested")
    if runtime != "auto":
        raise ValueError(f"runtime must be 'auto', 'mock' or 'cann', not {runtime!r}")
    if requires_mock:
        return _select_mock("an option of the mock was given")
    if npus := glob.glob(_NPU_FILES):
        return _select_cann(f"this machine has an NPU ({min(npus)})")
    return _select_mock(f"this machine has no NPU (no {_NPU_FILES})")


def _select_mock(reason: str) -> Runtime:
    return Runtime("mock", os.fspath(mock.home()), reason)


def _select_cann(reason: str) -> Runtime:
    # Streams and memory of one copy of the runtime are invalid in another, so torch_npu's copy comes first.
    if loaded := _native.find_loaded_cann_home():
        return Runtime("cann", str(loaded), f"{reason}, and this process has already loaded the install")
    if home := os.environ.get("ASCEND_HOME_PATH", ""):
        return Runtime("cann", os.path.abspath(home), f"{reason}, and ASCEND_HOME_PATH names the install")
    logger.warning("ASCEND_HOME_PATH is not set, so the CANN install is assumed to be %s", DEFAULT_CANN_HOME)
    return Runtime("cann", DEFAULT_CANN_HOME, f"{reason}, and ASCEND_HOME_PATH is not set")
