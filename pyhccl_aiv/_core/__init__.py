"""The bottom layer of the package: validation, devices, dtypes, settings and tracing."""

from .. import _native, errors

# Every module that calls the extension also imports this package.
_native.register_error_types(
    runtime=errors.HcclError,
    mismatch=errors.MismatchError,
    peer_lost=errors.PeerLostError,
    timeout=errors.CollectiveTimeout,
    unsupported=errors.UnsupportedError,
    out_of_memory=errors.OutOfMemoryError,
)
