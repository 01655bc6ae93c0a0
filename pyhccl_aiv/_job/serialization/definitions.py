"""Identifies the functions and classes that were pickled by value, in every process of a job.

A key names the original in the caller of `spawn`. A rank pickles its copy as that key, both in its result and
for a `multiprocessing` worker, so the receiver gets its own single copy, as it would of an importable object.
"""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

type Key = tuple[int, int]  # The process id and the `id` of the original.

_by_key: weakref.WeakValueDictionary[Key, Any] = weakref.WeakValueDictionary()
_received: dict[int, tuple[Key, Any]] = {}  # By the `id` of the copy, which this keeps alive.


def add_key(definition: Any, reduction: tuple[Any, ...], main_name: str | None) -> tuple[Any, ...]:
    """Extends the `__reduce__` value of `definition`, so that the receiver registers its copy.

    The receiver also binds the copy to `main_name` in `__main__`, where `pickle` and `torch.save` look it up.
    """
    key = (os.getpid(), id(definition))
    _by_key[key] = definition
    create, arguments, *state = reduction
    return _create_copy, (key, main_name, create, arguments), *state


def _create_copy(key: Key, main_name: str | None, create: Callable[..., Any], arguments: Any) -> Any:
    copy = _by_key[key] = create(*arguments)
    _received[id(copy)] = key, copy
    if main_name:
        setattr(sys.modules["__main__"], main_name, copy)
    return copy


def get_key(value: Any) -> Key | None:
    """Returns the key of a copy that this process has received, or else None."""
    entry = _received.get(id(value))
    return entry[0] if entry else None


def get_definition(key: Key) -> Any:
    """Returns this process's original or copy, or None if it has neither."""
    return _by_key.get(key)


def list_received() -> list[Any]:
    return [copy for _, copy in _received.values()]
