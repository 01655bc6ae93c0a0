from collections.abc import Callable
from os import PathLike
from pathlib import Path

type _Path = str | PathLike[str]
type _Member = tuple[str, int, int, bool, int]

RELEASES: tuple[str, ...]
DEFAULT_RELEASE: str
MAX_TIMEOUT_US: int
MAX_TIMEOUT_STEPS: int

class Launcher:
    @staticmethod
    def get_instance(home: _Path, /) -> Launcher: ...
    def library_path(self) -> Path: ...
    def get_release(self) -> str: ...
    def use_device(self, device: int | None, /) -> None: ...
    def register_kernels(self) -> None: ...
    def unregister_kernels(self) -> None: ...
    def timeout_us(self, seconds: int, /) -> int: ...
    def launch(
        self,
        kernel: str,
        args: bytes,
        num_blocks: int | None,
        stream: int,
        seconds: int,
        communicator: bytes,
        /,
    ) -> None: ...

def is_registered(kernel: str, /) -> bool: ...
def find_loaded_cann_home() -> Path | None: ...
def list_kernels(release: str, /) -> list[tuple[str, str, str, int, int, int, int, int]]:
    """Rows of name, binary, op, command, data type, args type, and two indices into `get_layouts()`."""

def get_layouts() -> tuple[tuple[tuple[str, int, list[_Member]], ...], ...]:
    """By version of the structs, each one's name, size and members.

    A member is its name, offset, bytes per entry, signedness and number of entries (0 for a scalar).
    """

def register_release_detector(detect: Callable[[Path], tuple[str | None, str]], /) -> None:
    """`detect(home)` returns the release, or None and the reason to reject the install."""

def stub_key(command: int, dtype: int, args_type: int, /) -> int: ...
def binary_path(home: _Path, binary: str, /) -> Path: ...
def read_binary(path: _Path, /) -> bytes: ...
def validate_arguments(kernel: str, release: str, args: bytes, /) -> None: ...
def timeout_us(seconds: int, step_us: int, /) -> int: ...
def parse_device_type(soc_name: str, /) -> int: ...
def plan_launch(call: object, addresses: object | None, /) -> tuple[str, bytes, int, int, str | None]:
    """The kernel's name, arguments and block count, the kind of data buffer, and any deviation from HCCL."""

def register_observer(
    on_load: Callable[[Path], object], on_launch: Callable[..., object], watched: tuple[object, ...], /
) -> None:
    """Sets the callbacks. A change to any attribute of a `watched` object enables them."""

def update_observer(has_listener: Callable[[], bool], /) -> None:
    """Enables or disables the callbacks, as `has_listener()` says."""

def is_observer_enabled() -> bool: ...
def disable_other_threads() -> None:
    """Restricts the callbacks to the calling thread, once those in progress have returned."""
