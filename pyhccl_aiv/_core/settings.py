"""A communicator's settings, from its arguments and HCCL's environment variables."""

import math
import numbers
import os
import re
from dataclasses import dataclass

from .validation import MAX_UINT64, validate_integer

MIB = 1 << 20
DEFAULT_TIMEOUT = 600.0
MAX_TIMEOUT_SECONDS = float(2**31 - 1)
DEFAULT_BUFFER_SIZE = 200 * MIB
MAX_BUFFER_BYTES = (2**32 - 1) * MIB


@dataclass(frozen=True)
class Settings:
    timeout: float
    """Seconds that a call may wait for its peers."""
    buffer_size: int
    """Bytes in each rank's CCL buffer."""
    deterministic: bool
    op_counters: bool
    """Whether kernels count their entries and exits, which reveals a stuck one."""


def resolve_settings(
    timeout: float | None = None, buffer_size: int | None = None, deterministic: bool | None = None
) -> Settings:
    """Checks the arguments. One that is None comes from its environment variable, or else is the default."""
    return Settings(
        timeout=resolve_timeout(timeout),
        buffer_size=_read_buffer_size_variable()
        if buffer_size is None
        else _validate_buffer_size(buffer_size),
        deterministic=_read_deterministic_variable()
        if deterministic is None
        else _validate_deterministic(deterministic),
        op_counters=are_op_counters_enabled(),
    )


def resolve_timeout(timeout: float | None = None) -> float:
    if timeout is None:
        return _read_timeout_variable()
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds (math.inf is the maximum), not {timeout!r}")
    return float(min(timeout, MAX_TIMEOUT_SECONDS))


def are_op_counters_enabled() -> bool:
    """`HCCL_DFS_CONFIG` is a list of `name:value`. Its other entries are for other parts of HCCL."""
    enabled = True
    for entry in os.environ.get("HCCL_DFS_CONFIG", "").lower().split(","):
        name, _, value = (part.strip() for part in entry.partition(":"))
        if name == "stuck_detection":
            if value not in ("on", "off"):
                raise _create_variable_error("HCCL_DFS_CONFIG", "stuck_detection:on or stuck_detection:off")
            enabled = value == "on"
    return enabled


def _validate_buffer_size(size: object) -> int:
    size_bytes = validate_integer("buffer_size", size, -MAX_UINT64)
    if not MIB <= size_bytes <= MAX_BUFFER_BYTES:
        raise ValueError(f"buffer_size is in bytes and must be from 1 MiB ({MIB}) to under 4 PiB, not {size}")
    return size_bytes


def _validate_deterministic(value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"deterministic must be True or False, not {value!r}")
    return bool(value)


def _read_timeout_variable() -> float:
    text = os.environ.get("HCCL_EXEC_TIMEOUT")
    if text is None:
        return DEFAULT_TIMEOUT
    if (
        len(text) > 10
        or not re.fullmatch(r"[0-9]+(\.[0-9]{1,2})?", text)
        or float(text) > MAX_TIMEOUT_SECONDS
    ):
        raise _create_variable_error(
            "HCCL_EXEC_TIMEOUT", "seconds from 0 to 2147483647, with at most two decimals"
        )
    return float(math.ceil(float(text))) or MAX_TIMEOUT_SECONDS


def _read_buffer_size_variable() -> int:
    text = os.environ.get("HCCL_BUFFSIZE")
    if text is None:
        return DEFAULT_BUFFER_SIZE
    if not re.fullmatch(r"[0-9]{1,10}", text) or not MIB <= int(text) * MIB <= MAX_BUFFER_BYTES:
        raise _create_variable_error(
            "HCCL_BUFFSIZE", "a whole number of MiB from 1 to 4294967295, with no unit"
        )
    return int(text) * MIB


def _read_deterministic_variable() -> bool:
    text = os.environ.get("HCCL_DETERMINISTIC", "false").lower()
    if text not in ("false", "true", "strict"):
        raise _create_variable_error("HCCL_DETERMINISTIC", "false, true or strict")
    return text != "false"


def _create_variable_error(name: str, expected: str) -> ValueError:
    return ValueError(f"{name} is {os.environ[name]!r}, but HCCL takes {expected}")
