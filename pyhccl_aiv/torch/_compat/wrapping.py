"""Wraps functions and methods of other libraries that offer no hook."""

import functools
from collections.abc import Callable
from typing import Any

# Called as wrapper(function, *args, **kwargs), where function is the original one.
type Wrapper = Callable[..., Any]


@functools.cache
def wrap_function(owner: object, name: str, wrapper: Wrapper) -> None:
    """Replaces the attribute `name` of a class or module. Calling it again has no effect."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, call_wrapper)
