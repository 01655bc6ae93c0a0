"""Makes `import torch_npu` find the stub, in this process and in those that it starts."""

import os
import sys
from pathlib import Path

_IMPORT_DIRECTORY = Path(__file__).with_name("_import_path")


def enable_npu_stub(release: str | None = None) -> None:
    """Replaces `torch_npu` with a stub whose NPUs are the devices of the strict mock.

    Tensors on `"npu"` are then real `torch.Tensor` objects whose data is in the mock's device memory. Their
    operators are computed by PyTorch's CPU kernels, in the order of the current stream. The stub loads with
    PyTorch.

    Call this before the process creates a communicator or uses `pyhccl_aiv.mock`, or else before `spawn`. It
    cannot be undone. Processes started later inherit it through `PYHCCL_AIV_MOCK_STRICT`,
    `PYHCCL_AIV_NPU_STUB`, `ASCEND_HOME_PATH` and `PYTHONPATH`.

    Args:
        release: The CANN release that `runtime="cann"` finds, one of `pyhccl_aiv.mock.RELEASES`. The default
            is that of `pyhccl_aiv.mock.home`.

    Raises:
        RuntimeError: If the real `torch_npu` has already been imported.
        ValueError: If `release` is unknown.
    """
    from .._job.npu_stub import autoload_npu_stub

    if (module := sys.modules.get("torch_npu")) and Path(module.__file__ or "").parent != _IMPORT_DIRECTORY:
        raise RuntimeError(
            f"the stub cannot replace {module!r}: call enable_npu_stub() before importing torch"
        )
    os.environ.update(get_npu_stub_environment(release))
    if str(_IMPORT_DIRECTORY) not in sys.path:
        sys.path.insert(0, str(_IMPORT_DIRECTORY))
    autoload_npu_stub()


def get_npu_stub_environment(release: str | None = None) -> dict[str, str]:
    """Returns the variables that enable the stub in a new process."""
    from .. import mock
    from .._job.npu_stub import NPU_STUB_VARIABLE

    search_path = [str(_IMPORT_DIRECTORY), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        NPU_STUB_VARIABLE: "1",
        "PYHCCL_AIV_MOCK_STRICT": "1",
        "ASCEND_HOME_PATH": str(mock.home() if release is None else mock.home(release)),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, search_path))),
    }
