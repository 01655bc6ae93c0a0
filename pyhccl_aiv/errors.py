"""The exceptions that a collective raises. An invalid argument is a plain `TypeError` or `ValueError`."""

__all__ = [
    "CollectiveTimeout",
    "HcclError",
    "MismatchError",
    "OutOfMemoryError",
    "PeerLostError",
    "UnsupportedError",
]


class HcclError(RuntimeError):
    """A failure of the launcher, the runtime or a peer.

    Args:
        message: Description of the failure.
        code: Overrides the class's result code.
    """

    code: int = 15  # HCCL_E_RUNTIME
    """HCCL's `HcclResult` value for the failure."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class MismatchError(HcclError):
    """The ranks made different calls, or a peer rejected a call that this rank made."""

    code = 1  # HCCL_E_PARA


class PeerLostError(HcclError):
    """A peer exited, was interrupted, or aborted or closed its communicator before it completed a call."""

    code = 21  # HCCL_E_REMOTE


class CollectiveTimeout(HcclError, TimeoutError):
    """A peer did not complete its part of a call within the communicator's timeout."""

    code = 9  # HCCL_E_TIMEOUT


class UnsupportedError(HcclError):
    """No kernel supports the call, a graph cannot capture it, or it exceeds a documented limit."""

    code = 5  # HCCL_E_NOT_SUPPORT


class OutOfMemoryError(HcclError, MemoryError):
    """The runtime cannot allocate the memory for an array."""

    code = 24  # HCCL_E_OOM
