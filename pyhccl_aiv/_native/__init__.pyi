def register_error_types(
    *,
    runtime: type[Exception],
    mismatch: type[Exception],
    peer_lost: type[Exception],
    timeout: type[Exception],
    unsupported: type[Exception],
    out_of_memory: type[Exception],
) -> None: ...
