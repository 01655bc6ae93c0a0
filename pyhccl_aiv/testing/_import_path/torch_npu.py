"""The stub under torch_npu's name. `enable_npu_stub` puts this directory on the import path."""

import sys

from pyhccl_aiv.testing._torch_npu import npu
from pyhccl_aiv.testing._torch_npu.formats import get_npu_format, npu_format_cast
from pyhccl_aiv.testing._torch_npu.registration import register_backend

__all__ = ["get_npu_format", "npu", "npu_format_cast"]

register_backend()
sys.modules["torch_npu.npu"] = npu


def _autoload() -> None:
    """The target of the real torch_npu's entry point, which PyTorch calls where that is installed."""
