"""Support for testing code that uses `pyhccl_aiv`. pytest loads the plugin by its entry point."""

from ._npu_stub import enable_npu_stub

__all__ = ["enable_npu_stub"]
