"""Loads the `torch_npu` stub of `pyhccl_aiv.testing` with PyTorch, as PyTorch autoloads the real one."""

import importlib
import os

from .import_hooks import call_after_import

NPU_STUB_VARIABLE = "PYHCCL_AIV_NPU_STUB"


def autoload_npu_stub() -> None:
    """Does nothing unless this process or an ancestor has enabled the stub."""
    if os.environ.get(NPU_STUB_VARIABLE) == "1":
        call_after_import("torch", lambda torch: importlib.import_module("torch_npu"))
